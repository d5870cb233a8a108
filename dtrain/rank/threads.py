"""How many threads a rank uses. Its worker changes that as other jobs come and go."""

import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import xgboost

from dtrain.core.wire import LENGTH

A = TypeVar("A")
R = TypeVar("R")

_MOST_PYTHON_THREADS = 4  # each holds a batch, and they share the interpreter


class Threads:
    def __init__(self, counts: socket.socket) -> None:
        """The worker writes each new number of threads to `counts`."""
        self.count, self._counts = 1, counts
        self._pool = ThreadPoolExecutor(_MOST_PYTHON_THREADS)
        counts.setblocking(False)

    def follow(self) -> None:
        """Take the latest number. It is a ceiling on any `nthread`, so no booster or matrix needs to be told."""
        with suppress(BlockingIOError):
            for (count,) in LENGTH.iter_unpack(self._counts.recv(1024 * LENGTH.size)):
                self.count = count
                xgboost.set_config(nthread=self.count)

    def map(self, function: Callable[[A], R], items: Iterable[A]) -> Iterator[R]:
        """Yield the results in order, while threads work a few items ahead. NumPy lets them run side by side."""
        if self.count == 1:
            yield from map(function, items)
            return
        started = deque[Future[R]]()
        try:
            for item in items:
                started.append(self._pool.submit(function, item))
                if len(started) > min(self.count, _MOST_PYTHON_THREADS):
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
        finally:
            wait(started)
