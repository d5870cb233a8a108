"""A Dask client for a named cluster."""

from __future__ import annotations

import asyncio
import os
import socket
import threading
from contextlib import ExitStack, suppress

from distributed import Client, Security
from distributed.comm import get_address_host_port

from dtrain.cluster import credentials
from dtrain.cluster.logs import muted
from dtrain.errors import ClusterUnavailable, InputError
from dtrain.job import threads
from dtrain.net import dial, line

_GREET_SECONDS, _KNOCK_SECONDS, _CONNECT_SECONDS = 2.0, 3.0, 10.0


def remote(
    stack: ExitStack,
    address: str | None,
    scheduler_file: str | os.PathLike[str] | None,
    security: Security | None,
    stall_timeout: float,
) -> Client:
    """Connect to a scheduler, or fail quickly. Dask itself would wait for ever for a missing scheduler file."""
    advice = "Check the address, and that the scheduler is running."
    if scheduler_file is not None:
        address = credentials.read_address(scheduler_file)
        if address.startswith("tls://"):
            security = security or credentials.find(scheduler_file)
        advice = f"{scheduler_file} may be left over from a scheduler that has stopped. Start the cluster again."
    assert address is not None
    if address.startswith("tls://") and not (security or Security()).tls_ca_file:
        raise ClusterUnavailable(
            f"The scheduler at {address} needs TLS credentials, and none can be read.\n"
            "Copy the .dtrain folder that lies beside its scheduler file, or pass --tls-ca-file, --tls-cert and "
            "--tls-key (Trainer's security=)."
        )
    try:
        if not address.startswith("inproc://"):
            _check_answers(address, security or Security())
        timeout = min(stall_timeout, _CONNECT_SECONDS)
        client = Client(address, timeout=timeout, security=security, set_as_default=False, direct_to_workers=True)
    except (OSError, RuntimeError, TypeError) as error:
        raise ClusterUnavailable(
            f"No scheduler answers at {address} ({str(error) or type(error).__name__}).\n{advice}"
        ) from None
    close_with(stack, client)
    return client


def _check_answers(address: str, security: Security) -> None:
    """Raise soon if nothing listens at `address`. Dask's client would retry for its whole time-out."""
    _host_and_port(address)

    async def greet() -> None:
        greeting = dial.dial(address, security.get_connection_args("client"), _GREET_SECONDS)
        line.hang_up(await asyncio.wait_for(greeting, _GREET_SECONDS))

    try:
        threads.start(greet()).result()
    except OSError:  # a scheduler that is only slow, or that refuses these credentials, is left to Dask's client
        knock(address)


def knock(address: str) -> None:
    """Raise unless `address` accepts a connection. A scheduler with TLS logs this as a failed handshake."""
    socket.create_connection(_host_and_port(address), _KNOCK_SECONDS).close()


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        host, port = get_address_host_port(address)
    except ValueError:
        raise InputError(f"{address!r} isn't a scheduler's address, such as tcp://host:8786.") from None
    return host, port


def close_with(stack: ExitStack, client: Client) -> None:
    """Close a client with the stack, quietly: if the scheduler has died, Dask logs its attempt to reconnect."""

    async def own_thread() -> int:
        return threading.get_ident()

    thread_id = client.sync(own_thread)

    def close() -> None:
        with muted(thread_id), suppress(OSError):  # a frozen scheduler never acknowledges
            client.close(timeout=1)

    stack.callback(close)
