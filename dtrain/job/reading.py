"""Reading a job's input a little ahead in a thread, so that a slow or blocked input delays no verdict."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

from dtrain.job import threads
from dtrain.job.driver import Driver

T = TypeVar("T")

_ITEMS_AHEAD = 2


async def read_ahead(driver: Driver, items: Iterator[T]) -> AsyncIterator[T]:
    """Yield the items. If reading them raises, the job ends with that error."""
    ready: asyncio.Queue[tuple[T] | None] = asyncio.Queue()
    room, is_over, thread_ids = threading.Semaphore(_ITEMS_AHEAD), threading.Event(), driver.thread_ids
    driver.at_end.callback(room.release)
    driver.at_end.callback(is_over.set)

    def fail(error: BaseException) -> None:
        if not is_over.is_set():
            driver.end(error)

    def read() -> None:
        threads.soon(thread_ids.add, thread_id := threading.get_native_id())
        try:
            for item in items:
                threads.soon(ready.put_nowait, (item,))
                if room.acquire() and is_over.is_set():
                    return
            threads.soon(ready.put_nowait, None)
        except BaseException as error:
            threads.soon(fail, error)
        finally:
            threads.soon(thread_ids.discard, thread_id)

    threads.in_reader(read)
    while True:
        with driver.waiting_for("its input to be read"):
            item = await ready.get()
        if item is None:
            return
        room.release()
        yield item[0]
