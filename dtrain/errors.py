"""Every way in which a call can fail, with the exit code that the CLI gives it."""

from collections.abc import Iterable
from typing import Any


class DtrainError(Exception):
    """Base of dtrain's errors. If a fit had begun, it has left its `report` and its last `checkpoint`."""

    exit_code = 1
    report: Any = None  # a FitReport, CrossValidationReport or SoakReport
    checkpoint: Any = None  # a Checkpoint


class TrainingFailed(DtrainError):
    """XGBoost or a user's callback raised, or a rank crashed."""


class InputError(DtrainError, ValueError):
    """The data, a parameter or a file can't be used."""

    exit_code = 2


class ClusterUnavailable(DtrainError):
    """The scheduler can't be reached, or has no worker that can do the job."""

    exit_code = 3


class WorkerLost(DtrainError):
    """A worker that the call needs has gone."""

    exit_code = 4


class OutOfMemory(DtrainError):
    """A worker's memory budget or scratch disk is too small for the call."""

    exit_code = 5


class FitStalled(DtrainError):
    """Nothing moved for `Limits.stall_timeout`."""

    exit_code = 6


class FitTimeout(DtrainError):
    """The call outlasted `Limits.timeout`."""

    exit_code = 6


class LeakDetected(DtrainError):
    """A long-lived process keeps growing."""

    exit_code = 7


class Cancelled(DtrainError):
    """Someone cancelled the job, or its Dask tasks."""

    exit_code = 8


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items for a message."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
