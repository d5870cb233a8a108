"""dtrain's one resident in a Dask worker. It owns the shards and the rank; a session borrows them."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from dtrain.net.messages import TICK_SECONDS, Event, Failure
from dtrain.system import gpu, scratch
from dtrain.system.activity import Activity, Clock
from dtrain.system.cgroup import host_bytes
from dtrain.worker.rank_process import Child
from dtrain.worker.shard import Shard
from dtrain.worker.shelf import Shelf

if TYPE_CHECKING:
    from distributed import Worker

    from dtrain.worker.session import Session

logger = logging.getLogger(__name__)

_SPARE_SECONDS = 60  # that an idle rank stays when it holds nothing
_CACHE_SECONDS = 600  # and when it holds a matrix
_TIDY_SECONDS = 1.0
_PRESSURE = 0.9
_GROWTH_BYTES = 96 << 20


class Supervisor:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.clock = Clock()
        self.shards: dict[str, Shard] = {}
        self.shelf = Shelf()
        self.sessions: dict[str, Session] = {}
        self.child: Child | None = None
        self.holder: Session | None = None  # whose turn it is with the rank
        self.history: deque[tuple[int, int]] = deque(maxlen=200)
        self.activity = Activity(0.15, self.clock.now())  # an idle Dask worker uses a few percent
        self.host_bytes = host_bytes()
        self.gpu = next(iter(gpu.visible()), None)
        self.in_client = worker.address.startswith("inproc://")
        self._turn = asyncio.Lock()  # first come, first served
        self._process = psutil.Process()
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="dtrain-disk")
        self._watcher: asyncio.Task[None] | None = None
        self._tidier: asyncio.Task[None] | None = None

    def rss_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def rank_rss_bytes(self) -> int:
        return self.child.rss_bytes() if self.child else 0

    def budget_bytes(self, asked: int | None) -> int:
        return min(asked or self.worker.memory_manager.memory_limit or self.host_bytes, self.host_bytes)

    def open_shard(self, key: str) -> None:
        self.shards[key] = Shard(self.worker.local_directory, self._disk)

    def drop_shard(self, key: str) -> None:
        if not self.shelf.holds(key) and (shard := self.shards.pop(key, None)) is not None:
            shard.close()
            if self.holder is not None and key in self.holder.uses:
                self.holder.fail(Failure("lost", "the data was released while the call was using it"))

    def start_rank(self) -> None:
        if self.child is None or not self.child.alive:
            self.child = Child(self.worker.state.nthreads, self.worker.local_directory, self.clock, self._hear)

    async def take_turn(self, session: Session) -> None:
        await self._turn.acquire()
        self.holder = session
        if (child := self.child) is not None and (child.stopped or not child.rss_bytes() or child.stale):
            child.kill()
        self.start_rank()

    async def end_turn(self, *, distrust: bool) -> None:
        """A rank that is between jobs stays, with its matrices. A busy one is killed: nothing else stops it."""
        self.holder = None
        try:
            await (self._kill() if distrust or (self.child and self.child.busy) else self._tidy())
        finally:
            self._turn.release()
            self._disk.submit(scratch.sweep, self.worker.local_directory)

    async def tidy_if_free(self) -> None:
        if not self._turn.locked() and self.child and self.child.holds - self.shards.keys():
            async with self._turn:
                await self._tidy()

    async def _tidy(self) -> None:
        """Have the rank free what it no longer needs, and replace it if it has grown all the same."""
        if (child := self.child) is None or not child.alive:
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(child.tidy(frozenset(self.shards)), _TIDY_SECONDS)
            usual = child.settled_rss_bytes * 1.25 if child.holds else child.fresh_rss_bytes
            if child.rss_bytes() <= usual + _GROWTH_BYTES:
                return
        await self._kill()

    async def _kill(self) -> None:
        if (child := self.child) is not None:
            self.child = None
            child.kill()
            with suppress(TimeoutError):  # a process in a hung system call dies only when that returns
                await asyncio.wait_for(child.gone(), _TIDY_SECONDS)

    def _hear(self, child: Child, message: Event | Failure) -> None:
        if self.holder is None or child is not self.child:
            child.kill()
        elif isinstance(message, Event):
            self.holder.post(self.holder.sample(), message)
        else:
            self.holder.fail(message)

    def wake(self) -> None:
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while self.sessions or self.shards or (self.child and self.child.alive):
            await asyncio.sleep(TICK_SECONDS)
            try:
                self._tick()
            except Exception:
                logger.exception("dtrain's supervisor failed in one check, and goes on")

    def _tick(self) -> None:
        now = self.clock.now()
        self.activity.note(now, sum(self._process.cpu_times()[:2]))
        self.shelf.touch({name for session in self.sessions.values() for name in session.datasets})
        self.shelf.expire()
        for key in [key for key in self.shards if key not in self.worker.data]:
            self.drop_shard(key)  # its future was cancelled, or its client has gone
        for session in list(self.sessions.values()):
            session.tick(now)
        child = self.child
        if child is None or self._turn.locked():
            return
        expired = now - child.used_at > (_CACHE_SECONDS if child.holds else _SPARE_SECONDS)
        if (expired and not self.sessions) or (child.holds and self._under_pressure()):
            child.kill()
        elif child.holds - self.shards.keys() and (self._tidier is None or self._tidier.done()):
            self._tidier = asyncio.create_task(self.tidy_if_free())

    def _under_pressure(self) -> bool:
        host = psutil.virtual_memory()
        used = self.rss_bytes() + self.rank_rss_bytes()
        return bool(used > _PRESSURE * self.budget_bytes(None) or host.available < 0.05 * host.total)

    async def close(self) -> None:
        """Dask calls this when the worker closes."""
        for session in list(self.sessions.values()):
            session.fail(Failure("lost", "it was shut down or retired"))
        self.shelf.entries.clear()
        for key in list(self.shards):
            with suppress(RuntimeError):  # Python is exiting and runs no more threads, and the file closes with it
                self.drop_shard(key)
        if self._watcher is not None:
            self._watcher.cancel()
        await self._kill()
        with suppress(TimeoutError):  # the end of a turn still needs the thread
            async with asyncio.timeout(_TIDY_SECONDS), self._turn:
                self._disk.shutdown(wait=False)
