"""A call's connection to one worker. Everything here runs in the call's own event loop."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from distributed import Client
from distributed.comm import Comm
from distributed.protocol import to_serialize

from dtrain.errors import ClusterUnavailable
from dtrain.limits import Limits
from dtrain.net import hooks
from dtrain.net.messages import Event, Failure, Reply, Request, Sample, WorkerInfo
from dtrain.policy.watchdog import Watched
from dtrain.system.activity import Clock
from dtrain.version import versions
from dtrain.worker.install import install


class Link:
    def __init__(self, name: str, address: str, clock: Clock, listener: Callable[[object], None]) -> None:
        self.name, self.address = name, address
        self.watched = Watched(name, address, clock.now())
        self.dialled = False
        self.opened: Future[WorkerInfo] = Future()
        self.task: asyncio.Task[None] | None = None
        self._clock, self._listener = clock, listener
        self._outbox: asyncio.Queue[object] = asyncio.Queue()
        self._pending: dict[int, Future[Any]] = {}
        self._renewed_at = clock.now()
        self._ids = itertools.count()

    @property
    def info(self) -> WorkerInfo:
        assert self.watched.info is not None
        return self.watched.info

    def send(self, method: Callable[..., Any], args: tuple[Any, ...], answer: Future[Any]) -> None:
        request = Request(next(self._ids), method, args)
        self._pending[request.id] = answer
        self._outbox.put_nowait([to_serialize(request)])

    def renew_lease(self, lease_seconds: float) -> None:
        if self._outbox.empty() and self._clock.now() - self._renewed_at > min(lease_seconds / 8, 1):
            self._renewed_at = self._clock.now()
            self._outbox.put_nowait([])

    def fail(self, failure: Failure) -> None:
        if self.watched.failure is None:
            self.watched.failure, self.watched.failed_at = failure, self._clock.now()
            self._listener(failure)

    async def serve(self, client: Client, call: str, limits: Limits) -> None:
        comm, writer = None, None
        try:
            # Longer than the stall limit, so that the watchdog gives the verdict on a silent worker.
            comm = await hooks.dial(client, self.address, limits.stall_timeout + 5)
            self.dialled = True
            await self._check_installation(comm)
            await hooks.begin_session(comm, call, limits.stall_timeout, limits.memory)
            writer = asyncio.create_task(self._write(comm))
            while True:
                self._hear(await comm.read())
        except ClusterUnavailable as error:
            self._listener(error)
        except OSError as error:
            what = "its connection closed" if self.dialled else f"it can't be reached at {self.address} ({error})"
            self.fail(Failure("lost", what))
        finally:
            if writer is not None:
                writer.cancel()
            if comm is not None:
                comm.abort()

    async def _check_installation(self, comm: Comm) -> None:
        advice = "Install the same dtrain, XGBoost and Python as here on every worker, and restart them."
        try:
            theirs = await hooks.run(comm, install)
        except RuntimeError as error:
            raise ClusterUnavailable(f"Worker {self.name} can't load dtrain: {error}\n{advice}") from None
        for package, mine in versions().items():
            if theirs.get(package) != mine:
                raise ClusterUnavailable(
                    f"Worker {self.name} has {package} {theirs.get(package)}, but this client has {mine}.\n{advice}"
                )

    async def _write(self, comm: Comm) -> None:
        with suppress(OSError):  # the reader reports it
            while True:
                await comm.write(await self._outbox.get(), on_error="raise")

    def _hear(self, messages: list[object]) -> None:
        self.watched.heard_at = self._clock.now()
        for message in messages:
            match message:
                case WorkerInfo():
                    self.watched.info, self.watched.sample = message, message.sample
                    self.opened.set_result(message)
                    self._listener(message)
                case Sample() if self.watched.failure is None:
                    self.watched.sample = message
                case Reply():
                    self._pending.pop(message.id).set_result(message.value)
                    self._listener(message)
                case Event():
                    self._listener(message)
                case Failure():
                    self.fail(message)
