"""dtrain.toml: a key at the top serves every command that has it, and a table named for a command serves that one."""

import difflib
import tomllib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click

from dtrain.errors import InputError

PATH = Path("dtrain.toml")
SAMPLE = """\
data = ["train.csv"]
label = "target"
valid-fraction = 0.2
early-stop = 20
output = "model.json"

[params]
n_estimators = 500
max_depth = 6
"""
option = partial(click.option, "--config", metavar="PATH", help="Read options from this file, and not dtrain.toml.")


def add_option(command: click.Command) -> None:
    """Give `--config` to a command, or to each command of a group. It is read before their other options."""
    if isinstance(command, click.Group):
        for each in command.commands.values():
            add_option(each)
    else:
        option(is_eager=True, expose_value=False, callback=_load)(command)


def _load(context: click.Context, _: click.Parameter, path: str | None) -> None:
    root = context.find_root()
    assert isinstance(root.command, click.Group)
    found = defaults(root.command.commands, path or root.params["config"])
    for name in context.command_path.removeprefix(root.command_path).split():
        found = found.get(name, {})
    context.default_map = found


def defaults(commands: Mapping[str, click.Command], named: str | None = None) -> dict[str, dict[str, Any]]:
    """Return each command's settings from the file that is `named`, or else from dtrain.toml if there is one."""
    path = Path(named or PATH).expanduser()
    if not named and not path.exists():
        return {}
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {path}: {error}") from None
    tables = {name: settings.pop(name) for name in commands if isinstance(settings.get(name), dict)}
    _refuse_unknown(path, settings, [key for command in commands.values() for key in _parameters(command)])
    result: dict[str, dict[str, Any]] = {}
    for name, command in commands.items():
        parameters, own = _parameters(command), tables.get(name, {})
        _refuse_unknown(path, own, list(parameters))
        shared = {key: value for key, value in settings.items() if _serves(_spelling(key), name, parameters)}
        if isinstance(command, click.Group):
            result[name] = {part: _values(shared | own, _parameters(each)) for part, each in command.commands.items()}
        else:
            result[name] = _values(shared | own, parameters)
    return result


def _serves(key: str, command: str, parameters: Mapping[str, click.Parameter]) -> bool:
    """At the top, some keys describe training. Shared, they would have `predict` write over the model."""
    if key == "output":
        return command in ("fit", "tune")
    if command == "cluster":  # for which `workers` and `memory` would mean something else
        return key not in ("workers", "memory") and key in parameters
    return key in parameters and not (key in ("data", "drop") and command in ("predict", "datasets"))


def _values(settings: Mapping[str, Any], parameters: Mapping[str, click.Parameter]) -> dict[str, Any]:
    found = [(parameters.get(_spelling(key)), value) for key, value in settings.items()]
    return {str(parameter.name): _value(parameter, value) for parameter, value in found if parameter}


def _spelling(key: str) -> str:
    return key.lower().lstrip("-").replace("_", "-")


def _parameters(command: click.Command) -> dict[str, click.Parameter]:
    if isinstance(command, click.Group):
        return {key: value for each in command.commands.values() for key, value in _parameters(each).items()}
    return {
        _spelling(name): parameter
        for parameter in command.params
        for name in [str(parameter.name), *parameter.opts]
        if len(name) > 2 and parameter.expose_value
    }


def _refuse_unknown(path: Path, settings: Mapping[str, Any], known: list[str]) -> None:
    for key in settings:
        if _spelling(key) not in known:
            close = "".join(
                f" Did you mean {match!r}?" for match in difflib.get_close_matches(_spelling(key), known, 1)
            )
            raise InputError(f"{path} has an unknown key, {key!r}.{close} XGBoost's parameters go under [params].")


def _value(parameter: click.Parameter, value: Any) -> Any:
    if isinstance(value, dict):
        return list(value.items())
    many = parameter.multiple or parameter.nargs == -1
    return [value] if many and not isinstance(value, list) else value
