"""The coordinator of one job. It alone owns the job's state, and lives on the loop that all jobs share.

    caller's thread          dtrain's loop
    drive(work) ---------->  Driver.run: an attempt, and another if `recover` says so
      |                        work(driver)   the job's steps, which only ever await
      | <-- progress,          _guard()       samples, heartbeats and the watchdog, every tick
      |     on_round           _release()     on every way out
    result or error <------

No step handles faults. When the watchdog has a verdict, the steps are cancelled wherever they wait.
"""

from __future__ import annotations

import asyncio
import json
import os
import uuid
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, TypeVar

import psutil

from dtrain.core.wire import unpack
from dtrain.errors import DtrainError
from dtrain.job import record, threads
from dtrain.job.caller import Caller
from dtrain.job.cluster import Cluster
from dtrain.job.link import Link
from dtrain.job.presence import Presence
from dtrain.net.client_side import connection_args
from dtrain.net.messages import LEFT, TICK_SECONDS, Event, Sample, SchedulerSample, Terms
from dtrain.net.monitor import Monitor
from dtrain.policy import reach, wording
from dtrain.policy.progress import ProgressTracker
from dtrain.policy.watchdog import Observation, judge, scheduler_budget
from dtrain.policy.wording import Moment
from dtrain.report.recorder import Display, Recorder
from dtrain.system.activity import Clock, thread_cpu_seconds
from dtrain.version import difference
from dtrain.worker.session import Session

T = TypeVar("T")
Work = Callable[["Driver"], Coroutine[Any, Any, T]]

_RELEASE_SECONDS, _ABORT_SECONDS = 3.0, 0.7  # to wait for the workers' word; hanging up frees everything regardless
_TELL_SECONDS = 0.25  # for the scheduler to acknowledge an ending, which is on its way regardless


def drive(
    cluster: Cluster,
    work: Work[T],
    kind: str | None = None,
    display: Display | None = None,
    recorder: Recorder | None = None,
    recover: Callable[[Driver, DtrainError], bool] = lambda driver, error: False,
) -> T:
    """Run a job to its end. A `kind` such as "fit" makes it visible to Dask. Mere questions have none."""
    cluster.check_usable()
    caller = Caller(display or Display(), cluster.address)
    driver = Driver(cluster, kind, caller, recorder or Recorder())
    running = None
    try:
        running = threads.start(driver.run(work, recover))
        caller.serve(running, lambda: caller.display.refresh(driver.recorder.rss_bytes))
    except BaseException as error:  # Ctrl-C, or the error of a function that was run for the driver
        driver.interruption = error
        threads.soon(driver.end, InterruptedError())
        futures.wait([running] if running else [], _ABORT_SECONDS + 1)
        raise
    finally:
        caller.display.close()
    result, failure = running.result()
    if failure is not None:
        raise failure
    return result  # type: ignore[return-value]


class Driver:
    def __init__(self, cluster: Cluster, kind: str | None, caller: Caller, recorder: Recorder) -> None:
        self.cluster, self.caller, self.recorder = cluster, caller, recorder
        self.clock = Clock()
        self.attempt = 0
        self.interruption: BaseException | None = None  # what was raised in the caller's thread
        self._kind, self._embedded = kind, cluster.embedded  # if so, the scheduler's RSS is the user's own
        self._process = psutil.Process()
        self._news = asyncio.Event()
        self.monitor = Monitor(self.clock)
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        limits, outer = self.cluster.limits, self.caller.outer
        nested = outer is not None and outer.scheduler_address == self.caller.scheduler_address
        client, label = f"{self.recorder.report.host}, pid {os.getpid()}", record.label(self.recorder.report)
        self.terms = Terms(uuid.uuid4().hex, limits.stall_timeout, client, limits.memory, nested, label)
        self.links: dict[str, Link] = {}  # by address, the workers whose failure is the job's
        self.presence = Presence(self.cluster, self._kind, self.terms.id)
        self.at_end = ExitStack()
        self.on_event: Callable[[Any, dict[str, int]], None] | None = None  # also gets each process's RSS
        self.task_keys: frozenset[Hashable] = frozenset()  # of the Dask tasks that the job is waiting for
        self.error: BaseException | None = None
        self._stop = asyncio.Event()
        self._serving: dict[Link, asyncio.Task[None]] = {}
        self.moment = Moment("queue")
        self._progress = ProgressTracker(self.clock.now())
        self.thread_ids = {self.caller.thread_id}  # of the threads that work for this job
        self._excuses = 0

    # Attempts

    async def run(
        self, work: Work[T], recover: Callable[[Driver, DtrainError], bool]
    ) -> tuple[T | None, BaseException | None]:
        """Return the result or the error. That isn't raised here, since the user's code may have raised anything."""
        cluster = self.cluster
        monitoring = self.monitor.run(
            cluster.address, connection_args(cluster.client), self.terms.stall_timeout, self._hear
        )
        tasks = [self._start(monitoring), self._start(self._keep_ledger_informed())]
        try:
            result = await self._attempt(work)
            while isinstance(self.error, DtrainError) and recover(self, self.error):
                self.attempt += 1
                self._begin_attempt()
                result = await self._attempt(work)
            tasks[1].cancel()
            await self._tell_ending()
            return result, self.error
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _attempt(self, work: Work[T]) -> T | None:
        async def steps() -> T:
            result = await work(self)
            self._stop.set()
            return result

        tasks = [self._start(steps()), self._start(self._guard())]
        try:
            await self._stop.wait()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._release()
        finally:
            for task in (tasks := [*tasks, *self._serving.values()]):
                task.cancel()
            await asyncio.wait(tasks)
        return None if self.error else tasks[0].result()

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def finished(task: asyncio.Task[T]) -> None:
            if not task.cancelled() and (error := task.exception()) is not None:
                self.end(error)

        task = asyncio.create_task(work)
        task.add_done_callback(finished)
        return task

    def end(self, error: BaseException, *, at_once: bool = True) -> None:
        """Fail the attempt, unless it has failed already. Unless `at_once`, its steps may still finish what they do."""
        if isinstance(error, InterruptedError) or not (self.error or self._stop.is_set()):
            self.error = error  # an interruption replaces any other, so that no new attempt follows
        if at_once:
            self._stop.set()

    async def _release(self) -> None:
        """Give up the futures and end the sessions, then wait briefly to hear that nothing is left."""
        self.on_event = None
        self.recorder.enter("release")
        self.caller.post(self.caller.display.phase, "release", None)
        self.at_end.close()
        keys, scheduler = self.presence.release(), self.monitor.sample
        scheduler_rss = scheduler.rss_bytes if scheduler and self._kind == "fit" else None
        silence = min(1, self.terms.stall_timeout)
        replies = {
            link: link.request(Session.finish, scheduler_rss)
            for link in self.links.values()
            if link.is_open and self.clock.now() - link.watched.heard_at < silence
        }
        # Each reply is followed by news, which wakes `until`.
        ended = self.until(lambda: all(reply.done() or not link.is_open for link, reply in replies.items()))
        with suppress(TimeoutError):
            async with asyncio.timeout(_ABORT_SECONDS if self.error else _RELEASE_SECONDS):
                await ended
                if keys and scheduler and not self.error:
                    self.recorder.report.residue += await self.monitor.still_known(keys)
        self._sample()
        self._note_relay()
        if scheduler and scheduler_rss and not self.error:
            infos = [link.info for link in self.links.values() if link.is_open]
            for remark in wording.growth_notes(infos, scheduler_budget(scheduler, self.cluster.limits)):
                self.note(remark)

    def _note_relay(self) -> None:
        """If the job is relayed, say so in its report. Only a client's first such job also shows the note."""
        notes = self.recorder.report.notes
        if self._kind and reach.RELAYED not in notes and any(link.is_relayed for link in self.links.values()):
            (notes.append if self.cluster.route.is_announced else self.note)(reach.RELAYED)
            self.cluster.route.is_announced = True

    # The scheduler's ledger

    async def _keep_ledger_informed(self) -> None:
        await self.scheduler()
        if not self._kind:  # a question may need no worker, and would then never find out
            for name, theirs in self.monitor.versions.items():
                if (problem := difference(theirs)) is not None:
                    self.note(f"Worker {name} {problem}, so this client can't run jobs there.")
        while self._kind:
            is_queued = self.moment.phase == "queue" or any(sample.queued for sample in self._samples())
            await self._tell("queued" if is_queued else "running")
            await asyncio.sleep(TICK_SECONDS)

    async def _tell_ending(self) -> None:
        silence = self.clock.now() - self.monitor.heard_at
        if self._kind and self.monitor.sample and not self.monitor.lost and silence < self.terms.stall_timeout:
            error = self.interruption or self.error
            with suppress(TimeoutError):
                async with asyncio.timeout(_TELL_SECONDS):
                    await (self._tell("ok") if error is None else self._tell(type(error).__name__, str(error)))

    async def _tell(self, status: str, message: str = "") -> None:
        info = record.record(self.recorder.report, str(self._kind), status, message, self.moment, len(self.links))
        await self.monitor.tell(json.dumps(asdict(info)), self.terms.stall_timeout)

    # Guards

    def _samples(self) -> list[Sample]:
        return [link.watched.sample for link in self.links.values() if link.watched.sample]

    async def _guard(self) -> None:
        beat_at = self.clock.now()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now, roster = self.clock.now(), self.monitor.sample
            if beats := now - beat_at > min(self.terms.stall_timeout / 8, 1):
                beat_at = now
            for link in self._serving:
                if beats and link.channel is not None:
                    link.channel.post_urgent(None)
                if roster is not None and link.address not in roster.workers:
                    link.fail(LEFT)
            self._progress.note_workers(now, self._samples(), self.task_keys)
            self._progress.note_threads(now, lambda: thread_cpu_seconds(self._process, self.thread_ids))
            reason = self.presence.cancellation()
            self.monitor.lost |= self.cluster.client.status != "running"
            if reason is not None and not self.monitor.lost:  # a client that closes cancels its own futures
                self.end(wording.cancelled(reason, self.moment))
            self._note_relay()
            self._sample()
            self._hear()

    def _hear(self, event: Event | None = None) -> None:
        """Take in any news: hand on a rank's events, consult the watchdog, and wake the steps."""
        if event is not None and self.on_event is not None:
            rss_bytes = self._sample()
            for each in unpack(event.blob):
                self.on_event(each, rss_bytes)
        if not self._stop.is_set() and (verdict := judge(self._observe(), self.cluster.limits)) is not None:
            self._sample()
            self.end(verdict)
        self.wake()

    def wake(self) -> None:
        """Have the steps that wait in `until` check their conditions again."""
        self._news.set()
        self._news.clear()

    def _observe(self) -> Observation:
        now, monitor = self.clock.now(), self.monitor
        self._progress.note_traffic(now, sum(link.channel.pieces_moved for link in self._serving if link.channel))
        if self._excuses or self.caller.runs_inner_job:
            self._progress.moved_at = now
        # While the scheduler is silent, so are the workers that it relays, through no fault of theirs.
        relay_is_up = now - monitor.heard_at < self.terms.stall_timeout / 2
        return Observation(
            now=now,
            elapsed_seconds=self.recorder.elapsed_seconds,
            moment=self.moment,
            workers=[link.watched for link in self.links.values() if relay_is_up or not link.is_relayed],
            scheduler=monitor.sample,
            scheduler_heard_at=monitor.heard_at,
            scheduler_lost=monitor.lost,
            moved_at=self._progress.moved_at,
            guards_scheduler=not self._embedded,
        )

    def _sample(self) -> dict[str, int]:
        rss = {"client": int(self._process.memory_info().rss)}
        if (scheduler := self.monitor.sample) is not None:
            rss["scheduler"] = scheduler.rss_bytes
            budget = None if self._embedded else scheduler_budget(scheduler, self.cluster.limits)
            self.recorder.report.scheduler_budget_bytes = budget
        for link in self.links.values():
            if (sample := link.watched.sample) is not None:
                rss[f"worker {link.name}"], rss[f"rank {link.name}"] = sample.worker_rss_bytes, sample.rank_rss_bytes
                if sample.gpu_bytes is not None:
                    rss[f"gpu {link.name}"] = sample.gpu_bytes
        self.recorder.sample(rss)
        return rss

    # What the steps use

    async def enter(self, phase: str, total: float | None = None) -> None:
        self.recorder.enter(phase)
        self.at(phase=phase)
        await self.caller.call(self.caller.display.phase, phase, total)

    def at(self, **changes: Any) -> None:
        """Record where the job has got to, for an error's text. That counts as progress."""
        self.moment = replace(self.moment, **changes)
        self._progress.moved_at = self.clock.now()

    def advance(self, done: float | None, text: str) -> None:
        self.caller.post(self.caller.display.advance, done, text)

    def note(self, text: str) -> None:
        if text not in self.recorder.report.notes:
            self.recorder.report.notes.append(text)
            self.caller.post(self.caller.display.note, text)

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Name what the job waits for, in case that stalls."""
        self.at(waits_for=what)
        yield
        self.at(waits_for="")

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Mark a wait that is no stall, because something else bounds it."""
        self._excuses += 1
        yield
        self._excuses -= 1

    async def until(self, done: Callable[[], object], seconds: float = float("inf")) -> bool:
        """Wait for a condition, which is checked after any news, for at most `seconds`. Returns whether it holds."""
        deadline = self.clock.now() + seconds
        while not done() and self.clock.now() < deadline:
            await self._news.wait()
        return bool(done())

    async def scheduler(self) -> SchedulerSample:
        await self.until(lambda: self.monitor.sample)
        assert self.monitor.sample is not None
        return self.monitor.sample

    def open(self, name: str, address: str) -> Link:
        """Begin a session on a worker. Its fate doesn't matter until it is passed to `depend_on`."""
        installed = self.monitor.sample is not None and address in self.monitor.sample.installed
        link = Link(name, address, self.clock, installed=installed)
        self._serving[link] = self._start(link.serve(self.cluster.route, self.terms, self._hear))
        return link

    def depend_on(self, links: Iterable[Link]) -> None:
        self.links |= {link.address: link for link in links}
        self.presence.occupy(self.links)

    def close(self, links: Iterable[Link]) -> None:
        """End the sessions on workers that have no further part in the job."""
        for link in list(links):
            self._serving[link].cancel()
            self.links.pop(link.address, None)
