"""Groups of options that several commands share, and the objects that they stand for."""

from __future__ import annotations

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import click
from click.core import ParameterSource

from dtrain.cli import config
from dtrain.errors import InputError

if TYPE_CHECKING:
    from dtrain import Files, Limits, Trainer
    from dtrain.core.schema import Task

F = TypeVar("F", bound=Callable[..., Any])
Options: TypeAlias = dict[str, Any]


def group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


class _Param(click.ParamType):  # type: ignore[type-arg]
    name = "NAME=VALUE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, Any]:
        if isinstance(value, tuple):  # from dtrain.toml
            return value
        name, equals, text = (part.strip() for part in str(value).partition("="))
        if not equals:
            self.fail(f"{value!r} isn't NAME=VALUE.")
        value = parameter_value(text)
        return name, text.split(",") if name == "eval_metric" and value is text else value


def parameter_value(text: str) -> Any:
    """Read a number, a list or the like, in JSON's spelling or Python's. Anything else stays text."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return parse(text)
    return text


reading = group(
    click.option("--drop", multiple=True, metavar="COL", help="Leave a column out. Repeatable."),
    click.option("--na", multiple=True, metavar="TEXT", help="One more spelling of a missing value. Repeatable."),
    click.option("--encoding", metavar="NAME", help="Of text files. By default the model's, or UTF-8."),
    click.option("--header/--no-header", default=None, help="Whether text files have one. Usually detected."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where it is ambiguous."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="For dates such as 01/02/2024."),
    click.option(
        "--storage-option", "storage_options", multiple=True, type=_Param(), help="For a URL's file system. Repeatable."
    ),
)
data = group(
    click.argument("data", nargs=-1),
    click.option("--label", metavar="COL", help="The column to predict: a name, or a position from 0."),
    click.option("--weight", metavar="COL", help="Each row's weight."),
    click.option("--group", metavar="COL", help="Each row's query, for ranking; or what folds keep together."),
    click.option("--lower-bound", metavar="COL", help="For survival times, in place of --label."),
    click.option("--upper-bound", metavar="COL", help="Goes with --lower-bound; inf means censored."),
    click.option("--categorical", multiple=True, metavar="COL", help="Read a column as categories. Repeatable."),
    click.option("--drop-unlabeled", is_flag=True, help="Leave out rows that have no label."),
    reading,
    click.option("--on-workers", is_flag=True, help="Have the workers read the files themselves."),
)
training = group(
    click.option(
        "--task",
        type=click.Choice(["classify", "regress", "rank"], case_sensitive=False),
        help="By default a text, boolean or two-valued label classifies, and other numbers regress.",
    ),
    click.option("-p", "--param", "params", multiple=True, type=_Param(), help="An XGBoost parameter. Repeatable."),
    click.option("--early-stop", type=click.IntRange(1), metavar="ROUNDS", help="Stop after so many without gain."),
    click.option("--base-model", metavar="FILE", help="Add trees to this model."),
    click.option("--time-column", metavar="COL", help="Hold out later rows, and train only on earlier ones."),
    click.option("--mlflow", is_flag=True, help="Log the run to MLflow, where MLFLOW_TRACKING_URI says."),
)
validation = group(
    click.option("--valid", multiple=True, metavar="FILE", help="Data to evaluate on after each round."),
    click.option(
        "--valid-fraction",
        type=click.FloatRange(0, 1, min_open=True, max_open=True),
        metavar="SHARE",
        help="Hold out this share of the rows instead.",
    ),
)
model_output = click.option(
    "-o", "--output", default="model.json", metavar="FILE", help="The model. By default, model.json."
)
job_name = click.option("--job-name", metavar="NAME", help="What `dtrain jobs` calls it.")
USUAL_FILE = "scheduler.json"
address = group(
    click.option("--scheduler-file", metavar="FILE", help="The cluster to use. By default, a private local one."),
    click.option("--scheduler", metavar="ADDRESS", help="The cluster, by its scheduler's address."),
    click.option("--tls-ca-file", metavar="FILE", help="For a TLS cluster that dtrain didn't start."),
    click.option("--tls-cert", metavar="FILE", help="This client's certificate."),
    click.option("--tls-key", metavar="FILE", help="This client's private key."),
)
device = click.option("--device", type=click.Choice(["cpu", "cuda"], case_sensitive=False), help="By default, cpu.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else on stdout.")

cluster = group(
    address,
    device,
    click.option("--workers", type=click.IntRange(1), metavar="N", help="Wait for this many workers."),
    click.option("--wait", metavar="TIME", help="How long to wait for them. By default, the stall limit."),
    click.option("--memory", metavar="SIZE", help="Each worker's budget, such as 4GiB. By default, its own limit."),
    click.option("--scheduler-memory", metavar="SIZE", help="By default, 80% of what its host allows."),
    click.option("--timeout", metavar="TIME", help="For the whole call, such as 30m. By default, none."),
    click.option("--stall-timeout", default="60", metavar="TIME", help="Without any progress. By default, 60 s."),
)
quiet = click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary.")
dataset = click.option("--dataset", metavar="NAME", help="Use a named dataset in place of files.")
retries = click.option("--retries", type=click.IntRange(0), default=0, metavar="N", help="Recover from N lost workers.")
ranks = click.option(
    "--ranks",
    type=click.IntRange(1),
    metavar="N",
    help="Train on N workers, each with its own rank, instead of letting dtrain choose.",
)


def files(options: Options, paths: Any) -> Files:
    from dtrain import Files

    return Files(paths, **{field.name: options[field.name] for field in fields(Files) if field.name in options})


def training_data(options: Options) -> tuple[Files, dict[str, Any]]:
    """The files, and which column plays each role."""
    if not options["data"]:
        raise InputError(f"No data is named. Pass files, or write a {config.PATH} such as this:\n\n{config.SAMPLE}")
    found, columns = files(options, options["data"]), roles(options)
    if not columns.keys() & {"label", "lower"} and not found.on_workers and found.is_libsvm():
        columns["label"] = 0
    return found, columns


def roles(options: Options) -> dict[str, Any]:
    named = {"label": "label", "weight": "weight", "group": "group", "lower": "lower_bound", "upper": "upper_bound"}
    return {role: options[name] for role, name in named.items() if options[name] is not None}


def task_and_params(options: Options, *, group_ranks: bool) -> tuple[Task | None, dict[str, Any]]:
    from_file = click.get_current_context().lookup_default("params") or ()
    params = dict(item for item in from_file if isinstance(item, tuple)) | dict(options["params"])
    if options["early_stop"]:
        params["early_stopping_rounds"] = options["early_stop"]
    if options["lower_bound"] is not None:
        params.setdefault("objective", "survival:aft")
    ranks = group_ranks and options["group"] is not None and "objective" not in params
    return options["task"] or ("rank" if ranks else None), params


def limits(options: Options) -> Limits:
    from dtrain import Limits

    return Limits(**{field.name: options[field.name] for field in fields(Limits) if field.name in options})


def is_typed(name: str) -> bool:
    """Whether an option stands on the command line, rather than in dtrain.toml or nowhere."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def where(options: Options) -> tuple[str | None, str | None]:
    """The scheduler's address and file. One given on the command line overrides the other in dtrain.toml."""
    names = ("scheduler", "scheduler_file")
    typed = [name for name in names if is_typed(name)]
    scheduler, scheduler_file = (options[name] if name in (typed or names) else None for name in names)
    return scheduler, scheduler_file


def need_scheduler(options: Options) -> None:
    if not any(where(options)):
        raise InputError("This needs a cluster that outlasts the command. Pass --scheduler-file or --scheduler.")


def named_or_usual(options: Options) -> Options:
    """For a command that only looks at a cluster: unless one is named, it is the one that `cluster up` starts here."""
    return options if any(where(options)) else options | {"scheduler_file": USUAL_FILE}


def trainer(options: Options) -> Trainer:
    from dtrain import Trainer

    return Trainer(**connection(options))


def connection(options: Options) -> dict[str, Any]:
    """The arguments of a Trainer."""
    from dtrain.cluster.credentials import client_security

    scheduler, scheduler_file = where(options)
    tls = [options[name] for name in ("tls_ca_file", "tls_cert", "tls_key")]
    return {
        "client": scheduler,
        "scheduler_file": scheduler_file,
        "limits": limits(options),
        "workers": options.get("workers"),
        "wait": options.get("wait"),
        "device": options.get("device") or dict(options.get("params", ())).get("device"),
        "security": client_security(*tls) if any(tls) else None,
    }
