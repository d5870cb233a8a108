"""Carrying the type of an error that was raised in a rank to the caller, who can then catch it by that type."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from dtrain.core.wire import Blob, pack, unpack
from dtrain.errors import DtrainError, TrainingFailed


def packed_cause(error: BaseException) -> Blob | None:
    """Pack an error's type, with its attributes if they can be pickled."""
    for attributes in (vars(error), {}):
        with suppress(Exception):
            return pack((type(error), attributes))
    return None


def training_failed(message: str, cause: Blob | None) -> TrainingFailed:
    """Return a `TrainingFailed` that is also of the packed cause's type, wherever Python allows that."""
    with suppress(Exception):  # its module may be only on the workers, or its class may refuse to be extended
        kind, attributes = unpack(cause) if cause is not None else (DtrainError, {})
        if issubclass(kind, Exception) and not issubclass(kind, DtrainError):
            error = _of_both_types(kind, message)
            vars(error).update(attributes)
            return error
    return TrainingFailed(message)


def _of_both_types(kind: type[Exception], message: str) -> TrainingFailed:
    def reduce(error: TrainingFailed) -> tuple[Any, ...]:
        return _of_both_types, (kind, message), vars(error)

    members = {"__module__": TrainingFailed.__module__, "__str__": lambda _: message, "__reduce__": reduce}
    both: type[TrainingFailed] = type(TrainingFailed.__name__, (TrainingFailed, kind), members)
    error = both.__new__(both)
    error.args = (message,)
    return error
