"""What dtrain reads of a Dask client's own state, and the one thing that it may change there."""

import threading
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, ref

from distributed import Client, Future
from distributed.client import FutureCancelledError
from distributed.comm import Comm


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


async def states(client: Client, keys: list[str]) -> dict[str, str | None]:
    """Ask the scheduler for the state of each task, which is None once it has forgotten it. No future keeps them."""
    return dict(await client.scheduler.get_task_status(keys=keys))


class Diversion:
    """Once begun, has a client's pool of connections dial `address_for(peer)` in place of each peer.

    A direct scatter or gather then works through a tunnel. Dask's own way, `direct=False`, would hold all that it moves
    in the scheduler's memory at once.
    """

    def __init__(self, client: Client, address_for: Callable[[str], str]) -> None:
        self._client, self._address_for, self._has_begun = ref(client), address_for, False

    def begin(self) -> None:
        if self._has_begun or (client := self._client()) is None:
            return
        self._has_begun, pool = True, client.rpc
        connect, reuse, dialled = pool.connect, pool.reuse, WeakKeyDictionary[Comm, str]()

        async def connect_diverted(addr: str, *args: Any, **kwargs: Any) -> Comm:
            comm = await connect(address := self._address_for(addr), *args, **kwargs)
            dialled[comm] = address
            return comm

        pool.connect, pool.reuse = connect_diverted, lambda addr, comm: reuse(dialled.pop(comm, addr), comm)
