"""The thread that started a job. While it waits, it shows progress and runs the functions that the driver hands it.

So the user's `on_round` runs in the user's thread, and nothing slow holds up the loop that all jobs share.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from dtrain.errors import Cancelled
from dtrain.net.messages import TICK_SECONDS
from dtrain.report.recorder import Display

T = TypeVar("T")
P = ParamSpec("P")

_serving: ContextVar[Caller | None] = ContextVar("dtrain caller", default=None)
# Once this event is set, the jobs of the thread in whose context it stands end as cancelled.
stop_signal: ContextVar[threading.Event | None] = ContextVar("dtrain stop", default=None)


class Caller:
    def __init__(self, display: Display, scheduler_address: str) -> None:
        self.display, self.scheduler_address = display, scheduler_address
        self.thread_id = threading.get_native_id()
        self.outer = _serving.get()  # the caller of the job whose `on_round` has started this one
        self.runs_inner_job = False
        self._work: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def post(self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Have the caller's thread run a function, without waiting for it. If it raises, so does `serve`."""
        self._work.put(partial(function, *args, **kwargs))

    async def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """As `post`, but wait for the function's result."""
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                result.set_result(function(*args, **kwargs))

        self.post(run)
        return await asyncio.wrap_future(result)

    def serve(self, job: Future[Any], on_tick: Callable[[], None]) -> None:
        """Run what is posted until the job is done."""
        job.add_done_callback(lambda _: self.post(bool))
        token = _serving.set(self)
        try:
            if self.outer is not None:
                self.outer.runs_inner_job = True
            while not (job.done() and self._work.empty()):
                self._next()()
                on_tick()
                if (stop := stop_signal.get()) is not None and stop.is_set():
                    raise Cancelled("The job was stopped, because the call that it was a part of has ended.")
        finally:
            _serving.reset(token)
            if self.outer is not None:
                self.outer.runs_inner_job = False

    def _next(self) -> Callable[[], object]:
        with suppress(Empty):
            return self._work.get(timeout=TICK_SECONDS)
        return bool
