"""Every use of Dask's RPC layer, which lies beneath its public client API.

The public ways to reach a worker don't keep dtrain's promises. `Client.run` and, unless the user's
client has `direct_to_workers`, actor calls carry their arguments through the scheduler. An actor
also waits behind other people's tasks, and can't tell that its caller has died. So each call
opens one connection of Dask's own (with its addresses and TLS) to a handler on each worker, and
one to a handler on the scheduler, since `run_on_scheduler` would log a line for every sample.
"""

from __future__ import annotations

import os
import socket
import types
from collections.abc import Awaitable, Callable
from dataclasses import astuple
from functools import cache
from typing import Any

import cloudpickle
from distributed import Client, Worker
from distributed.comm import Comm, connect
from distributed.core import send_recv
from distributed.protocol import to_serialize

from dtrain.core.slots import Slot
from dtrain.core.wire import Blob
from dtrain.errors import ClusterUnavailable
from dtrain.net.messages import TICK_SECONDS, SchedulerSample
from dtrain.system.cgroup import host_bytes
from dtrain.version import versions

_NAME = "dtrain"


class PeerLost(Exception):
    pass


def resident(worker: Worker) -> Any:
    return worker.extensions.get(_NAME)


def settle(
    worker: Worker,
    supervisor: object,
    serve: Callable[..., Awaitable[None]],
    read: Callable[[Slot, range], Awaitable[Blob]],
) -> None:
    async def read_for_peer(slot: list[Any], start: int, stop: int) -> object:
        return [to_serialize(await read(Slot(*slot), range(start, stop)))]  # bare, inproc:// would leave it wrapped

    worker.extensions[_NAME] = supervisor  # so that Dask closes it with the worker
    worker.handlers.update(dtrain_serve=serve, dtrain_read=read_for_peer)


async def read_from_peer(worker: Worker, peer: str, slot: Slot, rows: range) -> Blob:
    try:
        blobs: list[Blob] = await worker.rpc(peer).dtrain_read(slot=astuple(slot), start=rows.start, stop=rows.stop)
    except (OSError, KeyError) as error:
        raise PeerLost(repr(error)) from error
    return blobs[0]


def task_function(call: str) -> Callable[..., Any]:
    """A Dask task that runs what the call has lent its session. It names nothing of dtrain's."""
    name = _NAME

    def dtrain_partition(*parts: Any) -> Any:
        from distributed import get_worker

        return get_worker().extensions[name].sessions[call].run_task(*parts)

    return dtrain_partition


async def dial(client: Client, address: str, seconds: float) -> Comm:
    comm: Comm = await connect(address, timeout=seconds, **client.connection_args)
    return comm


@cache
def _pickled(function: Callable[..., Any]) -> bytes:
    return bytes(cloudpickle.dumps(function))


async def run(comm: Comm, function: Callable[..., Any], op: str = "run") -> Any:
    """As `Client.run`, but straight to one worker. Raises `RuntimeError` with the worker's words."""
    await comm.write({"op": op, "function": _pickled(function)})
    answer = await comm.read()
    if answer["status"] != "OK":
        raise RuntimeError(answer["exception_text"])
    return answer["result"]


async def begin_session(comm: Comm, call: str, lease_seconds: float, memory: int | None) -> None:
    terms = {"call": call, "lease_seconds": lease_seconds, "memory": memory}
    await send_recv(comm, op="dtrain_serve", reply=False, client=f"{socket.gethostname()}, pid {os.getpid()}", **terms)


def _feed_name() -> str:
    """A scheduler may outlive this release."""
    return f"dtrain_feed_{versions()['dtrain']}"


@cache
def _feed_installer() -> Callable[[Any], None]:
    """Its functions travel by value, so the scheduler needs no dtrain."""
    limit = types.FunctionType(host_bytes.__code__, {"__builtins__": __builtins__}, None, host_bytes.__defaults__)
    tick_seconds, name = TICK_SECONDS, _feed_name()

    def dtrain_install(dask_scheduler: Any) -> None:
        import asyncio
        import contextlib

        import psutil

        async def hung_up(comm: Any) -> None:
            with contextlib.suppress(OSError):
                await comm.read()

        async def feed(comm: Any) -> None:
            process, allowed, addresses = psutil.Process(), limit(), None
            ended = asyncio.create_task(hung_up(comm))
            with contextlib.suppress(OSError):
                while not ended.done():
                    kills = dask_scheduler.get_events("worker-restart-memory")[-50:]
                    fields = {
                        "rss_bytes": process.memory_info().rss,
                        "host_bytes": allowed,
                        "killed_for_memory": {event["worker"]: event["rss"] for _, event in kills},
                    }
                    if addresses != (addresses := set(dask_scheduler.workers)):
                        fields["workers"] = {at: str(worker.name) for at, worker in dask_scheduler.workers.items()}
                    await comm.write(fields)
                    await asyncio.wait([ended], timeout=tick_seconds)
            comm.abort()

        dask_scheduler.handlers.setdefault(name, feed)  # Dask would keep each new one in a cache

    return dtrain_install


async def begin_feed(comm: Comm) -> None:
    """Have the scheduler send samples."""
    try:
        await run(comm, _feed_installer(), "run_function")
    except RuntimeError as error:
        raise ClusterUnavailable(
            f"The scheduler can't run dtrain's monitor: {error}\nIt must have the same Python as this client."
        ) from None
    await send_recv(comm, op=_feed_name(), reply=False)


async def read_feed(comm: Comm, previous: SchedulerSample | None) -> SchedulerSample:
    """The list of workers comes only when it has changed."""
    return SchedulerSample(**{"workers": previous.workers if previous else {}, **await comm.read()})
