"""The queue of jobs at a worker, and the ranks that they are given. `policy.admission` decides who goes next.

    WAITING -> GRANTED -> RETURNING -> ENDED        (or straight from WAITING to ENDED)

A rank that comes back in good order stays as the spare, with its matrices, for the next job.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from dtrain.net.messages import Event, Failure
from dtrain.policy import admission
from dtrain.system.activity import Clock
from dtrain.worker.rank_process import RankProcess

SPARE_SECONDS = 60  # that an idle rank stays when it holds nothing
CACHE_SECONDS = 600  # and when it holds a matrix
_TIDY_SECONDS = 1.0
_GROWTH_BYTES = 96 << 20


class State(Enum):
    WAITING = auto()
    GRANTED = auto()
    RETURNING = auto()  # its rank is being tidied or killed
    ENDED = auto()


@dataclass(eq=False)
class Reservation:
    """One job's place in the queue, and then its rank."""

    hear: Callable[[Event | Failure], None]  # gets what the rank says
    budget_bytes: Callable[[], int]  # what the job's limit leaves for all the worker's ranks
    nested: bool = False
    displaceable: bool = False  # it gives way while its rank has nothing to do
    label: str = ""  # names the job
    state: State = State.WAITING
    rank: RankProcess | None = None
    decided: asyncio.Event = field(default_factory=asyncio.Event)  # it is no longer waiting
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Reservations:
    def __init__(
        self,
        start_rank: Callable[[Callable[[RankProcess, Event | Failure], None]], RankProcess],
        live_shards: Callable[[], frozenset[str]],
        clock: Clock,
    ) -> None:
        self.queue: list[Reservation] = []
        self.spare: RankProcess | None = None
        self._start_rank, self._live_shards, self._clock = start_rank, live_shards, clock
        self._returning: set[asyncio.Task[None]] = set()

    @property
    def ranks(self) -> list[RankProcess]:
        return [rank for rank in [self.spare, *(each.rank for each in self.queue)] if rank and rank.alive]

    def rss_bytes(self) -> int:
        return sum(rank.rss_bytes() for rank in self.ranks)

    def room_bytes(self, reservation: Reservation) -> int:
        """Return by how much a job's rank may still grow."""
        return reservation.budget_bytes() - self.rss_bytes()

    def labels_ahead(self, reservation: Reservation | None) -> tuple[str, ...]:
        """Name the jobs that a reservation waits behind."""
        if reservation is None or reservation.state is not State.WAITING:
            return ()
        return tuple(each.label for each in self.queue[: self.queue.index(reservation)] if each.label)

    def warm_up(self) -> None:
        """Start a rank while rows are still arriving, unless there is one."""
        if not self.ranks:
            self.spare = self._start_rank(self._hear)

    def add(self, reservation: Reservation) -> Reservation:
        self.queue.append(reservation)
        self._admit()
        return reservation

    def let_scoring_pass(self) -> None:
        """Give a rank to each job that waits to score, since its tasks may hold the threads that a nested job needs."""
        for reservation in self.queue:
            reservation.nested |= reservation.displaceable
        self._admit()

    def release(self, reservation: Reservation, *, distrust: bool = False) -> None:
        """Give up a place or a rank. A rank that is at work is killed, since nothing else stops it."""
        if reservation.state is State.WAITING:
            self._remove(reservation)
        elif reservation.state is State.GRANTED:
            reservation.state = State.RETURNING
            self._returning.add(task := asyncio.create_task(self._take_back(reservation, distrust)))
            task.add_done_callback(self._returning.discard)

    def tick(self, *, short_of_memory: Callable[[], bool], expects_work: bool) -> None:
        """Stop a job that is over its budget, displace one that waits for input, and end a spare that is of no use."""
        for newest in [each for each in self.queue if each.state is State.GRANTED][-1:]:
            if self.room_bytes(newest) < 0:
                newest.hear(Failure("memory", "it was stopped at its budget"))
        for reservation in [self.queue[place] for place in admission.to_displace(self._claims())]:
            self.release(reservation)
        if (spare := self.spare) is not None and spare.alive:
            expired = self._clock.now() - spare.used_at > (CACHE_SECONDS if spare.holds else SPARE_SECONDS)
            if (expired and not expects_work) or (spare.holds and short_of_memory()):
                spare.kill()
        self.tidy_spare()

    def tidy_spare(self) -> Reservation | None:
        """Have the spare rank drop matrices whose shards have gone, under a reservation that is returned."""
        if self.queue or not self.ranks or not self.ranks[0].holds - self._live_shards():
            return None
        self.queue.append(reservation := Reservation(lambda _: None, int, state=State.GRANTED, rank=self.spare))
        self.spare = None
        self.release(reservation)
        return reservation

    async def close(self) -> None:
        for reservation in self.queue[::-1]:
            self.release(reservation, distrust=True)
        await asyncio.gather(*self._returning)
        await _kill(self.spare)

    def _claims(self) -> list[admission.Claim]:
        def idle_seconds(each: Reservation) -> float | None:
            return each.rank.seconds_without_work() if each.displaceable and each.rank else None

        return [
            admission.Claim(each.state is not State.WAITING, each.nested, idle_seconds(each)) for each in self.queue
        ]

    def _admit(self) -> None:
        for reservation in [self.queue[place] for place in admission.to_admit(self._claims())]:
            # What the spare has cached for others must not count against this job.
            if self.spare and (not self.spare.is_usable() or self.room_bytes(reservation) < 0):
                self.spare.kill()
            spare, self.spare = self.spare, None
            reservation.state = State.GRANTED
            reservation.decided.set()
            try:
                reservation.rank = spare if spare and spare.alive else self._start_rank(self._hear)
                reservation.rank.used_at = self._clock.now()
            except OSError as error:
                reservation.hear(Failure("raised", f"its rank couldn't be started: {error}"))

    async def _take_back(self, reservation: Reservation, distrust: bool) -> None:
        rank = reservation.rank
        try:
            if rank is None or distrust or rank.is_working() or not await self._tidy(rank):
                await _kill(rank)
            else:
                surplus, self.spare = self.spare, rank
                reservation.rank = None
                await _kill(surplus)
        finally:
            self._remove(reservation)

    async def _tidy(self, rank: RankProcess) -> bool:
        """Have a rank free what it no longer needs. Returns False if it doesn't answer, or has grown all the same."""
        with suppress(TimeoutError):
            if rank.alive:
                await asyncio.wait_for(rank.tidy(self._live_shards()), _TIDY_SECONDS)
                usual = rank.settled_rss_bytes * 1.25 if rank.holds else rank.fresh_rss_bytes
                return rank.rss_bytes() <= usual + _GROWTH_BYTES
        return False

    def _remove(self, reservation: Reservation) -> None:
        self.queue.remove(reservation)
        reservation.state, reservation.rank = State.ENDED, None
        reservation.decided.set()
        reservation.ended.set()
        self._admit()

    def _hear(self, rank: RankProcess, message: Event | Failure) -> None:
        for reservation in self.queue:
            if reservation.rank is rank and reservation.state is State.GRANTED:
                return reservation.hear(message)
        return rank.kill()


async def _kill(rank: RankProcess | None) -> None:
    if rank is not None:
        rank.kill()
        with suppress(TimeoutError):  # a process in a hung system call dies only when that returns
            await asyncio.wait_for(rank.gone(), _TIDY_SECONDS)
