"""Which of the jobs at a worker may have a rank."""

from collections.abc import Sequence
from dataclasses import dataclass

_YIELD_SECONDS = 0.2


@dataclass(frozen=True)
class Claim:
    """One job's wish for a rank."""

    has_rank: bool
    nested: bool = False  # it was started by a job that has a rank and waits for it, so it can't wait in turn
    idle_seconds: float | None = None  # for a job that scores, whose rank has had no rows for this long


def to_admit(queue: Sequence[Claim]) -> list[int]:
    """Return the places in the queue of the jobs that get a rank now. Jobs take turns, in the order they came."""
    is_free = not any(claim.has_rank for claim in queue)
    return [n for n, claim in enumerate(queue) if not claim.has_rank and (claim.nested or (is_free and n == 0))]


def to_displace(queue: Sequence[Claim]) -> list[int]:
    """Return the places of the jobs that must give their rank to a waiting one, since they only wait for input."""
    if all(claim.has_rank for claim in queue):
        return []
    return [n for n, claim in enumerate(queue) if claim.has_rank and (claim.idle_seconds or 0) > _YIELD_SECONDS]
