"""Waiting for anyone's job to end, and fetching a detached fit's outcome from the worker that drove it."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dtrain import errors
from dtrain.core.wire import Blob, unpack
from dtrain.errors import Cancelled, DtrainError, InputError, TrainingFailed, WorkerLost
from dtrain.job import admit, jobs
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.job.fit import Fitted
from dtrain.job.link import Link
from dtrain.net.ledger import UNDER_WAY
from dtrain.net.messages import TICK_SECONDS
from dtrain.report.facts import JobInfo
from dtrain.report.recorder import Display
from dtrain.report.records import FitReport
from dtrain.worker import detached
from dtrain.worker.detached import Ending


@dataclass(frozen=True)
class Result:
    """The outcome of a detached fit that succeeded. That of any other is its error."""

    fitted: Fitted
    estimator: Blob  # as it was given to `submit`


def wait(
    cluster: Cluster, job_id: str, display: Display, timeout: float | None = None, *, takes_model: bool = True
) -> Result | None:
    """Return a job's result, which only a detached fit has, or raise its error. Nothing here stops the job.

    Until someone `takes_model`, the result keeps its worker from being retired.
    """
    deadline = float("inf") if timeout is None else time.monotonic() + timeout

    async def pause(info: JobInfo) -> None:
        if info.status != "ok" and time.monotonic() >= deadline:
            raise TimeoutError(f"Job {job_id} hasn't ended within {timeout:g} s. It goes on.")
        await asyncio.sleep(TICK_SECONDS)

    async def work(driver: Driver) -> Result | None:
        shown = None
        with driver.excused():  # the job has guards of its own
            while (info := await jobs.look_up(driver, job_id)).status in UNDER_WAY:
                if shown != (shown := (info.status, info.rounds)):
                    driver.caller.post(display.phase, *shown)
                driver.advance(info.round, f"round {info.round:,} of {info.rounds:,}" if info.round else "")
                await pause(info)
            if not info.driven_at:
                if info.status != "ok":
                    raise _as_listed(info)
                return None
            link = await _keeper(driver, info)
            while (ending := await link.request(detached.ending, job_id)) is None:
                # The driver is writing the outcome or, if it is listed as stalled, may yet come back.
                await (pause(info) if info.status == "FitStalled" else asyncio.sleep(TICK_SECONDS / 4))
        return await fetch(link, await jobs.look_up(driver, job_id), ending, takes_model=takes_model)

    return drive(jobs.lenient(replace(cluster, limits=replace(cluster.limits, timeout=None))), work, display=display)


async def _keeper(driver: Driver, info: JobInfo) -> Link:
    """Connect to the worker that drove a job."""
    if (name := (await driver.scheduler()).workers.get(info.driven_at)) is not None:
        await admit.try_join(driver, {info.driven_at: name}, driver.cluster.limits.stall_timeout)
    if info.driven_at in driver.links:
        return driver.links[info.driven_at]
    if info.driven_at in (await driver.scheduler()).workers:
        raise _without_outcome(info, WorkerLost, f"is on worker {name}, which doesn't answer", "Try again later.")
    raise _without_outcome(info, WorkerLost, f"was lost with the worker at {info.driven_at}")


async def fetch(link: Link, info: JobInfo, ending: Ending, *, takes_model: bool) -> Result:
    """Return the result that a worker keeps of a job that has ended, or raise the job's error."""
    kept = await _download(link, info.id, ending.size_bytes or 0)
    if takes_model or not isinstance(kept, Result):
        await link.request(detached.mark_collected, info.id)
    if isinstance(kept, Result):
        return kept
    if isinstance(kept, BaseException):
        raise kept
    if ending.death is not None:
        status = info.status if info.status in ("FitStalled", "Cancelled") else "WorkerLost"
        message = (
            f"The process that drove job {info.id} on worker {link.name} {ending.death}.\n"
            f"The worker is still up, and its log may say why. Submit the fit again{', and resume' * bool(kept)}."
        )
        error = _as_listed(replace(info, status=status, message=message))
        error.checkpoint = kept
        raise error
    if ending.size_bytes is None and ending.why_gone is None:
        raise _without_outcome(info, WorkerLost, f"was lost when worker {link.name} restarted")
    reason = ending.why_gone or "it has just been dropped"
    raise _without_outcome(info, InputError, f"is no longer on worker {link.name}: {reason}")


async def _download(link: Link, job_id: str, size_bytes: int) -> Any:
    """Return what a worker keeps of a job, or None if that is nothing."""
    blob, done = np.empty(size_bytes, np.uint8), 0
    while done < size_bytes:
        if (piece := await link.request(detached.read, job_id, done)) is None:
            return None
        blob[done : (done := done + len(piece))] = piece
    return unpack(blob) if size_bytes else None


def _without_outcome(
    info: JobInfo, kind: type[DtrainError], fate: str, advice: str = "Submit the fit again."
) -> DtrainError:
    """Return an error of this `kind` for a job that succeeded, and otherwise the job's own."""
    if info.status == "ok":
        return kind(f"Job {info.id} succeeded, but its result {fate}.\n{advice}")
    return _as_listed(replace(info, message=f"{info.message}\nIts report, with any checkpoint, {fate}. {advice}"))


def _as_listed(info: JobInfo) -> DtrainError:
    """Make a job's error again from its line in the ledger."""
    kind = getattr(errors, info.status, None)
    if isinstance(kind, type) and issubclass(kind, DtrainError):
        error = kind(info.message)
    elif info.status in ("KeyboardInterrupt", "SystemExit"):
        error = Cancelled(f"Job {info.id} was interrupted by its own caller.")
    else:
        error = TrainingFailed(f"Job {info.id} ended with {info.status}: {info.message}")
    brief_report(info).fail(error)
    return error


def brief_report(info: JobInfo) -> FitReport:
    """Return as much of a job's report as the ledger knows."""
    shared = ("id", "name", "user", "host", "started", "data", "params", "status", "seconds", "detached", "driven_at")
    return FitReport(rows=info.rows or 0, **{name: getattr(info, name) for name in shared})
