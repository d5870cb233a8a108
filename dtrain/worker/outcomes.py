"""What a worker keeps of the detached fits that it has driven: for a time, and within a size. The oldest go first."""

import os
from collections import deque
from concurrent.futures import Executor
from dataclasses import dataclass

import dask
from dask.utils import format_bytes, format_time

from dtrain.limits import seconds, size
from dtrain.system.activity import Clock

MOST_OUTCOMES = 100  # each takes one of the worker's descriptors
_REMEMBERED_LOSSES = 1000


@dataclass
class Kept:
    descriptor: int  # of a file with no name
    size_bytes: int
    kept_at: float
    is_awaited: bool  # nobody has collected it yet, so the worker mustn't be retired


class Outcomes:
    def __init__(self, disk: Executor, clock: Clock) -> None:
        """`disk` has one thread, so that a file isn't closed in the middle of a read."""
        self.kept: dict[str, Kept] = {}  # by job, the oldest first
        self._disk, self._clock = disk, clock
        self._most_seconds = seconds("dtrain.results-time", dask.config.get("dtrain.results-time", "24h"))
        self._most_bytes = size("dtrain.results-size", dask.config.get("dtrain.results-size", "2GiB"))
        self._losses: deque[tuple[str, str]] = deque(maxlen=_REMEMBERED_LOSSES)  # each job, and the reason

    def add(self, job_id: str, descriptor: int, *, is_awaited: bool) -> None:
        new = self.kept[job_id] = Kept(descriptor, os.fstat(descriptor).st_size, self._clock.now(), is_awaited)
        limit = f"{format_bytes(self._most_bytes)} (dtrain.results-size)"
        if new.size_bytes > self._most_bytes:
            self.drop(job_id, f"it took {format_bytes(new.size_bytes)}, and the worker keeps at most {limit}")
        while len(self.kept) > MOST_OUTCOMES or sum(each.size_bytes for each in self.kept.values()) > self._most_bytes:
            reason = f"it made way for newer ones, since the worker keeps at most {MOST_OUTCOMES} results and {limit}"
            self.drop(next(iter(self.kept)), reason)

    def expire(self) -> None:
        for job_id, kept in list(self.kept.items()):
            if self._clock.now() - kept.kept_at >= self._most_seconds:
                self.drop(job_id, f"it expired after {format_time(self._most_seconds)} (dtrain.results-time)")

    def drop(self, job_id: str, reason: str) -> None:
        self._disk.submit(os.close, self.kept.pop(job_id).descriptor)
        self._losses.append((job_id, reason))

    def why_gone(self, job_id: str) -> str | None:
        return dict(self._losses).get(job_id)
