"""A call's background thread: it keeps the connections, renews the leases and consults the watchdog.

It acts on a verdict at once, so the cluster is freed even while the caller's thread is busy.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import psutil
from distributed import Client

from dtrain.errors import DtrainError
from dtrain.job.link import Link
from dtrain.limits import Limits
from dtrain.net import hooks
from dtrain.net.messages import TICK_SECONDS, Event, Failure, SchedulerSample
from dtrain.policy.explain import Moment
from dtrain.policy.watchdog import Observation, judge, scheduler_budget
from dtrain.report.recorder import Recorder
from dtrain.system.activity import Activity, Clock
from dtrain.worker.session import Session


class Watch:
    """The caller's thread sets the plain attributes, and does all else through `soon`."""

    def __init__(self, client: Client, call: str, limits: Limits, recorder: Recorder, embedded: bool) -> None:
        self.inbox: SimpleQueue[tuple[Event, dict[str, int]] | None] = SimpleQueue()  # None only wakes
        self.error: BaseException | None = None
        self.scheduler: SchedulerSample | None = None
        self.links: dict[str, Link] = {}  # those that the call depends on
        self.moment = Moment("queue")
        self.waiting = self.runs_tasks = self.ending = False
        self.clock = Clock()
        self._client, self._call, self._limits, self._recorder = client, call, limits, recorder
        self._address = client.scheduler.address
        self._embedded = embedded  # so the scheduler's RSS is the user's own
        self._all_links: list[Link] = []
        self._scheduler_heard_at, self._scheduler_lost = 0.0, False
        self._activity = Activity(0.1, 0)
        self._process = psutil.Process()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="dtrain-watch", daemon=True)
        self._thread.start()

    def soon(self, function: Callable[..., object], *args: Any) -> None:
        with suppress(RuntimeError):  # the loop has ended, and `error` says why
            self._loop.call_soon_threadsafe(function, *args)

    def stop(self) -> None:
        self.soon(self._stop.set)
        self._thread.join(1)

    def open(self, name: str, address: str) -> Link:
        def start() -> None:
            self._all_links.append(link)
            link.task = asyncio.create_task(link.serve(self._client, self._call, self._limits))
            link.task.add_done_callback(self._crashed)

        link = Link(name, address, self.clock, self._hear)
        self.soon(start)
        return link

    def close(self, link: Link) -> None:
        self.links = {address: other for address, other in self.links.items() if other is not link}
        self.soon(lambda: link.task and link.task.cancel())

    def moved(self) -> None:
        self._activity.worked_at = self.clock.now()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._main())

    async def _main(self) -> None:
        tasks = [asyncio.create_task(self._follow_scheduler()), asyncio.create_task(self._tick())]
        for task in tasks:
            task.add_done_callback(self._crashed)
        await self._stop.wait()

    def _crashed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self._end(error)

    async def _follow_scheduler(self) -> None:
        comm = None
        try:
            comm = await hooks.dial(self._client, self._address, self._limits.stall_timeout + 5)
            await hooks.begin_feed(comm)
            while True:
                first = self.scheduler is None
                self.scheduler = await hooks.read_feed(comm, self.scheduler)
                self._scheduler_heard_at = self.clock.now()
                if first:  # a short call may be over before the first tick
                    budget = scheduler_budget(self.scheduler, self._limits)
                    self._recorder.report.scheduler_budget_bytes = None if self._embedded else budget
                    self._consult()
                self.inbox.put(None)
        except OSError:
            self._scheduler_lost = True
            self._consult()
        finally:
            if comm is not None:
                comm.abort()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._activity.note(self.clock.now(), time.process_time() - time.thread_time())
            for link in self._all_links:
                link.renew_lease(self._limits.stall_timeout)
            for link in self.links.values():
                if self.scheduler is not None and link.address not in self.scheduler.workers:
                    link.fail(Failure("lost", "it has left the cluster"))
            self._scheduler_lost |= self._client.status != "running"
            self.sample()
            self._consult()

    def sample(self) -> dict[str, int]:
        rss = {"client": int(self._process.memory_info().rss)}
        if self.scheduler is not None:
            rss["scheduler"] = self.scheduler.rss_bytes
        for link in self.links.values():
            if (sample := link.watched.sample) is not None:
                rss[f"worker {link.name}"], rss[f"rank {link.name}"] = (sample.worker_rss_bytes, sample.rank_rss_bytes)
                if sample.gpu_bytes is not None:
                    rss[f"gpu {link.name}"] = sample.gpu_bytes
        self._recorder.sample(rss)
        return rss

    def _hear(self, news: object) -> None:
        if isinstance(news, DtrainError):
            self._end(news)
        elif isinstance(news, Failure):
            self.sample()
            self._consult()
        else:
            self.moved()
        self.inbox.put((news, self.sample()) if isinstance(news, Event) else None)

    def _consult(self) -> None:
        if self.error is not None or self.ending:
            return
        if self.waiting:
            self.moved()
        seen = Observation(
            now=self.clock.now(),
            elapsed_seconds=self._recorder.elapsed_seconds,
            moment=self.moment,
            workers=[link.watched for link in self.links.values()],
            scheduler=self.scheduler,
            scheduler_heard_at=self._scheduler_heard_at,
            scheduler_lost=self._scheduler_lost,
            moved_at=self._activity.worked_at,
            waiting=self.waiting,
            runs_tasks=self.runs_tasks,
            guards_scheduler=not self._embedded,
        )
        if (verdict := judge(seen, self._limits)) is not None:
            self._end(verdict)

    def _end(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
            for link in self.links.values():
                link.send(Session.finish, ((), None), Future())
            self.inbox.put(None)
