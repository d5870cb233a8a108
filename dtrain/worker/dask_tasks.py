"""What dtrain's Dask tasks run. A task names its function only as text, so the scheduler needs no dtrain to load it."""

import asyncio
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import distributed
from dask.task_spec import Task

from dtrain.core.wire import unpack
from dtrain.errors import WorkerLost
from dtrain.net import worker_side
from dtrain.worker import inbox


def task(key: Any, function: Callable[..., Any], *args: Any) -> Task:
    """Make a task that calls one of this module's functions."""
    return Task(key, operator.call, Task(None, pkgutil.resolve_name, f"{__name__}:{function.__name__}"), *args)


def hold_worker(home: str | None, reason: str) -> None:
    """Mark the worker at `home` as busy while a session or a shard needs it, without taking one of its threads."""
    worker = distributed.get_worker()
    distributed.secede()
    if home in (worker.address, worker.contact_address):
        if home and (supervisor := worker_side.supervisor(worker)):
            supervisor.block_while_needed(reason)
    elif home:  # another worker took the task, since its own was busy or has gone

        async def home_remains() -> bool:
            await asyncio.sleep(1)
            return await worker_side.is_in_cluster(worker, home)

        if asyncio.run_coroutine_threadsafe(home_remains(), worker.loop.asyncio_loop).result():
            raise distributed.Reschedule


def run_partition(session: str, *parts: Any) -> Any:
    """Run, on one partition or file, the function that a job has registered with its session."""
    supervisor = worker_side.supervisor(distributed.get_worker())
    if supervisor is None or (own := supervisor.sessions.get(session)) is None:
        raise ConnectionError("the job has ended on this worker, so Dask can't compute its result (again)")
    return own.run_task(*parts)


def receive(key: str, seconds: float) -> Any:
    """Return the value that the client hands to this task, without taking a thread while it waits."""
    distributed.secede()
    try:
        return unpack(inbox.receive(distributed.get_worker().address, key, seconds))
    except TimeoutError:
        raise WorkerLost(
            f"No worker has the model, and the client that predicted didn't send it within {seconds:g} s.\n"
            "It has been closed or suspended. Predict again."
        ) from None
