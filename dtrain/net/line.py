"""The socket beneath one of Dask's connections. The scheduler runs this module too (see `shipping`)."""

import socket
from contextlib import suppress
from typing import Any

from distributed.comm import Comm

GRACE_SECONDS = 5  # on top of the stall limit, so that it is the watchdog that judges a silent peer
_DASKS_TCP_SECONDS, _MOST_MILLISECONDS = 30, 2**31 - 1


def stream(comm: Comm) -> Any:
    """Return an open TCP or TLS connection's Tornado stream, or else None. Dask's own API moves only whole messages."""
    return getattr(comm, "stream", None)


def tolerate_silence(comm: Comm, stall_timeout: float) -> None:
    """Keep the kernel from dropping a connection before the stall limit. Dask has it do so after 30 s."""
    if (line := _socket(comm)) is not None and hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = 1000 * max(stall_timeout + GRACE_SECONDS, _DASKS_TCP_SECONDS)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(milliseconds, _MOST_MILLISECONDS)))


def hang_up(comm: Comm) -> None:
    """Close a connection at once, even if a forked child has a copy of its descriptor."""
    if (line := _socket(comm)) is not None:
        with suppress(OSError):
            socket.socket.shutdown(line, socket.SHUT_RDWR)  # beneath any TLS
    comm.abort()


def _socket(comm: Comm) -> socket.socket | None:
    return getattr(stream(comm), "socket", None)
