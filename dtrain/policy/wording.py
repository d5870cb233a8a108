"""The words of each verdict: what happened, the evidence, and what to do next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dask.utils import format_bytes as size

from dtrain.core.user_errors import training_failed
from dtrain.errors import (
    Cancelled,
    ClusterUnavailable,
    DtrainError,
    FitStalled,
    FitTimeout,
    InputError,
    LeakDetected,
    OutOfMemory,
    TrainingFailed,
    WorkerLost,
)
from dtrain.net.messages import Failure, Sample, WorkerInfo
from dtrain.policy.leak import Trend, steady_growth
from dtrain.system.sockets import Unanswered

_RELEASED = "The call was stopped and what it held was released."
_MORE_MEMORY = "Add workers, give them more memory, or raise --memory (Limits.memory)."
_NAMED_JOBS = 5
_NOTEWORTHY_SHARE, _LEAK_SHARE = 0.1, 0.25  # shares of a budget that steady growth has taken


@dataclass(frozen=True)
class Moment:
    """Where a call has got to, and what is known that would help if it failed there."""

    phase: str
    round: int | None = None
    memory_advice: str = ""
    waits_for: str = ""  # what the client itself is doing
    routes: Mapping[str, str] = field(default_factory=dict)  # by worker, where its rank connects

    def in_round(self, *rounds: int | None) -> Moment:
        """Return this moment with the first of `rounds` that is known, in place of the client's own count."""
        return replace(self, round=next((each for each in rounds if each is not None), self.round))

    def __str__(self) -> str:
        return f"in phase {self.phase}" + ("" if self.round is None else f", round {self.round}")


def failure(name: str, what: Failure, info: WorkerInfo | None, sample: Sample | None, moment: Moment) -> DtrainError:
    error: DtrainError
    match what.kind:
        case "input":
            return InputError(what.text)
        case "lost":
            return WorkerLost(
                f"Worker {name} was lost {moment}: {what.text}.\n"
                "Its log, or its host's kernel log, says why. Run again on the workers that remain, "
                "or pass --retries to recover without stopping."
            )
        case "expired":
            return FitStalled(
                f"Worker {name} gave up on this client {moment}: {what.text}.\n"
                "The client was suspended or cut off, so its ranks were stopped to let other fits run. Run it again."
            )
        case "overtime":
            return FitTimeout(
                f"Worker {name} stopped the job {moment}: {what.text} (dtrain.max-job-time).\n"
                f"{_RELEASED} Resume from the checkpoint, or train fewer rounds."
            )
        case "disk":
            assert info is not None
            return disk_full(info, f"filled up {moment} ({what.text})")
        case "memory":
            assert info is not None and sample is not None
            lent = f" and the {size(sample.borrowed_bytes)} that others on its machine lent" * bool(
                sample.borrowed_bytes
            )
            return leaked(info, sample.worker_rss_bytes) or OutOfMemory(
                f"Worker {name} needed more than its {size(info.budget_bytes)}{lent} {moment}: {what.text} "
                f"(last seen: rank {size(sample.rank_rss_bytes)}, worker {size(sample.worker_rss_bytes)}).\n"
                f"{moment.memory_advice}{_MORE_MEMORY}\n{_RELEASED} The worker is still up."
            )
        case "gpu":
            assert info is not None
            return gpu_full(info, f"ran out of memory {moment} ({what.text})", f"\n{_RELEASED}")
        case "peer":
            error = TrainingFailed(
                f"Worker {name} couldn't talk to its peers {moment}: {what.text}\n{_routes(moment)}{_RELEASED}"
            )
        case "crashed":
            error = TrainingFailed(
                f"The rank on worker {name} {what.text} {moment}.\n{_RELEASED} The worker is still up."
            )
        case "raised":
            error = training_failed(f"Worker {name} failed {moment}: {what.text}\n{_RELEASED}", what.cause)
    if what.traceback:
        error.add_note(f"From worker {name}:\n{what.traceback.rstrip()}")
    return error


def _routes(moment: Moment) -> str:
    if not moment.routes:
        return ""
    routes = "; ".join(f"worker {name} {route}" for name, route in list(moment.routes.items())[:8])
    return (
        f"Ranks connect straight to each other ({routes}). Check the firewall between them, "
        "and that nothing else, such as a health check, connects to their ports.\n"
    )


def disk_full(info: WorkerInfo, what: str) -> OutOfMemory:
    return OutOfMemory(
        f"The scratch directory of worker {info.name}, {info.scratch}, {what}.\n"
        "Free some space there, add workers, or put it on a larger disk "
        "(--scratch of `dtrain cluster up`, --local-directory of `dask worker`)."
    )


def gpu_full(info: WorkerInfo, what: str, ending: str = "") -> OutOfMemory:
    total = f", which has {size(info.gpu.total_bytes)}," if info.gpu else ""
    return OutOfMemory(
        f"The GPU of worker {info.name}{total} {what}.\n"
        f"Add GPUs, lower max_bin or max_depth, or free what other processes hold on it.{ending}"
    )


def cannot_fit(info: WorkerInfo, rows: int, least_bytes: int, advice: str = "") -> DtrainError:
    return leaked(info, info.used_bytes) or OutOfMemory(
        f"Worker {info.name} can't fit its {rows:,} rows in its {size(info.budget_bytes)}: its rank needs at least "
        f"{size(least_bytes)}, and the worker itself uses {size(info.used_bytes)}.\n"
        f"{advice}{_MORE_MEMORY} Fewer rows, classes or validation rows also need less."
    )


def trains_from_disk(info: WorkerInfo, peak_bytes: int) -> str:
    return (
        f"Worker {info.name} trains from its disk, which is slower: in memory the fit would need about "
        f"{size(peak_bytes)}, and its budget leaves {size(info.room_bytes)}."
    )


def all_paused(workers: Sequence[WorkerInfo]) -> DtrainError:
    info = workers[0]
    return leaked(info, info.used_bytes) or OutOfMemory(
        f"Dask has paused every worker for lack of memory: worker {info.name} uses {size(info.used_bytes)} "
        f"of its {size(info.budget_bytes)}.\nRelease the data that is held there, or restart the workers."
    )


def leaked(info: WorkerInfo, rss_bytes: int) -> LeakDetected | None:
    """Return an error that blames a leak, if the worker has been losing much of its memory fit after fit."""
    found = steady_growth([rss for rss, _ in info.history], _LEAK_SHARE * info.budget_bytes)
    if found is None or info.in_client:
        return None
    return LeakDetected(
        f"{_growing(f'Worker {info.name}', found)} At {size(rss_bytes)}, it leaves too little of its "
        f"{size(info.budget_bytes)} for a fit.\ndtrain can't free that memory. Restart the worker "
        "(Client.restart_workers), and look at the tasks and plugins that run in it."
    )


def growth_notes(workers: Sequence[WorkerInfo], scheduler_budget_bytes: int) -> list[str]:
    """Warn of each long-lived process that has been growing fit after fit."""
    others = [info for info in workers if not info.in_client]
    series = {f"Worker {info.name}": ([rss for rss, _ in info.history], info.budget_bytes) for info in others}
    if others:
        series["The scheduler"] = [rss for _, rss in others[0].history], scheduler_budget_bytes
    trends = {name: steady_growth(history, _NOTEWORTHY_SHARE * budget) for name, (history, budget) in series.items()}
    return [_growing(name, found) for name, found in trends.items() if found]


def _growing(process: str, found: Trend) -> str:
    return f"{process} has grown steadily by {size(int(found.growth))}, or {size(int(found.growth_per_fit))} a fit."


def killed_by_nanny(name: str, rss_bytes: int, moment: Moment) -> OutOfMemory:
    return OutOfMemory(
        f"Worker {name} was killed by its nanny {moment}, when its own memory reached {size(rss_bytes)}.\n"
        "That memory was Dask's data or other tasks, not dtrain's rank. "
        "Release it, or raise the worker's --memory-limit."
    )


def too_few_workers(present: int, wanted: int, seconds: float) -> ClusterUnavailable:
    return ClusterUnavailable(
        f"Only {present} of the {wanted} workers needed came within {seconds:g} s.\n"
        "Start more workers, ask for fewer (--workers), or wait longer (--wait)."
    )


def none_answers(name: str, address: str, count: int) -> ClusterUnavailable:
    return ClusterUnavailable(
        f"None of the {count} workers answers, such as {name} at {address}.\n"
        "They are frozen, or neither this machine nor the scheduler can reach them."
    )


def memory_ceiling(info: WorkerInfo) -> str:
    return f"Workers allow a job at most {size(info.budget_bytes)} (dtrain.max-job-memory), whatever it asks for."


def cancelled(reason: str, moment: Moment) -> Cancelled:
    return Cancelled(f"The job's Dask tasks were cancelled {moment}, for the reason {reason!r}.\n{_RELEASED}")


def cancelled_by(who: str, moment: Moment) -> Cancelled:
    return Cancelled(f"The job was cancelled by {who!r} {moment}.\n{_RELEASED}")


def scheduler_lost(moment: Moment) -> ClusterUnavailable:
    return ClusterUnavailable(
        f"The connection to the scheduler closed {moment}.\n"
        "Unless this process closed its client, the scheduler's log says why. Start the cluster and run again."
    )


def scheduler_silent(seconds: float, moment: Moment) -> ClusterUnavailable:
    return ClusterUnavailable(
        f"The scheduler has sent nothing for {seconds:g} s {moment}, so it is frozen or cut off.\n"
        "Check its host and the network, or restart it."
    )


def scheduler_swollen(rss_bytes: int, budget_bytes: int, moment: Moment) -> LeakDetected:
    return LeakDetected(
        f"The scheduler uses {size(rss_bytes)} {moment}, which is past its budget of {size(budget_bytes)}.\n"
        "dtrain sends it no data, so other work has filled it. Restart it before the kernel kills it, "
        "or raise --scheduler-memory (Limits.scheduler_memory)."
    )


def timed_out(seconds: float, moment: Moment, ahead: Sequence[str]) -> FitTimeout:
    if ahead:
        more = f", and {len(ahead) - _NAMED_JOBS:,} more" * (len(ahead) > _NAMED_JOBS)
        return FitTimeout(
            f"The call passed its time limit of {seconds:g} s {moment}, while it waited behind "
            f"job{'s' * (len(ahead) > 1)} {', '.join(ahead[:_NAMED_JOBS])}{more}.\n{_RELEASED} "
            "Raise --timeout (Limits.timeout), or see `dtrain jobs`."
        )
    return FitTimeout(
        f"The call passed its time limit of {seconds:g} s {moment}.\n{_RELEASED} "
        "Raise --timeout (Limits.timeout), or train fewer rounds."
    )


def stalled(names: Sequence[str], what: str, seconds: float, moment: Moment) -> FitStalled:
    others = f" So did {_workers(names[1:])}." if names[1:] else ""
    return FitStalled(
        f"Worker {names[0]} stalled for over {seconds:g} s {moment}: it {what}.{others}\n{_RELEASED} "
        "If such pauses are normal here, raise --stall-timeout (Limits.stall_timeout)."
    )


def blocked(name: str, peer: Unanswered, hosts: Mapping[str, str], moment: Moment) -> FitStalled:
    others = [other for other, host in hosts.items() if host == peer.host and other != name]
    return FitStalled(
        f"The rank on worker {name} ({hosts[name]}) gets no answer from {peer.host} port {peer.port} "
        f"({_workers(others) if others else 'its peer'}) {moment}, though this client reaches both.\n"
        f"Ranks connect straight to each other. Open the firewall between them; dtrain doctor checks it. {_RELEASED}"
    )


def nothing_moves(ranks: Sequence[str], seconds: float, moment: Moment) -> FitStalled:
    if moment.waits_for:
        what = f"the client is waiting for {moment.waits_for}.\n"
    elif ranks:
        what = f"the ranks on {_workers(ranks)} are alive, but waiting.\n{_routes(moment)}"
    else:
        what = "the workers answer, but their scratch disks or the network don't.\n"
    return FitStalled(f"Nothing moved for over {seconds:g} s {moment}: {what}{_RELEASED}")


def _workers(names: Sequence[str]) -> str:
    rest = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"worker{'s' * (len(names) > 1)} {', '.join(names[:8])}{rest}"
