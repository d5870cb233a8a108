"""The limits that every call runs under."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dask.utils import parse_bytes, parse_timedelta

from dtrain.errors import InputError

UNLIMITED_BYTES = 1 << 62  # for a look at a cluster, which must work however large the scheduler is


@dataclass(frozen=True, init=False)
class Limits:
    """Times are seconds or text such as "5m"; sizes are bytes or text such as "4GiB".

    stall_timeout: how long a call may go without any progress.
    timeout: how long a whole call may take, queueing included.
    memory: the budget of each worker with its rank. None: the worker's own limit.
    scheduler_memory: the scheduler's budget. None: 80% of what its host allows.
    """

    stall_timeout: float
    timeout: float | None
    memory: int | None
    scheduler_memory: int | None

    def __init__(
        self,
        stall_timeout: float | str = 60,
        timeout: float | str | None = None,
        memory: int | str | None = None,
        scheduler_memory: int | str | None = None,
    ) -> None:
        vars(self).update(
            stall_timeout=seconds("stall_timeout", stall_timeout),
            timeout=None if timeout is None else seconds("timeout", timeout),
            memory=None if memory is None else size("memory", memory),
            scheduler_memory=None if scheduler_memory is None else size("scheduler_memory", scheduler_memory),
        )


def seconds(name: str, value: float | str) -> float:
    return float(_positive(name, value, parse_timedelta, "seconds, or text such as '5m'"))


def size(name: str, value: int | str) -> int:
    return int(_positive(name, value, parse_bytes, "bytes, or text such as '4GiB'"))


def _positive(name: str, value: object, parse: Callable[[Any], Any], allowed: str) -> float:
    try:
        number = float(parse(value))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        number = 0
    if not number > 0:
        raise InputError(f"{name} is {value!r}; it must be a positive number of {allowed}.")
    return number


def port_range(name: str, text: object) -> range:
    if text is None:
        return range(0)
    if not (found := re.fullmatch(r"(\d+) *[-:] *(\d+)", str(text))) or not 0 < int(found[1]) < int(found[2]) < 65536:
        raise InputError(f"{name} is {text!r}; it must be a range of ports, such as 20000-20999.")
    return range(int(found[1]), int(found[2]) + 1)
