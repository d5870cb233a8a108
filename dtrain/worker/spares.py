"""A worker's idle ranks. They stay for a while, with their matrices, to spare the next jobs their start."""

from __future__ import annotations

from collections.abc import Callable, Set

from dtrain.system.activity import Clock
from dtrain.worker.rank_process import RankProcess

SPARE_SECONDS = 60  # that the latest stays when it holds nothing
CACHE_SECONDS = 600  # and when it holds a matrix
SURPLUS_SECONDS = 10  # that any other stays


class Spares:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._ranks = clock, list[RankProcess]()

    @property
    def ranks(self) -> list[RankProcess]:
        """Those that are alive, the most recently added last."""
        self._ranks = [rank for rank in self._ranks if rank.alive]
        return list(self._ranks)

    def rss_bytes(self) -> int:
        return sum(rank.rss_bytes() for rank in self.ranks)

    def add(self, rank: RankProcess) -> None:
        self._ranks.append(rank)

    def remove(self, rank: RankProcess) -> RankProcess:
        self._ranks.remove(rank)
        return rank

    def take(self, shards: Set[str], most_bytes: int) -> RankProcess | None:
        """Remove and return the best for a job: one with matrices of these shards, or else one with none to lose."""
        for rank in sorted(self.ranks, key=lambda r: (r.holds.isdisjoint(shards), bool(r.holds), -r.used_at)):
            if rank.is_usable() and rank.rss_bytes() <= most_bytes:
                return self.remove(rank)
            rank.kill()
        return None

    def shrink_to(self, most_bytes: int) -> None:
        for rank in self.ranks:
            if self.rss_bytes() >= most_bytes:
                rank.kill()

    def expire(self, short_of_memory: Callable[[], bool], *, expects_work: bool) -> None:
        for rank in (ranks := self.ranks):
            idle_seconds = self._clock.now() - rank.used_at
            if rank is not ranks[-1]:
                is_unwanted = idle_seconds > SURPLUS_SECONDS or short_of_memory()
            else:
                expired = idle_seconds > (CACHE_SECONDS if rank.holds else SPARE_SECONDS) and not expects_work
                is_unwanted = expired or bool(rank.holds and short_of_memory())
            if is_unwanted:
                rank.kill()
