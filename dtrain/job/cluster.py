"""Where jobs run, and under which limits."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

import distributed

from dtrain.errors import ClusterUnavailable, InputError
from dtrain.job import threads
from dtrain.limits import Limits
from dtrain.net import client_side
from dtrain.net.route import Route, route_of

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    client: distributed.Client
    limits: Limits
    workers: int | None = None  # how many to wait for
    wait_seconds: float | None = None
    on_gpu: bool = False  # unless an estimator names its own device
    pid: int = field(default_factory=os.getpid)

    @property
    def address(self) -> str:
        """The scheduler's address, which is empty once the client has closed."""
        return str(getattr(self.client.scheduler, "address", ""))

    @property
    def embedded(self) -> bool:
        """Whether the scheduler and workers are threads of this process."""
        return self.address.startswith("inproc://")

    @property
    def route(self) -> Route:
        """The way to the workers, which all of the client's jobs share. It belongs to dtrain's loop."""
        return route_of(self.client, self.address)

    def check_usable(self) -> None:
        """Raise if this thread could never get an answer from the Dask client."""
        if self.client.status != "running":
            raise ClusterUnavailable("The Dask client is closed, or has lost its scheduler. Connect again.")
        if self.pid != os.getpid() or client_side.loop_thread(self.client) is None:
            raise ClusterUnavailable(
                "The Dask client belongs to the process that this one was forked from, and can't work here.\n"
                'Create a Client or Trainer in the child, or start children with the "spawn" method.'
            )
        if client_side.loop_thread(self.client) is threading.current_thread():
            raise InputError(
                "A Trainer's methods wait for their result, which would block the loop of this asynchronous client.\n"
                "Await the estimator's own fit or predict, or asyncio.to_thread(trainer.fit, ...)."
            )

    def on_client_loop(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Start one of the Dask client's operations without blocking, since the scheduler may be frozen."""

        async def run() -> T:
            return await work()

        return threads.start(run(), self.client.loop.asyncio_loop)
