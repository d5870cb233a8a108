"""Opening a connection to dtrain's handler in a Dask worker or scheduler, with Dask's own addresses and TLS.

The public ways to reach a worker don't keep dtrain's promises. `Client.run` and, unless the user's client has
`direct_to_workers`, actor calls carry their arguments through the scheduler. An actor also waits behind other
people's tasks, and can't tell that its caller has died. `run_on_scheduler` would log a line for every sample.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import cloudpickle
from distributed.comm import Comm, connect

from dtrain.net.line import GRACE_SECONDS, hang_up, tolerate_silence
from dtrain.version import MUST_MATCH, versions

READY = "ready"  # a handler's first word
_ABANDON_SECONDS = 1.0  # for a connection that is no longer wanted to open, so that it can be closed

_installed_at: deque[str] = deque(maxlen=2000)


def handler_name() -> str:
    """Name a worker's handler after what must match, so that no other installation's answers."""
    return "dtrain " + " ".join(versions()[name] for name in MUST_MATCH)


def discard(dialling: asyncio.Task[Comm]) -> None:
    """Close the connection, if any, that a finished task has opened."""
    if not dialling.cancelled() and dialling.exception() is None:
        hang_up(dialling.result())


async def dial(address: str, connection_args: Mapping[str, Any], stall_timeout: float) -> Comm:
    connecting = asyncio.create_task(connect(address, timeout=stall_timeout + GRACE_SECONDS, **connection_args))
    try:
        comm: Comm = await asyncio.shield(connecting)
    except asyncio.CancelledError:
        # Dask leaves the socket open, at both ends, if it is cancelled before its own handshake has begun.
        connecting.add_done_callback(discard)
        asyncio.get_running_loop().call_later(_ABANDON_SECONDS, connecting.cancel)
        raise
    tolerate_silence(comm, stall_timeout)
    return comm


async def enter(
    comm: Comm,
    address: str,
    install: Callable[[], Awaitable[None]],
    *,
    installed: bool = False,
    handler: str | None = None,
    **arguments: Any,
) -> None:
    """Hand a connection over to a handler, by default a worker's. Calls `install` first unless it is known to be there.

    Dask logs a line for each installation, and a traceback for each call of a handler that isn't there.
    """

    async def answers() -> bool:
        await comm.write({"op": handler or handler_name(), **arguments})
        return bool(await comm.read() == READY)  # without such a handler, Dask answers None

    if (installed or address in _installed_at) and await answers():
        return
    await install()
    if not await answers():
        raise ConnectionError("dtrain's handler doesn't answer")
    _installed_at.append(address)


async def run(comm: Comm, op: str, function: object, **keywords: Any) -> Any:
    """Call a function at the other end, as `Client.run` does. Raises `RuntimeError` with that end's words."""
    await comm.write({"op": op, "function": cloudpickle.dumps(function), "kwargs": cloudpickle.dumps(keywords)})
    answer = await comm.read()
    if answer["status"] != "OK":
        raise RuntimeError(answer["exception_text"])
    return answer["result"]
