"""How dtrain lodges in a Dask worker, and what it reads of the worker's own state."""

import json
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any

from distributed import Worker
from distributed.comm import Comm

from dtrain.net import dial, line
from dtrain.net.messages import Terms
from dtrain.net.scheduler_side import METRIC, VERSIONS_METRIC
from dtrain.version import versions

_EXTENSION = "dtrain"


def supervisor(worker: Worker) -> Any:
    """Return dtrain's supervisor in a worker, or None if it hasn't been installed."""
    return worker.extensions.get(_EXTENSION)


def install_handler(worker: Worker, resident: object, serve: Callable[[Comm, Terms], Awaitable[None]]) -> None:
    """Have `serve` take each connection that asks for a session. Dask closes `resident` along with the worker."""

    async def handle(comm: Comm, terms: dict[str, Any]) -> None:
        line.tolerate_silence(comm, terms["stall_timeout"])
        await comm.write(dial.READY)
        await serve(comm, Terms(**terms))

    worker.extensions[_EXTENSION] = resident
    worker.handlers[dial.handler_name()] = handle
    worker.metrics[METRIC] = lambda _: dial.handler_name()
    worker.metrics[VERSIONS_METRIC] = lambda _: json.dumps(versions())


def running_tasks(worker: Worker) -> frozenset[Hashable]:
    """Return the keys of the tasks that occupy the worker's threads."""
    return frozenset(task.key for task in worker.state.executing)


def seceded_tasks(worker: Worker) -> frozenset[Hashable]:
    """Return the keys of the tasks that are running but have left the worker's thread pool."""
    return frozenset(task.key for task in worker.state.long_running)


def threads(worker: Worker) -> int:
    return int(worker.state.nthreads)


def memory_limit_bytes(worker: Worker) -> int | None:
    limit: int | None = worker.memory_manager.memory_limit
    return limit


def connection_args(worker: Worker) -> Mapping[str, Any]:
    """Return what the worker needs to dial another, such as its TLS context."""
    return dict(worker.connection_args)


def is_fetching(worker: Worker) -> bool:
    return bool(worker.state.transfer_incoming_count)


def managed_bytes(worker: Worker) -> int:
    """Return the size of the results that Dask holds on the worker."""
    return int(worker.state.nbytes)


async def is_in_cluster(worker: Worker, address: str) -> bool:
    """Ask the worker's scheduler whether there is a worker at an address."""
    return bool(await worker.scheduler.ncores(workers=[address]))
