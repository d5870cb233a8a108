"""Opening a connection to dtrain's handler in a Dask worker or scheduler, with Dask's own addresses and TLS.

The public ways to reach a worker don't keep dtrain's promises. `Client.run` and, unless the user's client has
`direct_to_workers`, actor calls carry their arguments through the scheduler. An actor also waits behind other
people's tasks, and can't tell that its caller has died. `run_on_scheduler` would log a line for every sample.
"""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
from distributed.comm import Comm, connect

from dtrain.version import versions

READY = "ready"  # a handler's first word
_GRACE_SECONDS = 5  # on top of the stall limit, so that it is the watchdog that judges a silent peer
_ABANDON_SECONDS = 1.0  # for a connection that is no longer wanted to open, so that it can be closed
_DASKS_TCP_SECONDS, _MOST_MILLISECONDS = 30, 2**31 - 1

_installed_at: deque[str] = deque(maxlen=2000)


def handler_name() -> str:
    """Name the handler after this installation, so that only one of the same dtrain, XGBoost and Python answers."""
    return "dtrain " + " ".join(versions().values())


async def dial(address: str, connection_args: Mapping[str, Any], stall_timeout: float) -> Comm:
    def discard(done: asyncio.Task[Comm]) -> None:
        if not done.cancelled() and done.exception() is None:
            hang_up(done.result())

    connecting = asyncio.create_task(connect(address, timeout=stall_timeout + _GRACE_SECONDS, **connection_args))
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
    comm: Comm, address: str, install: Callable[[], Awaitable[None]], *, installed: bool = False, **arguments: Any
) -> None:
    """Hand a connection over to dtrain's handler, calling `install` first unless the handler is known to be there.

    Dask logs a line for each installation, and a traceback for each call of a handler that isn't there.
    """

    async def answers() -> bool:
        await comm.write({"op": handler_name(), **arguments})
        return bool(await comm.read() == READY)  # without such a handler, Dask answers None

    if (installed or address in _installed_at) and await answers():
        return
    await install()
    if not await answers():
        raise ConnectionError("dtrain's handler doesn't answer")
    _installed_at.append(address)


async def run(comm: Comm, op: str, function: Callable[..., Any], **keywords: Any) -> Any:
    """Call a function at the other end, as `Client.run` does. Raises `RuntimeError` with that end's words."""
    await comm.write({"op": op, "function": cloudpickle.dumps(function), "kwargs": cloudpickle.dumps(keywords)})
    answer = await comm.read()
    if answer["status"] != "OK":
        raise RuntimeError(answer["exception_text"])
    return answer["result"]


def tolerate_silence(comm: Comm, stall_timeout: float) -> None:
    """Keep the kernel from dropping a connection before the stall limit. Dask has it do so after 30 s."""
    if (line := _socket(comm)) is not None and hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = 1000 * max(stall_timeout + _GRACE_SECONDS, _DASKS_TCP_SECONDS)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(milliseconds, _MOST_MILLISECONDS)))


def hang_up(comm: Comm) -> None:
    """Close a connection at once, even if a forked child has a copy of its descriptor."""
    if (line := _socket(comm)) is not None:
        with suppress(OSError):
            socket.socket.shutdown(line, socket.SHUT_RDWR)  # beneath any TLS
    comm.abort()


def _socket(comm: Comm) -> socket.socket | None:
    return getattr(getattr(comm, "stream", None), "socket", None)
