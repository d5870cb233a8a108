"""This process's end of one session on one worker."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import asdict
from typing import Any, Concatenate, ParamSpec, TypeVar

from distributed.comm import Comm

from dtrain.core.wire import Blob, pack_call, unpack
from dtrain.errors import ClusterUnavailable
from dtrain.net import dial, line
from dtrain.net.channel import Channel
from dtrain.net.messages import LEFT, Event, Failure, Sample, Terms, WorkerInfo
from dtrain.net.route import Route
from dtrain.net.tunnel import WorkerGone
from dtrain.policy import reach
from dtrain.policy.watchdog import Watched
from dtrain.system.activity import Clock
from dtrain.version import difference
from dtrain.worker.install import install
from dtrain.worker.session import Session

T = TypeVar("T")
P = ParamSpec("P")


class Link:
    def __init__(self, name: str, address: str, clock: Clock, *, installed: bool = False) -> None:
        """If the worker is known to have dtrain `installed`, it isn't asked."""
        self._installed = installed
        self.name, self.address = name, address
        self.watched = Watched(name, address, clock.now())
        self.is_dialled = self.is_relayed = False
        self.channel: Channel | None = None
        self._clock = clock

    @property
    def info(self) -> WorkerInfo:
        assert self.watched.info is not None
        return self.watched.info

    @property
    def is_open(self) -> bool:
        """Whether the worker has described itself to a job, and not failed since."""
        return self.watched.info is not None and self.watched.failure is None

    async def serve(self, route: Route, terms: Terms, hear: Callable[[Event | None], None]) -> None:
        """Keep the session until it is cancelled or lost. `hear` gets the rank's events, and None for other news."""

        def take(message: WorkerInfo | Sample | Event | Failure | None) -> None:
            self.watched.heard_at = self._clock.now()
            if isinstance(message, WorkerInfo):
                self.watched.info, self.watched.sample = message, message.sample
            elif isinstance(message, Failure):
                self.fail(message)
            elif not isinstance(message, Sample):
                hear(message)
            elif self.watched.failure is None:
                self.watched.sample = message

        cause = "its connection closed"
        try:
            comm = await route.dial(self.address, terms.stall_timeout)
            self.is_dialled, self.is_relayed = True, route.relays(self.address)
            try:
                await dial.enter(
                    comm, self.address, lambda: self._install(comm), installed=self._installed, terms=asdict(terms)
                )
                self.channel = Channel(comm, self._clock)
                hear(None)
                await self.channel.run(take)
            finally:
                line.hang_up(comm)
        except WorkerGone:
            self.fail(LEFT)
        except OSError as error:
            cause = cause if self.is_dialled else f"it can't be reached at {self.address} ({error})"
        self.fail(Failure("lost", cause))
        hear(None)

    def fail(self, failure: Failure) -> None:
        if self.watched.failure is None:
            self.watched.failure, self.watched.failed_at = failure, self._clock.now()

    def request(
        self, function: Callable[Concatenate[Session, P], Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Have the worker await a function. If that fails, the future stays pending, and the watchdog ends the job."""
        assert self.channel is not None
        return self.channel.request(function, *args, **kwargs)

    def run(
        self, shards: Sequence[str], function: Callable[Concatenate[Any, P], T], /, *args: P.args, **_: P.kwargs
    ) -> asyncio.Future[T]:
        """Have the worker's rank call a function of `dtrain.rank`, which may read these shards."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def deliver(reply: asyncio.Future[Blob]) -> None:
            if not result.cancelled():
                result.set_result(unpack(reply.result()))

        call = pack_call(f"{function.__module__}:{function.__name__}", *args)
        self.request(Session.run, call, shards).add_done_callback(deliver)
        return result

    async def _install(self, comm: Comm) -> None:
        if (problem := await install_on(comm)) is not None:
            raise ClusterUnavailable(f"Worker {self.name} {problem}.\n{reach.SAME_SOFTWARE}")


async def install_on(comm: Comm) -> str | None:
    """Start dtrain in a worker. If this client can't use the worker, return why, in words that follow its name."""
    try:
        return difference(await dial.run(comm, "run", install))
    except RuntimeError as error:
        return f"can't load dtrain: {error}"
