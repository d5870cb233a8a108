"""Handing a value from the client straight to the Dask task that is to return it, whichever worker runs that task."""

import asyncio
from collections.abc import Hashable
from concurrent.futures import Future

from dtrain.core.wire import Blob
from dtrain.worker.session import Session

_POLL_SECONDS = 0.005
_waiting: dict[tuple[str, Hashable], Future[Blob]] = {}  # by the worker's address and the task's key


def receive(address: str, key: Hashable, seconds: float) -> Blob:
    """Wait in a task's thread until its value is delivered. Raises `TimeoutError` after so many seconds."""
    _waiting[address, key] = delivery = Future[Blob]()
    try:
        return delivery.result(seconds)
    finally:
        _waiting.pop((address, key), None)


async def until_wanted(session: Session, key: Hashable) -> None:
    """Return once the task waits for its value on this worker."""
    while (session.resources.worker.address, key) not in _waiting:
        await asyncio.sleep(_POLL_SECONDS)


async def deliver(session: Session, key: Hashable, value: Blob) -> None:
    if (delivery := _waiting.pop((session.resources.worker.address, key), None)) is not None:
        delivery.set_result(value)
