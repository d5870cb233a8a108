"""dtrain's threads in the caller's process: one event loop for all jobs, and readers of their inputs.

Both are kept for the next job. glibc gives each new thread the next of its arenas, and leaves up to 64 MiB of freed
batches in each, so threads for each job would look like a leak. They are daemons, so that exit never waits
for a blocked reader.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class _Threads:
    def __init__(self) -> None:
        self.starting = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.idle_readers: list[SimpleQueue[Callable[[], None]]] = []


_threads = _Threads()
os.register_at_fork(after_in_child=lambda: vars(_threads).update(vars(_Threads())))


def _loop() -> asyncio.AbstractEventLoop:
    with _threads.starting:
        if _threads.loop is None:
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="dtrain-jobs", daemon=True).start()
            _threads.loop = loop  # only now, so that Ctrl-C can't leave one that doesn't run
        return _threads.loop


def start(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> Future[T]:
    """Run a coroutine on dtrain's loop or on another, free of the calling thread's Dask annotations and task."""
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, loop or _threads.loop or _loop())


def soon(function: Callable[..., object], *args: Any) -> None:
    """Have dtrain's loop call a function."""
    (_threads.loop or _loop()).call_soon_threadsafe(function, *args, context=contextvars.Context())


def in_reader(work: Callable[[], None]) -> None:
    """Run a function that may block for ever in a reader thread."""
    try:
        inbox = _threads.idle_readers.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_read, args=[inbox], name="dtrain-read", daemon=True).start()
    inbox.put(work)


def _read(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        _threads.idle_readers.append(inbox)
