"""The queue of jobs at a worker, and the memory, threads and ranks that they are given. `policy.admission` decides.

    WAITING -> GRANTED -> RETURNING -> ENDED        (or straight from WAITING to ENDED)

A rank that comes back in good order becomes one of the `Spares`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from dtrain.net.messages import Event, Failure, Share
from dtrain.policy import admission
from dtrain.policy.estimate import IDLE_RANK_BYTES
from dtrain.system.activity import Clock
from dtrain.worker.rank_process import RankProcess
from dtrain.worker.spares import Spares

_TIDY_SECONDS = 1.0
_GROWTH_BYTES = 96 << 20


class State(Enum):
    WAITING = auto()
    GRANTED = auto()
    RETURNING = auto()  # its rank is being tidied or killed
    ENDED = auto()


@dataclass(eq=False)
class Reservation:
    """One job's place in the queue, and then its share of the worker."""

    hear: Callable[[Event | Failure], None]  # gets what the rank says
    budget_bytes: Callable[[], int]  # what the job's own limit on this worker leaves for its rank
    share: Share
    nested: bool = False
    displaceable: bool = False  # it gives way while its rank has nothing to do
    label: str = ""  # names the job
    state: State = State.WAITING
    rank: RankProcess | None = None
    was_crowded: bool = False  # other jobs or spare ranks have kept it from its whole budget
    decided: asyncio.Event = field(default_factory=asyncio.Event)  # it is no longer waiting
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def claim(self) -> admission.Claim:
        share, rank = self.share, self.rank
        return admission.Claim(
            is_granted=self.state is not State.WAITING,
            need_bytes=0 if self.state is State.RETURNING else share.memory_bytes,
            used_bytes=max(rank.rss_bytes() - share.borrowed_bytes, 0) if rank else None,
            nested=self.nested,
            idle_seconds=rank.seconds_without_work() if rank and self.displaceable else 0,
        )


class Reservations:
    def __init__(
        self,
        start_rank: Callable[[Callable[[RankProcess, Event | Failure], None]], RankProcess],
        live_shards: Callable[[], frozenset[str]],
        room_bytes: Callable[[], int],
        clock: Clock,
    ) -> None:
        """`room_bytes` gives what the worker's own limit leaves for all its ranks."""
        self.queue: list[Reservation] = []
        self.spares = Spares(clock)
        self._start_rank, self._live_shards, self._own_room_bytes = start_rank, live_shards, room_bytes
        self._clock = clock
        self._returning: set[asyncio.Task[None]] = set()

    @property
    def ranks(self) -> list[RankProcess]:
        return [*self.spares.ranks, *(each.rank for each in self.queue if each.rank and each.rank.alive)]

    @property
    def load(self) -> int:
        """How many jobs have a rank here, or wait for one."""
        return sum(each.share.threads > 0 for each in self.queue if each.state is not State.RETURNING)

    def reserved_share(self) -> float:
        claims = [each.claim() for each in self.queue if each.state is not State.RETURNING]
        return admission.reserved_share(claims, self._room_bytes())

    def rss_bytes(self) -> int:
        return sum(rank.rss_bytes() for rank in self.ranks)

    def own_bytes(self) -> int:
        """Return the ranks' RSS, less what other workers have lent them."""
        return self.spares.rss_bytes() + sum(each.claim().used_bytes or 0 for each in self.queue)

    def labels_ahead(self, reservation: Reservation | None) -> tuple[str, ...]:
        """Name the jobs that a reservation waits behind."""
        if reservation is None or reservation.state is not State.WAITING:
            return ()
        ahead = [*self.queue[: self.queue.index(reservation)], *self._in(State.GRANTED)]
        return tuple(dict.fromkeys(each.label for each in ahead if each.label))

    def warm_up(self) -> None:
        """Start a rank while rows are still arriving, unless one is about to be free or there is no room."""
        if self.spares.ranks or self._in(State.RETURNING):
            return
        claims = [each.claim() for each in self.queue] + [admission.Claim(False, IDLE_RANK_BYTES)]
        if len(self.queue) in admission.to_admit(claims, self._room_bytes()):
            self.spares.add(self._start_rank(self._hear))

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
        """Give up a place or a share. A rank that is at work is killed, since nothing else stops it."""
        if reservation.state is State.WAITING:
            self._remove(reservation)
        elif reservation.state is State.GRANTED:
            reservation.state = State.RETURNING
            self._returning.add(task := asyncio.create_task(self._take_back(reservation, distrust)))
            task.add_done_callback(self._returning.discard)

    def tick(self, *, short_of_memory: Callable[[], bool], expects_work: bool) -> None:
        """Stop a job that is over its budget, displace one that waits for input, and end spares that are of no use."""
        self.spares.expire(short_of_memory, expects_work=expects_work)
        self._admit()
        running = self._in(State.GRANTED)
        claims = [each.claim() for each in running]
        culprit = admission.to_stop(claims, self._room_bytes())
        for place, (reservation, claim) in enumerate(zip(running, claims, strict=True)):
            if place == culprit or (claim.used_bytes and claim.used_bytes > reservation.budget_bytes()):
                reservation.hear(Failure("memory", "it was stopped at its budget"))
        for reservation in [self.queue[n] for n in admission.to_displace([each.claim() for each in self.queue])]:
            self.release(reservation)
        self.tidy_spares()

    def tidy_spares(self) -> list[Reservation]:
        """Have spare ranks drop matrices whose shards have gone, each under a reservation that is returned."""
        stale = [self.spares.remove(rank) for rank in self.spares.ranks if rank.holds - self._live_shards()]
        tidying = [Reservation(lambda _: None, int, Share(0), state=State.GRANTED, rank=rank) for rank in stale]
        self.queue += tidying
        for reservation in tidying:
            self.release(reservation)
        return tidying

    async def close(self) -> None:
        for reservation in [*self._in(State.WAITING)[::-1], *self._in(State.GRANTED)]:
            self.release(reservation, distrust=True)
        await asyncio.gather(*self._returning)
        await asyncio.gather(*map(_kill, self.spares.ranks))

    def _in(self, state: State) -> list[Reservation]:
        return [each for each in self.queue if each.state is state]

    def _room_bytes(self) -> int:
        """Return what all the ranks may use. A job may have been given more than the worker's own limit."""
        return max([self._own_room_bytes(), *(each.budget_bytes() for each in self._in(State.GRANTED))])

    def _admit(self) -> None:
        places = admission.to_admit([each.claim() for each in self.queue], self._room_bytes())
        for reservation in [self.queue[place] for place in places]:
            share = reservation.share
            if share.threads:
                reservation.rank = self.spares.take(share.shards, reservation.budget_bytes() + share.borrowed_bytes)
                if reservation.rank is None and any(each.rank for each in self._in(State.RETURNING)):
                    break  # that rank is back sooner than a new one could start
                try:
                    reservation.rank = reservation.rank or self._start_rank(self._hear)
                    reservation.rank.used_at = self._clock.now()
                except OSError as error:
                    reservation.hear(Failure("raised", f"its rank couldn't be started: {error}"))
            reservation.state = State.GRANTED
            reservation.decided.set()
        if running := self._in(State.GRANTED):
            self._share_out(running)

    def _share_out(self, running: list[Reservation]) -> None:
        """Tell each running job's rank how large it may grow, and how many threads it may use."""
        claims, room = [each.claim() for each in running], self._room_bytes()
        least = min(room, *(each.budget_bytes() for each in running))
        free = (room if len(running) > 1 else least) - sum(claim.held_bytes for claim in claims)
        self.spares.shrink_to(0 if any(claim.need_bytes is None for claim in claims) else free // 2)
        spare_bytes, busy = self.spares.rss_bytes(), max(sum(not claim.is_idle for claim in claims), 1)
        for reservation, cap in zip(running, admission.caps(claims, room - spare_bytes), strict=True):
            share, budget = reservation.share, reservation.budget_bytes()
            reservation.was_crowded |= cap < budget and bool(spare_bytes or len(running) > 1)
            if reservation.rank is not None:
                most_bytes = min(cap, budget) + share.borrowed_bytes if share.capped else None
                reservation.rank.allow(most_bytes, max(share.threads // busy, 1))

    async def _take_back(self, reservation: Reservation, distrust: bool) -> None:
        try:
            if (rank := reservation.rank) is None:
                return
            if distrust or rank.is_working() or not await self._tidy(rank):
                await _kill(rank)
            else:
                self.spares.add(rank)
        finally:
            self._remove(reservation)

    async def _tidy(self, rank: RankProcess) -> bool:
        """Have a rank free what it no longer needs. Returns False if it doesn't answer, or has grown all the same."""
        with suppress(TimeoutError):
            if rank.alive:
                rank.allow(None, 1)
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
        for reservation in self._in(State.GRANTED):
            if reservation.rank is rank:
                return reservation.hear(message)
        return rank.kill()


async def _kill(rank: RankProcess) -> None:
    rank.kill()
    with suppress(TimeoutError):  # a process in a hung system call dies only when that returns
        await asyncio.wait_for(rank.gone(), _TIDY_SECONDS)
