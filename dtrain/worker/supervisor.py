"""dtrain's one resident in a Dask worker. It opens a session for each connection, and keeps time for them all."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distributed import Worker
from distributed.comm import Comm

from dtrain.net import prometheus
from dtrain.net.channel import Channel
from dtrain.net.messages import TICK_SECONDS, Failure, Terms
from dtrain.system import scratch
from dtrain.worker.detached import DetachedFits
from dtrain.worker.resources import Resources
from dtrain.worker.session import Peer, Session

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, worker: Worker) -> None:
        self.resources = Resources(worker)
        self.sessions: dict[str, Session] = {}
        self.detached = DetachedFits(self.resources)
        self.holds = Counter[str]()  # the Dask tasks that keep this worker busy, by session, shard or detached fit
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._ticker: asyncio.Task[None] | None = None
        self._withdraw_metrics = prometheus.publish(worker.address, self.resources.metrics)

    async def serve(self, comm: Comm, terms: Terms) -> None:
        """Run one session until its connection closes."""
        channel = Channel(comm, self.resources.clock)
        with self.session(channel, terms) as session:
            if terms.client is not None:
                queue = tuple(filter(None, (each.queue_entry() for each in self.sessions.values())))
                channel.post_urgent(self.resources.describe(session.budget_bytes, session.sample(), queue))
            await channel.run(session.hear)

    @contextmanager
    def session(self, peer: Peer, terms: Terms) -> Iterator[Session]:
        resources = self.resources
        session = self.sessions[terms.id] = Session(resources, peer, terms, self.holds, self._announce_change)
        if self._ticker is None or self._ticker.done():
            self._ticker = asyncio.create_task(self._keep_time())
        try:
            yield session
        finally:
            if self.sessions.get(terms.id) is session:  # or the job has already connected again
                del self.sessions[terms.id]
            with suppress(RuntimeError):  # Python is exiting and runs no more threads; the files close with it
                session.end()
                resources.disk.submit(scratch.sweep, resources.worker.local_directory)

    def block_while_needed(self, reason: str) -> None:
        """Return, in a Dask task's thread, once the session, shard or fit called `reason` is done with this worker."""

        async def wait() -> None:
            self.holds[reason] += 1
            try:
                while self._is_needed(reason):
                    await self._changed.wait()
            finally:
                self.holds.subtract([reason])
                self.holds += Counter()  # which drops the counts of zero

        asyncio.run_coroutine_threadsafe(wait(), self._loop).result()

    def _is_needed(self, reason: str) -> bool:
        if reason in self.sessions:
            return self.sessions[reason].is_open
        return self.resources.store.needs_worker(reason) or self.detached.needs_worker(reason)

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _keep_time(self) -> None:
        resources = self.resources
        while self.sessions or resources.store.keys() or resources.reservations.ranks or not self.detached.is_idle():
            await asyncio.sleep(TICK_SECONDS)
            try:
                resources.note_cpu_use()
                resources.store.sweep()
                self.detached.tick()
                has_jobs = any(session.terms.client for session in self.sessions.values())
                resources.reservations.tick(short_of_memory=resources.is_short_of_memory, expects_work=has_jobs)
                if any(session.terms.nested and session.has_tasks for session in self.sessions.values()):
                    resources.reservations.let_scoring_pass()
                for session in list(self.sessions.values()):
                    session.tick()
            except Exception:
                logger.exception("dtrain's supervisor failed in one check, and goes on")
            self._announce_change()

    async def close(self) -> None:
        """Dask calls this when the worker closes."""
        self._withdraw_metrics()
        for session in list(self.sessions.values()):
            with suppress(RuntimeError):  # as in `serve`
                session.fail(Failure("lost", "it was shut down or retired"))
        with suppress(RuntimeError):
            self.resources.store.clear()
            await self.detached.close()
        self._announce_change()
        if self._ticker is not None:
            self._ticker.cancel()
        await self.resources.reservations.close()
        self.resources.disk.shutdown(wait=False)
