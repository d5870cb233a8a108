"""What dtrain reads of a Dask client's own state."""

import threading
from collections.abc import Mapping
from typing import Any

from distributed import Client, Future
from distributed.client import FutureCancelledError


def connection_args(client: Client) -> Mapping[str, Any]:
    """Return what a client needs to dial its scheduler and workers, such as its TLS context."""
    return dict(client.connection_args)


def loop_thread(client: Client) -> threading.Thread | None:
    """Return the thread that runs a client's event loop. In a forked child there is none."""
    ident = getattr(client.loop.asyncio_loop, "_thread_id", None)
    others = (thread for thread in threading.enumerate() if not thread.name.startswith("dtrain"))  # idents are reused
    return next((thread for thread in others if thread.ident == ident), None)


def cancellation(future: Future) -> FutureCancelledError | None:
    """Return the error of a future that has been cancelled. Dask's own way to get it would block."""
    return future._state.exception if future.cancelled() else None
