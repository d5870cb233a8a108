"""How one Dask client reaches its workers: directly or, where that fails, through the scheduler.

A worker counts as out of reach only when it answers through the scheduler and still doesn't directly. One that is dead
or frozen answers neither way, so it decides nothing. A relayed client tries the direct way again now and then, in the
background, and goes back to it if it works.
"""

from __future__ import annotations

import asyncio
import math
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from distributed import Client
from distributed.comm import Comm

from dtrain.net import client_side, dial, line, tunnel

# For the direct way: before the scheduler is asked, and after the worker has answered through it.
_HEAD_START_SECONDS, _LAST_CHANCE_SECONDS = 0.5, 1.0
_RECHECK_SECONDS, _PROBE_SECONDS = 30.0, 3.0

_routes: WeakKeyDictionary[Client, Route] = WeakKeyDictionary()


def route_of(client: Client, scheduler: str) -> Route:
    """Return the one route of a client, whose scheduler has that address. Call it on dtrain's loop."""
    if client not in _routes:
        _routes[client] = Route(client, scheduler)
    return _routes[client]


class Route:
    def __init__(self, client: Client, scheduler: str) -> None:
        self.is_announced = False  # whether the user has been told of the relay
        self._scheduler, self._connection_args = scheduler, client_side.connection_args(client)
        self._diversion = client_side.Diversion(client, self._address_for)
        self._unreachable: dict[str, float] = {}  # by worker, when the direct way was last tried
        self._reaches_some = False
        self._probes: set[asyncio.Task[None]] = set()

    def relays(self, worker: str) -> bool:
        """Whether the way to a worker is through the scheduler. While none is in reach, that goes for new ones too."""
        return worker in self._unreachable or (bool(self._unreachable) and not self._reaches_some)

    async def dial(self, worker: str, stall_timeout: float) -> Comm:
        """Connect to a worker by whichever way works. Raises `OSError` if none does."""
        if self.relays(worker):
            self._recheck(worker)
            return await self._through_scheduler(worker, stall_timeout)
        dialling = [direct := asyncio.create_task(dial.dial(worker, self._connection_args, stall_timeout))]
        try:
            await asyncio.wait([direct], timeout=None if worker.startswith("inproc://") else _HEAD_START_SECONDS)
            if not _has_answered(direct) and not worker.startswith("inproc://"):
                dialling.append(relayed := asyncio.create_task(self._through_scheduler(worker, stall_timeout)))
                await asyncio.wait([relayed] if direct.done() else dialling, return_when=asyncio.FIRST_COMPLETED)
                if _has_answered(relayed):
                    await asyncio.wait([direct], timeout=_LAST_CHANCE_SECONDS)
                if _has_answered(relayed) and not _has_answered(direct):
                    self._unreachable[worker] = time.monotonic()
                    self._diversion.begin()
                    return dialling.pop().result()
            await asyncio.wait([direct])
            comm = dialling.pop(0).result()
            self._reaches_some = True
            return comm
        finally:
            for unwanted in dialling:
                unwanted.add_done_callback(dial.discard)
                unwanted.cancel()

    async def _through_scheduler(self, worker: str, stall_timeout: float) -> Comm:
        args = {**self._connection_args, "stall_timeout": stall_timeout}
        return await dial.dial(tunnel.address(self._scheduler, worker), args, stall_timeout)

    def _address_for(self, peer: str) -> str:
        return tunnel.address(self._scheduler, peer) if peer != self._scheduler and self.relays(peer) else peer

    def _recheck(self, worker: str) -> None:
        async def probe() -> None:
            with suppress(Exception):  # on this side of a tunnel, anything may listen at a worker's address
                line.hang_up(await asyncio.wait_for(dial.dial(worker, self._connection_args, 0), _PROBE_SECONDS))
                self._unreachable.pop(worker, None)
                self._reaches_some = True

        if time.monotonic() - self._unreachable.get(worker, -math.inf) > _RECHECK_SECONDS:
            self._unreachable[worker] = time.monotonic()
            self._probes.add(task := asyncio.create_task(probe()))
            task.add_done_callback(self._probes.discard)


def _has_answered(dialling: asyncio.Task[Comm]) -> bool:
    return dialling.done() and dialling.exception() is None
