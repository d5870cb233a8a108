"""Telling a process that is slow from one that is stuck."""

import time
from collections.abc import Container

import psutil

_WINDOW_SECONDS = 0.5
_LONGEST_TICK_SECONDS = 0.5


class Clock:
    """Counts the seconds for which a watcher has been awake, so that it blames nobody for its own suspension."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._awake = 0.0

    def now(self) -> float:
        real = time.monotonic()
        self._awake += min(real - self._read_at, _LONGEST_TICK_SECONDS)
        self._read_at = real
        return self._awake


class Activity:
    """Tracks when a process last worked: when it used over `share` of a core, or mostly stood waiting for one."""

    def __init__(self, share: float, now: float) -> None:
        self.worked_at = now
        self._share = share
        self._window: tuple[float, float] | None = None
        self._runnable = 0

    def note(self, now: float, cpu_seconds: float, *, runnable: bool = False) -> None:
        self._window = self._window or (now, cpu_seconds)
        self._runnable += 1 if runnable else -1
        began, cpu_then = self._window
        if now - began >= _WINDOW_SECONDS:
            if cpu_seconds - cpu_then > self._share * (now - began) or self._runnable > 0:
                self.worked_at = now
            self._window, self._runnable = (now, cpu_seconds), 0


def thread_cpu_seconds(process: psutil.Process, thread_ids: Container[int]) -> float:
    """Return the CPU time of some of a process's threads, given by their native ids."""
    return sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id in thread_ids)
