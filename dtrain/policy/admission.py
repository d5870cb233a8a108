"""Which of the jobs at a worker may run, and how they share its memory. `room_bytes` is what all its ranks may use."""

from collections.abc import Sequence
from dataclasses import dataclass

from dtrain.net.messages import WorkerInfo
from dtrain.policy.estimate import IDLE_RANK_BYTES

_YIELD_SECONDS = 0.2


@dataclass(frozen=True)
class Claim:
    """One job's wish for a share of the worker."""

    is_granted: bool
    need_bytes: int | None  # None: it must have the worker to itself
    used_bytes: int | None = None  # by its rank; None if it has none here
    nested: bool = False  # it was started by a job that has its share and waits for it, so it can't wait in turn
    idle_seconds: float = 0  # for a job that scores, how long its rank has had no rows

    @property
    def held_bytes(self) -> int:
        return max(self.need_bytes or 0, self.used_bytes or 0)

    @property
    def is_idle(self) -> bool:
        return self.idle_seconds > _YIELD_SECONDS


def to_admit(queue: Sequence[Claim], room_bytes: int) -> list[int]:
    """Return the places in the queue of the jobs that start now.

    Jobs run side by side while their needs fit. One that doesn't fit may be passed only while a job that came before
    it is still running, so a big job is never starved.
    """
    running = {place: claim for place, claim in enumerate(queue) if claim.is_granted}
    admitted, is_open = [], True
    for place, claim in enumerate(queue):
        if claim.is_granted:
            continue
        if claim.nested or (is_open and _fit_together([*running.values(), claim], room_bytes)):
            running[place] = claim
            admitted.append(place)
        elif min(running, default=place) >= place:
            is_open = False
    return admitted


def _fit_together(claims: Sequence[Claim], room_bytes: int) -> bool:
    may_share = all(claim.need_bytes is not None for claim in claims)
    return len(claims) == 1 or (may_share and sum(claim.held_bytes for claim in claims) <= room_bytes)


def reserved_share(queue: Sequence[Claim], room_bytes: int) -> float:
    """Return the part of the room that these jobs hold or wait for."""
    if any(claim.need_bytes is None for claim in queue):
        return 1.0
    return sum(claim.held_bytes for claim in queue) / max(room_bytes, 1)


def would_wait(worker: WorkerInfo, need_bytes: int = IDLE_RANK_BYTES) -> bool:
    """Whether other jobs leave too little of a worker for one that needs this much."""
    return worker.reserved_share > 0 and need_bytes > (1 - worker.reserved_share) * worker.room_bytes


def busyness(worker: WorkerInfo, load: int = 0) -> tuple[bool, int, bool]:
    """Order workers by how well they could serve a new job, the best first. It has at least `load` others."""
    return would_wait(worker), max(worker.load, load), worker.reserved_share > 0


def caps(running: Sequence[Claim], room_bytes: int) -> list[int]:
    """Return the size to which each job's rank may grow: what it holds, and an equal part of what nobody holds."""
    free = max(room_bytes - sum(claim.held_bytes for claim in running), 0)
    part = free // max(sum(claim.used_bytes is not None for claim in running), 1)
    unused = room_bytes - sum(claim.used_bytes or 0 for claim in running)
    return [min(claim.held_bytes + part, (claim.used_bytes or 0) + unused) for claim in running]


def to_stop(running: Sequence[Claim], room_bytes: int) -> int | None:
    """If the ranks together are too large, return the place of the one that is furthest past its share."""
    used = {place: claim.used_bytes for place, claim in enumerate(running) if claim.used_bytes}
    if not used or sum(used.values()) <= room_bytes:
        return None
    return max(used, key=lambda place: (running[place].nested, used[place] - (running[place].need_bytes or 0)))


def to_displace(queue: Sequence[Claim]) -> list[int]:
    """Return the places of the jobs that must give their share to a waiting one, since they only wait for input."""
    if all(claim.is_granted for claim in queue):
        return []
    return [place for place, claim in enumerate(queue) if claim.is_granted and claim.is_idle]
