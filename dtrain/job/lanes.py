"""Running several pieces of work side by side, each of which drives jobs, so that all stop when one does."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable

from dtrain.job.caller import stop_signal

_HEAD_START_SECONDS = 0.3  # work that is over by then isn't worth the start of more ranks


def side_by_side(work: Callable[[int, bool], None], count: int, lanes: int) -> None:
    """Call `work(number, in_callers_thread)` for each number below `count`, in up to `lanes` threads.

    The first error, or Ctrl-C, ends the jobs of all the threads, and is raised once they have ended.
    """
    numbers, stop, all_taken, errors = iter(range(count)), threading.Event(), threading.Event(), list[BaseException]()

    def lane(in_callers_thread: bool) -> None:
        token = stop_signal.set(stop)
        try:
            all_taken.wait(0 if in_callers_thread else _HEAD_START_SECONDS)
            while not stop.is_set() and (number := next(numbers, None)) is not None:
                work(number, in_callers_thread)
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            all_taken.set()
            stop_signal.reset(token)

    others = [
        threading.Thread(target=contextvars.copy_context().run, args=(lane, False), name="dtrain-lane", daemon=True)
        for _ in range(min(lanes, count) - 1)
    ]
    try:
        for thread in others:
            thread.start()
        lane(True)
        for thread in others:
            thread.join()
    finally:
        stop.set()
        for thread in filter(threading.Thread.is_alive, others):
            thread.join()
    if errors:
        raise errors[0]
