"""The parameters that a search varies, and the values that each may take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias

from dtrain.errors import InputError

# By name: a pair of bounds, with "log" as a third item for a logarithmic scale, or a list of choices. Or else a
# function that takes an Optuna trial and returns the parameters.
Space: TypeAlias = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]]

_TREES = {
    "learning_rate": (0.05, 0.3, "log"),
    "max_depth": (3, 10),
    "min_child_weight": (1.0, 50.0, "log"),
    "subsample": (0.6, 1.0),
    "colsample_bytree": (0.5, 1.0),
    "reg_lambda": (0.1, 50.0, "log"),
}
_LINEAR = {"reg_lambda": (1e-5, 1.0, "log"), "reg_alpha": (1e-6, 0.1, "log")}
_ALIASES = {"eta": "learning_rate", "lambda": "reg_lambda", "alpha": "reg_alpha"}


def usual(given: Collection[str], *, linear: bool) -> Space:
    """Return the space for a user who names none. Parameters that are `given` stay as they are."""
    fixed = {_ALIASES.get(name, name) for name in given}
    return {name: values for name, values in (_LINEAR if linear else _TREES).items() if name not in fixed}


def check(space: Space) -> None:
    if not space:
        raise InputError("There is nothing to search: the space is empty, or each of its parameters is already given.")
    for name, values in () if callable(space) else space.items():
        is_range = isinstance(values, tuple) and len(values) >= 2 and values[2:] in ((), ("log",))
        if is_range and all(isinstance(bound, Real) for bound in values[:2]):
            if values[0] <= values[1] and (values[0] > 0 or not values[2:]):
                continue
        elif isinstance(values, list) and values:
            continue
        raise InputError(
            f"The values of {name} are {values!r}. "
            "Give a list of choices, (low, high) or, above zero, (low, high, 'log')."
        )


def suggest(space: Space, trial: Any) -> dict[str, Any]:
    """Have an Optuna trial choose its parameters. Bounds that are both whole numbers give whole numbers."""
    if callable(space):
        return dict(space(trial))

    def value(name: str, values: Any) -> Any:
        if isinstance(values, list):
            return trial.suggest_categorical(name, values)
        is_whole = all(isinstance(bound, Integral) for bound in values[:2])
        return (trial.suggest_int if is_whole else trial.suggest_float)(name, *values[:2], log=len(values) > 2)

    return {name: value(name, values) for name, values in space.items()}
