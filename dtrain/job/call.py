"""The scope of one call on the cluster. It owns all that the call creates, and releases it on every way out.

This is the caller's side: every wait in it ends with a result or with the watchdog's verdict.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty, Full, Queue
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import distributed

from dtrain.core.wire import pack, unpack
from dtrain.errors import ClusterUnavailable, WorkerLost
from dtrain.job.link import Link
from dtrain.job.threads import in_background
from dtrain.job.watch import Watch
from dtrain.limits import Limits
from dtrain.net.messages import TICK_SECONDS, Failure, SchedulerSample
from dtrain.policy import explain
from dtrain.policy.leak import steady_growth
from dtrain.policy.watchdog import scheduler_budget
from dtrain.report.recorder import Display, Recorder
from dtrain.worker.session import Session

T = TypeVar("T")
P = ParamSpec("P")

_FIRST_WORKER_SECONDS = 10.0
_LATE_SECONDS, _SLOW_SECONDS = 2.0, 10.0  # after the first worker: to pick up, and to load dtrain
_RELEASE_SECONDS, _ABORT_SECONDS = 3.0, 0.7
_NOTEWORTHY_GROWTH = 0.1


@dataclass(frozen=True)
class Cluster:
    """Where calls run, and under which limits."""

    client: distributed.Client
    limits: Limits
    workers: int | None = None  # how many to wait for
    wait_seconds: float | None = None
    on_gpu: bool = False  # unless an estimator names its own device

    @property
    def address(self) -> str:
        """The scheduler's; empty once the client has closed."""
        return str(getattr(self.client.scheduler, "address", ""))

    @property
    def embedded(self) -> bool:
        return self.address.startswith("inproc://")

    def on_loop(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Start one of the Dask client's operations without blocking, since the scheduler may be frozen."""

        async def run() -> T:
            return await work()

        # In an empty context: in that of a Dask task, `scatter` would ignore `workers`.
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, run(), self.client.loop.asyncio_loop)

    def cancel(self, futures: Sequence[distributed.Future]) -> None:
        if futures and self.client.status == "running":
            self.on_loop(lambda: self.client.cancel(list(futures), asynchronous=True))


class Call:
    def __init__(self, cluster: Cluster, recorder: Recorder | None = None) -> None:
        if cluster.client.status != "running":
            raise ClusterUnavailable("The Dask client is closed, or has lost its scheduler. Connect again.")
        self.cluster, self.recorder = cluster, recorder or Recorder(Display())
        self.id = uuid.uuid4().hex
        self.futures: list[distributed.Future] = []  # cancelled at the end, unless taken out
        self.inputs: list[distributed.Future] = []  # only released at the end, since results may depend on them
        self.on_event: Callable[[Any, dict[str, int]], None] = lambda event, rss_bytes: None
        self.is_fit = False
        self._shards: dict[str, str] = {}  # the worker's address, by key
        self._ended = threading.Event()
        self._watch = Watch(cluster.client, self.id, cluster.limits, self.recorder, cluster.embedded)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended.set()
        self._watch.ending = True
        try:
            self.recorder.enter("release")
            self.cluster.cancel(self.futures)
            for future in self.inputs:
                future.release()
            self._finish(cleanly=error is None)
        finally:
            self._watch.stop()
            self.recorder.display.close()

    def _finish(self, *, cleanly: bool) -> None:
        """Wait briefly for the workers to confirm. Closing the connections frees everything regardless."""
        watch, now = self._watch, self._watch.clock.now()
        released = {future.key for future in self.futures}
        scheduler_rss = watch.scheduler.rss_bytes if watch.scheduler and self.is_fit else None
        answers = {
            link: self.request(
                link,
                Session.finish,
                [key for key, address in self._shards.items() if address == link.address and key in released],
                scheduler_rss,
            )
            for link in watch.links.values()
            if link.opened.done() and now - link.watched.heard_at < min(1, self.cluster.limits.stall_timeout)
        }
        deadline = time.monotonic() + (_RELEASE_SECONDS if cleanly else _ABORT_SECONDS)
        while time.monotonic() < deadline and any(
            not answer.done() and link.task and not link.task.done() for link, answer in answers.items()
        ):
            with suppress(Empty):
                watch.inbox.get(timeout=0.02)
        watch.soon(watch.sample)
        if cleanly:
            self.recorder.report.residue += [key for a in answers.values() if a.done() for key in a.result()]
            self._note_growth()

    def _note_growth(self) -> None:
        scheduler = self._watch.scheduler
        for number, info in enumerate(link.info for link in self.links if self.is_fit and not link.info.in_client):
            series = {f"Worker {info.name}": ([rss for rss, _ in info.history], info.budget_bytes)}
            if number == 0 and scheduler is not None:
                series["The scheduler"] = (
                    [rss for _, rss in info.history],
                    scheduler_budget(scheduler, self.cluster.limits),
                )
            for process, (history, budget) in series.items():
                if found := steady_growth(history, _NOTEWORTHY_GROWTH * budget):
                    self.recorder.note(explain.growing(process, found))

    # Where the call has got to

    def enter(self, phase: str, total: float | None = None) -> None:
        self.recorder.enter(phase, total)
        self.at(phase=phase)

    def at(self, **changes: Any) -> None:
        self._watch.moment = replace(self._watch.moment, **changes)
        self._watch.soon(self._watch.moved)

    @contextmanager
    def _flag(self, name: str) -> Iterator[None]:
        setattr(self._watch, name, True)
        try:
            yield
        finally:
            setattr(self._watch, name, False)

    # Waiting

    def until(self, done: Callable[[], object], seconds: float = float("inf")) -> bool:
        """Hand the ranks' events to `on_event` until `done()` or for `seconds`, and raise any verdict."""
        watch, deadline = self._watch, time.monotonic() + seconds
        while True:
            finished, error = bool(done()), watch.error
            waits = not (finished or error) and time.monotonic() < deadline
            with suppress(Empty):
                news = watch.inbox.get(waits, TICK_SECONDS)
                while True:
                    for event in unpack(news[0].blob) if news else ():
                        self.on_event(event, news[1] if news else {})
                    news = watch.inbox.get_nowait()
            self.recorder.display.refresh(self.recorder.rss_bytes)
            if error is not None:
                raise error
            if not waits:
                return finished

    def result(self, future: Future[T]) -> T:
        self.until(future.done)
        return future.result()

    def results(self, futures: Iterable[Future[T]]) -> list[T]:
        return [self.result(future) for future in list(futures)]

    def stream(self, items: Iterator[T], what: str) -> Iterator[T]:
        """Run a reader a little ahead in a thread, so that a slow or blocked one delays no verdict."""
        ready: Queue[tuple[T] | BaseException | None] = Queue(2)

        def put(item: tuple[T] | BaseException | None) -> bool:
            while not self._ended.is_set():
                with suppress(Full):
                    ready.put(item, timeout=TICK_SECONDS)
                    self._watch.inbox.put(None)
                    return True
            return False

        def read() -> None:
            try:
                if all(put((item,)) for item in items):
                    put(None)
            except BaseException as error:
                put(error)

        in_background(read)
        while True:
            self.at(waits_for=what)
            self.until(ready.qsize)
            self.at(waits_for="")
            if (item := ready.get()) is None:
                return
            if isinstance(item, BaseException):
                raise item
            yield item[0]

    def dask(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        future = self.cluster.on_loop(work)
        future.add_done_callback(lambda _: self._watch.inbox.put(None))
        return future

    def dask_result(self, future: Future[T], *, tasks: bool = False) -> T:
        with self._flag("runs_tasks" if tasks else "waiting"):
            self.until(future.done)
            self.at()
            if future.cancelled() or isinstance(
                future.exception(), OSError | CancelledError | distributed.KilledWorker
            ):
                self.until(bool, 0.7)  # if a worker or the scheduler is the cause, the watchdog says it better
        return future.result()

    # Workers

    @property
    def links(self) -> list[Link]:
        return [link for link in self._watch.links.values() if link.opened.done()]

    def scheduler(self) -> SchedulerSample:
        self.until(lambda: self._watch.scheduler)
        assert self._watch.scheduler is not None
        return self._watch.scheduler

    def join(self, workers: Mapping[str, str]) -> list[Link]:
        """Connect to the workers that hold some data, given as names by address. All must answer."""
        watch = self._watch
        if gone := [name for address, name in workers.items() if address not in self.scheduler().workers]:
            raise explain.failure(
                gone[0], Failure("lost", "it left with its part of the data"), None, None, watch.moment
            )
        new = {address: watch.open(name, address) for address, name in workers.items() if address not in watch.links}
        watch.links = watch.links | new
        self.results(link.opened for link in new.values())
        return [watch.links[address] for address in workers]

    def join_all(self, *, paused_too: bool = False) -> list[Link]:
        """Connect to every worker that can take work, and record why any other is left out."""
        cluster, watch = self.cluster, self._watch
        wanted, stall_timeout = cluster.workers or 1, cluster.limits.stall_timeout
        patience = cluster.wait_seconds or (
            stall_timeout if cluster.workers else min(stall_timeout, _FIRST_WORKER_SECONDS)
        )
        with self._flag("waiting"):
            if not self.until(lambda: len(self.scheduler().workers) >= wanted, patience):
                raise ClusterUnavailable(
                    f"Only {len(self.scheduler().workers)} of the {wanted} workers needed came within {patience:g} s.\n"
                    "Start more workers, ask for fewer (--workers), or wait longer (--wait)."
                )
            links = [
                watch.links.get(address) or watch.open(name, address)
                for address, name in self.scheduler().workers.items()
            ]

            def pending() -> list[Link]:
                roster = watch.scheduler.workers if watch.scheduler else {}
                return [x for x in links if not (x.opened.done() or x.watched.failure) and x.address in roster]

            self.until(lambda: not pending() or any(link.opened.done() for link in links), stall_timeout)
            if any(link.opened.done() for link in links):
                self.until(lambda: not pending(), min(_LATE_SECONDS, stall_timeout))
                self.until(lambda: not any(link.dialled for link in pending()), min(_SLOW_SECONDS, stall_timeout))
        opened = [link for link in links if link.opened.done() and not link.watched.failure]
        usable = [link for link in opened if paused_too or not link.info.paused]
        for link in links:
            if link not in usable:
                reason = "Dask has paused it for lack of memory" if link in opened else "it doesn't answer"
                self.leave_out(link, reason)
                if link.address not in watch.links:
                    watch.close(link)
        if opened and not usable:
            raise explain.all_paused([link.info for link in opened])
        if not usable:
            raise ClusterUnavailable(
                f"None of the {len(links)} workers answers, such as {links[0].name} at {links[0].address}.\n"
                "They are frozen, or this machine can't reach them directly, which dtrain needs in order to send data."
            )
        watch.links = watch.links | {link.address: link for link in usable}
        return sorted(usable, key=lambda link: (len(link.info.queue), not link.info.warm, link.address))

    def leave_out(self, link: Link, reason: str) -> None:
        self.recorder.report.workers_left_out[link.name] = reason
        self.recorder.note(f"Left out worker {link.name} at {link.address}: {reason}.")

    def keep_only(self, links: Iterable[Link]) -> None:
        """Let go of workers that have no part in the call, so that their fate no longer matters."""
        needed = {link.address for link in links} | set(self._shards.values())
        for link in list(self._watch.links.values()):
            if link.address not in needed:
                self._watch.close(link)

    def take_turns(self, shards: Mapping[Link, Sequence[str]], *, capped: bool = True) -> None:
        """Get each worker's rank. All calls go in the order of addresses, so none can deadlock."""
        self.enter("queue")
        with self._flag("waiting"):
            for link in sorted(shards, key=lambda link: link.address):
                self.result(self.request(link, Session.take_turn, shards[link], capped))

    def request(
        self,
        link: Link,
        method: Callable[Concatenate[Session, P], Coroutine[Any, Any, T]],
        /,
        *args: P.args,
        **_: P.kwargs,
    ) -> Future[T]:
        answer: Future[T] = Future()
        self._watch.soon(link.send, method, args, answer)
        return answer

    def run(
        self, link: Link, shards: Sequence[str], job: Callable[Concatenate[Any, P], T], /, *args: P.args, **_: P.kwargs
    ) -> Future[T]:
        """Run a function of `dtrain.rank` in a worker's rank."""
        answer: Future[T] = Future()
        packed: Future[Any] = Future()
        packed.add_done_callback(lambda done: answer.set_result(unpack(done.result())))
        blob = pack((f"{job.__module__}:{job.__name__}", args))
        self._watch.soon(link.send, Session.run, (blob, shards), packed)
        return answer

    def open_shard(self, link: Link, *, warm_up: bool = False) -> distributed.Future:
        """Begin a shard on a worker, owned by the future that is returned."""
        key = f"dtrain-shard-{uuid.uuid4().hex}"
        # Scattered, since a task would wait behind other people's, and leave a span on the scheduler.
        scatter = self.dask(
            lambda: self.cluster.client.scatter(
                {key: key}, workers=[link.address], direct=True, timeout=2, asynchronous=True
            )
        )
        try:
            owner: distributed.Future = self.dask_result(scatter)[key]
        except TimeoutError:
            raise explain.all_paused([link.info]) from None
        except (OSError, KeyError) as error:
            raise WorkerLost(f"Worker {link.name} was lost in phase place: {error!r}.") from None
        self.futures.append(owner)
        self._shards[key] = link.address
        self.request(link, Session.open_shard, key, warm_up)
        return owner

    def keep(self, futures: Iterable[distributed.Future]) -> None:
        """Leave these futures to whoever holds them now, instead of cancelling them at the end."""
        keys = {future.key for future in futures}
        self.futures = [future for future in self.futures if future.key not in keys]

    def give_up(self, owners: Mapping[distributed.Future, str]) -> None:
        """Take over shards' futures, each with its worker's address, to release them at the end."""
        self.futures += owners
        self._shards |= {str(owner.key): address for owner, address in owners.items()}
