"""One connection's presence on one worker: a job's, a client's that keeps placed data, or another worker's.

A session is open until it ends, once: by `finish`, by a failure or by its connection closing. Ending gives back its
leases, its reservation and its running requests. A request is a coroutine that takes the session first. Those about
ranks are here, and those about rows are in `datasets` and `partitions`.
"""

from __future__ import annotations

import asyncio
import errno
import traceback
from collections.abc import Callable, Container, Coroutine, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, Protocol, TypeVar

from dtrain.core.wire import Blob, unpack
from dtrain.net import worker_side
from dtrain.net.channel import Channel
from dtrain.net.messages import Event, Failure, QueueEntry, RankActivity, Reply, Request, Sample, Share, Terms
from dtrain.system import sockets
from dtrain.worker.rank_process import RankProcess
from dtrain.worker.reservations import Reservation, State
from dtrain.worker.resources import SAFE_SHARE, Resources

T = TypeVar("T")


class Failed(Exception):
    """Raised by a request to end its session with a particular `Failure`, which is its one argument."""


class Peer(Protocol):
    """The other end of a session: a `Channel`, or an object of the worker's own."""

    heard_at: float

    def post(self, message: object, /) -> None: ...

    def post_urgent(self, message: object, /) -> None: ...


class Session:
    def __init__(
        self, resources: Resources, channel: Peer, terms: Terms, holds: Container[str], on_change: Callable[[], None]
    ) -> None:
        self.resources, self.terms, self.is_open = resources, terms, True
        self.holds = holds  # the shards for which a Dask task keeps the worker busy
        self.on_change = on_change  # to be called when such a task may no longer be needed
        self.budget_bytes = int(min(resources.budget_bytes(terms.memory_bytes), resources.max_job_bytes))
        self.at_end = ExitStack()
        self.leases: set[str | None] = set()  # on shards that it keeps between jobs
        self.steps = 0
        self.peers: dict[str, asyncio.Task[Channel]] = {}  # by address, the workers that rows are fetched from
        self.findings: list[Any] = []  # what the job's Dask tasks have to tell besides their results
        self._channel, self._began_at, self._loop = channel, resources.clock.now(), asyncio.get_running_loop()
        self._running: set[asyncio.Task[Any]] = set()
        self._task_function: Blob | None = None
        self._reservation: Reservation | None = None
        self._share = Share(0)
        self._rank_seconds, self._ticked_at = 0.0, self._began_at  # for how long it has held a rank, as of when
        self._has_begun = False  # until its first call, a job with a rank here may still be queueing at other workers
        self._load_model: Blob | None = None  # the call that readies a rank to score
        self._getting_rank = asyncio.Lock()

    # Lifecycle

    def hear(self, request: Request | None) -> None:
        async def answer(request: Request) -> None:
            self._channel.post(Reply(request.id, await request.function(self, *request.args)))

        if request is not None and self.is_open:
            self.start(answer(request))

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` for no longer than the session lasts. If it raises, the session fails."""

        def finished(task: asyncio.Task[T]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                self.fail(_failure(error))

        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(finished)
        if not self.is_open:
            task.cancel()
        return task

    def tick(self) -> None:
        if not self.is_open or self.terms.client is None:
            return
        now, ceiling = self.resources.clock.now(), self.resources.max_job_seconds
        self._rank_seconds += (now - self._ticked_at) * (self._has_begun and self._is(State.GRANTED))
        self._ticked_at = now
        if now - self._channel.heard_at > (limit := self.terms.stall_timeout):
            self.resources.store.revoke(self)  # a suspended client can't end its own leases on this job's rows
            self.fail(Failure("expired", f"nothing was heard from this client for {limit:g} s"))
        elif self._rank_seconds > ceiling:
            self.fail(Failure("overtime", f"it allows a job {ceiling:g} s, not counting the queue"))
        else:
            self._channel.post_urgent(self.sample())

    def fail(self, failure: Failure) -> None:
        if self.is_open:
            self._channel.post_urgent(self.sample())
            self._channel.post(failure)
            self.end(distrust_rank=True)

    def end(self, *, distrust_rank: bool = False) -> None:
        if self.is_open:
            self.is_open = False
            for task in self._running - {asyncio.current_task()}:
                task.cancel()
            if self._reservation is not None:
                self.resources.reservations.release(self._reservation, distrust=distrust_rank)
            self.on_change()
            self.at_end.close()
            for holder in [self, *self.leases]:
                self.resources.store.release(holder)

    async def finish(self, scheduler_rss_bytes: int | None) -> None:
        """End the session, and return once its memory is free. A fit gives the scheduler's RSS, for the history."""
        resources = self.resources
        self.end()
        if self._reservation is not None:
            await self._reservation.ended.wait()
        for tidying in resources.reservations.tidy_spares():
            await tidying.ended.wait()
        if scheduler_rss_bytes is not None:
            own_bytes = resources.rss_bytes() - worker_side.managed_bytes(resources.worker)
            resources.history.append((own_bytes, scheduler_rss_bytes))
        self._channel.post_urgent(self.sample())

    # Measurements

    @property
    def is_queued(self) -> bool:
        return self._is(State.WAITING)

    def sample(self) -> Sample:
        resources, share, reservation = self.resources, self._share, self._reservation
        borrows_a_part = bool(share.borrowed_bytes) and share.memory_bytes is not None
        return Sample(
            worker_rss_bytes=self._used_bytes(),
            rank_rss_bytes=self._rank_bytes(),
            idle_seconds=resources.clock.now() - resources.activity.worked_at,
            rank=self._rank_activity(),
            gpu_bytes=resources.gpu.used_bytes() if resources.gpu else None,
            queued=self.is_queued,
            ahead=resources.reservations.labels_ahead(self._reservation),
            steps=self.steps,
            tasks=worker_side.running_tasks(resources.worker),
            seceded=worker_side.seceded_tasks(resources.worker),
            fetching=worker_side.is_fetching(resources.worker),
            borrowed_bytes=share.borrowed_bytes,
            had_a_part=borrows_a_part or (reservation is not None and reservation.was_crowded),
        )

    def queue_entry(self) -> QueueEntry | None:
        if not (self._is(State.WAITING) or self._is(State.GRANTED)):
            return None
        activity, seconds = self._rank_activity(), self.resources.clock.now() - self._began_at
        in_round = activity.pulse.round if activity else None
        return QueueEntry(
            self.terms.id, str(self.terms.client), self.terms.label, seconds, self._is(State.GRANTED), in_round
        )

    def check_room(self, more_bytes: int, what: str) -> None:
        """Raise if the worker itself can't safely take `more_bytes`. Unlike a rank, it has no cap but this."""
        resources, used = self.resources, self._used_bytes() + more_bytes
        rank_bytes = self._rank_bytes() if self._is(State.GRANTED) else 0
        if used > SAFE_SHARE * resources.budget_bytes() or used + rank_bytes > self.budget_bytes:
            raise Failed(Failure("memory", f"it has no room for {what}"))

    def _is(self, state: State) -> bool:
        return self._reservation is not None and self._reservation.state is state

    def _own_rank(self) -> RankProcess | None:
        return self._reservation.rank if self._reservation and self._is(State.GRANTED) else None

    def _rank_activity(self) -> RankActivity | None:
        return rank.activity() if (rank := self._own_rank()) else None

    def _rank_bytes(self) -> int:
        ranks = [self._own_rank()] if self._is(State.GRANTED) else self.resources.reservations.spares.ranks[-1:]
        return sum(rank.rss_bytes() for rank in ranks if rank)

    def _used_bytes(self) -> int:
        # A budget given for an embedded cluster isn't meant to cover the user's own process.
        return 0 if self.resources.in_client and self.terms.memory_bytes else self.resources.used_bytes()

    # Ranks

    async def warm_up(self) -> None:
        """Have a rank ready by the time that the job's rows have arrived."""
        self.resources.reservations.warm_up()

    async def reserve(self, share: Share) -> None:
        """Wait for a share of the worker, and keep it until the session ends."""
        self._share = share
        await self._granted()

    async def prepare_to_score(self, load_model: Blob, share: Share) -> None:
        """From now on, take a rank only while there are rows to score, and have each new one load the model first."""
        self._load_model, self._share = load_model, share
        await self.warm_up()

    async def run(self, call: Blob, shards: Sequence[str]) -> Blob:
        """Have the rank make a packed call, which may read these shards."""
        rank, self._has_begun = await self._rank(), True
        return await rank.run(call, {key: self.resources.store[key].file.fileno() for key in shards})

    async def send_to_rank(self, message: Blob) -> None:
        """Answer the call that the rank is making."""
        await (await self._rank()).send(message)

    async def free_ports(self, ports: range, count: int) -> list[int]:
        """Find ports for a rank. XGBoost can't listen on one again for a minute, so this may have to wait."""
        while len(free := list(islice(filter(sockets.is_free, ports), count))) < count:
            await asyncio.sleep(0.5)
        return free

    async def _rank(self) -> RankProcess:
        await self._granted()
        rank = self._own_rank()
        assert rank is not None
        return rank

    async def _granted(self) -> None:
        async with self._getting_rank:
            while not self._is(State.GRANTED):
                displaceable, terms = self._load_model is not None, self.terms
                self._reservation = new = Reservation(
                    self._hear_rank, self._rank_budget, self._share, terms.nested, displaceable, terms.label
                )
                await self.resources.reservations.add(new).decided.wait()
                if self._load_model is not None and new.rank is not None:
                    await new.rank.run(self._load_model, {})

    def _rank_budget(self) -> int:
        return self.budget_bytes - self._used_bytes()

    def _hear_rank(self, message: Event | Failure) -> None:
        if isinstance(message, Failure):
            self._loop.call_soon(self.fail, message)
        else:
            self._channel.post_urgent(self.sample())
            self._channel.post(message)

    # Dask tasks

    async def register_task(self, function: Blob) -> None:
        """Receive what the job's Dask tasks are to run, so that it needn't pass through the scheduler."""
        self._task_function = function

    @property
    def has_tasks(self) -> bool:
        return self.is_open and self._task_function is not None

    async def take_findings(self) -> list[Any]:
        findings, self.findings = self.findings, []
        return findings

    def run_task(self, *parts: Any) -> Any:
        """Run the registered function, in a Dask task's thread."""
        assert self._task_function is not None
        return self.guarded(unpack(self._task_function), *parts)

    def guarded(self, function: Callable[..., Any], *parts: Any) -> Any:
        """Call `function(session, *parts)` in a Dask task's thread. If it raises `Failed`, so the session does."""
        try:
            return function(self, *parts)
        except Failed as error:
            asyncio.run_coroutine_threadsafe(self._fail_soon(_failure(error)), self._loop).result()
            raise ConnectionError("the job has ended on this worker") from None

    async def _fail_soon(self, failure: Failure) -> None:
        self.fail(failure)

    def from_task(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from a Dask task's thread, for no longer than the session lasts."""

        async def tracked() -> T:
            await asyncio.wait([task := self.start(work)])
            if task.cancelled() or task.exception():
                raise ConnectionError("the job has ended on this worker")
            self.steps += 1
            return task.result()

        return asyncio.run_coroutine_threadsafe(tracked(), self._loop).result()


def _failure(error: BaseException) -> Failure:
    if isinstance(error, Failed):
        failure: Failure = error.args[0]
        return failure
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Failure("disk", error.strerror or "")
    return Failure("raised", f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
