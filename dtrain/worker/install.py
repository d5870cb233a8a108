"""Puts dtrain into a running Dask worker, the first time that a client needs it there."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dtrain.core.slots import Slot
from dtrain.core.wire import Blob
from dtrain.net import hooks
from dtrain.version import versions

if TYPE_CHECKING:
    from distributed import Worker
    from distributed.comm import Comm


def install(dask_worker: Worker) -> dict[str, str]:
    """Clients of every release call this, so its name and its result must not change."""
    from dtrain.worker.session import Session
    from dtrain.worker.supervisor import Supervisor

    if hooks.resident(dask_worker) is None:
        supervisor = Supervisor(dask_worker)

        async def serve(comm: Comm, call: str, client: str, lease_seconds: float, memory: int | None) -> None:
            supervisor.sessions[call] = session = Session(supervisor, comm, client, lease_seconds, memory)
            supervisor.wake()
            try:
                await session.serve()
            finally:
                del supervisor.sessions[call]

        async def read(slot: Slot, rows: range) -> Blob:
            return await supervisor.shards[slot.shard].read(slot, rows)

        hooks.settle(dask_worker, supervisor, serve, read)
    return versions()
