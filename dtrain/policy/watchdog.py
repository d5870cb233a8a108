"""The verdict on a running job, from timestamped samples and the limits. It does no I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dtrain.errors import DtrainError
from dtrain.limits import Limits
from dtrain.net.messages import Failure, Sample, SchedulerSample, WorkerInfo
from dtrain.policy import wording
from dtrain.policy.wording import Moment

SCHEDULER_SHARE = 0.8
# A closed connection or a broken allreduce may only be the echo of a cause that is still on its way.
_GRACE_SECONDS = {"lost": 0.5, "peer": 1.0}
_GENERAL_STALL_GRACE_SECONDS = 0.6
_BUSY_CALLBACK_FACTOR = 10
_CONNECT_SECONDS = 5


@dataclass
class Watched:
    """The latest news of one worker."""

    name: str
    address: str
    heard_at: float
    info: WorkerInfo | None = None
    sample: Sample | None = None
    failure: Failure | None = None
    failed_at: float = 0


@dataclass(frozen=True)
class Observation:
    """Times ending in `_at` are on a clock that stands still while the client is suspended."""

    now: float
    elapsed_seconds: float  # by the wall clock
    moment: Moment
    workers: Sequence[Watched]
    scheduler: SchedulerSample | None
    scheduler_heard_at: float
    scheduler_lost: bool
    moved_at: float  # as `progress.ProgressTracker` has it
    guards_scheduler: bool = True


def judge(seen: Observation, limits: Limits) -> DtrainError | None:
    failed = sorted((w for w in seen.workers if w.failure), key=lambda worker: worker.failed_at)
    if seen.scheduler_lost:
        return wording.scheduler_lost(seen.moment)
    if seen.scheduler is not None and seen.scheduler.cancelled_by is not None:
        return wording.cancelled_by(seen.scheduler.cancelled_by, seen.moment)
    if failed:
        return _first_cause(failed, seen)
    if limits.timeout is not None and seen.elapsed_seconds > limits.timeout:
        ahead = {label: None for worker in seen.workers if worker.sample for label in worker.sample.ahead}
        return wording.timed_out(limits.timeout, seen.moment, list(ahead))
    if seen.now - seen.scheduler_heard_at > limits.stall_timeout:
        return wording.scheduler_silent(limits.stall_timeout, seen.moment)
    if seen.scheduler is not None and seen.guards_scheduler:
        budget = scheduler_budget(seen.scheduler, limits)
        if seen.scheduler.rss_bytes > budget:
            return wording.scheduler_swollen(seen.scheduler.rss_bytes, budget, seen.moment)
    return _stall(seen, limits.stall_timeout)


def scheduler_budget(scheduler: SchedulerSample, limits: Limits) -> int:
    return limits.scheduler_memory or int(SCHEDULER_SHARE * scheduler.host_bytes)


def _first_cause(failed: list[Watched], seen: Observation) -> DtrainError | None:
    def grace(worker: Watched) -> float:
        return _GRACE_SECONDS.get(worker.failure.kind, 0) if worker.failure else 0

    worker = min(failed, key=grace)
    assert worker.failure is not None
    killed_at = seen.scheduler.killed_for_memory.get(worker.address) if seen.scheduler else None
    if worker.failure.kind == "lost" and killed_at is not None:
        return wording.killed_by_nanny(worker.name, killed_at, seen.moment)
    if seen.now - worker.failed_at < grace(worker):
        return None
    rank = worker.sample.rank if worker.sample else None
    moment = seen.moment.in_round(worker.failure.round, rank.pulse.round if rank else None)
    return wording.failure(worker.name, worker.failure, worker.info, worker.sample, moment)


def _stall(seen: Observation, limit: float) -> DtrainError | None:
    """Name a culprit if there is one. Its peers are idle too, but only because they wait for it."""
    if silent := [w.name for w in seen.workers if seen.now - w.heard_at > limit]:
        return wording.stalled(silent, "has sent nothing, so it is frozen or cut off", limit, seen.moment)
    ranks = {w.name: w.sample.rank for w in seen.workers if w.sample and w.sample.rank}
    idle = {name: rank for name, rank in ranks.items() if rank.idle_seconds > limit}
    if frozen := [name for name, rank in idle.items() if rank.unresponsive]:
        return wording.stalled(frozen, "has a rank that is frozen", limit, seen.moment)
    stuck = {
        name: rank.pulse
        for name, rank in ranks.items()
        if rank.pulse.user_seconds > limit * (1 if name in idle else _BUSY_CALLBACK_FACTOR)
    }
    for pulse in stuck.values():
        moment = seen.moment.in_round(pulse.round)
        return wording.stalled(list(stuck), f"is stuck in {pulse.user_code}", limit, moment)
    # A link that was working gets nearly the whole limit to come back; one that never opened is a firewall.
    for name, rank in ranks.items() if all(seen.now - w.heard_at < 1 for w in seen.workers) else ():
        if (peer := rank.unanswered) and rank.idle_seconds > min(
            limit - 1, limit if peer.was_open else _CONNECT_SECONDS
        ):
            hosts = {w.name: w.info.host for w in seen.workers if w.info}
            return wording.blocked(name, peer, hosts, seen.moment.in_round(rank.pulse.round))
    quiet = [seen.now - seen.moved_at, *(rank.idle_seconds for rank in ranks.values())]
    if min(quiet) > limit + _GENERAL_STALL_GRACE_SECONDS:
        return wording.nothing_moves(list(ranks), limit, seen.moment)
    return None
