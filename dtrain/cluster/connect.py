"""A Dask client for a named cluster."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import ExitStack, suppress

from distributed import Client, Security
from distributed.comm import get_address_host_port

from dtrain.cluster import credentials
from dtrain.cluster.logs import muted
from dtrain.errors import ClusterUnavailable, InputError

_KNOCK_SECONDS, _CONNECT_SECONDS = 2.0, 10.0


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
            knock(address, _KNOCK_SECONDS)
        timeout = min(stall_timeout, _CONNECT_SECONDS)
        client = Client(address, timeout=timeout, security=security, set_as_default=False, direct_to_workers=True)
    except (OSError, RuntimeError, TypeError) as error:
        raise ClusterUnavailable(
            f"No scheduler answers at {address} ({str(error) or type(error).__name__}).\n{advice}"
        ) from None
    close_with(stack, client)
    return client


def knock(address: str, seconds: float) -> None:
    """Raise unless `address` accepts a connection within `seconds`. Dask would retry for its whole time-out."""
    try:
        host_and_port = get_address_host_port(address)
    except ValueError:
        raise InputError(f"{address!r} isn't a scheduler's address, such as tcp://host:8786.") from None
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection(host_and_port, _CONNECT_SECONDS / 2).close()
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def close_with(stack: ExitStack, client: Client) -> None:
    """Close a client with the stack, quietly: if the scheduler has died, Dask logs its attempt to reconnect."""

    async def own_thread() -> int:
        return threading.get_ident()

    thread_id = client.sync(own_thread)

    def close() -> None:
        with muted(thread_id), suppress(OSError):  # a frozen scheduler never acknowledges
            client.close(timeout=1)

    stack.callback(close)
