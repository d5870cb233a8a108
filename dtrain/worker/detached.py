"""The detached fits that a worker drives, and the requests that start and collect them."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from dataclasses import dataclass

from dtrain.core.wire import Blob, pack, read_blob
from dtrain.net import worker_side
from dtrain.worker.driver_process import DriverProcess, Word
from dtrain.worker.outcomes import MOST_OUTCOMES, Outcomes
from dtrain.worker.resources import Resources
from dtrain.worker.session import Failed, Session
from dtrain.worker.shard import Shard

_DRIVER_BYTES = 200 << 20  # of a process that has imported Dask and XGBoost
_PIECE_BYTES = 4 << 20
_ENDING_SECONDS = 3  # for the driver of a job that has just ended, or been cancelled, to make room


@dataclass(frozen=True)
class Ending:
    """What a worker knows of a detached fit that it no longer drives, or never did."""

    size_bytes: int | None  # of what it keeps: the outcome or, after a `death`, the last checkpoint
    why_gone: str | None  # if it has dropped that
    death: str | None  # how the driving process ended, if it did so before it had an outcome


class DetachedFits:
    def __init__(self, resources: Resources) -> None:
        self.drivers: dict[str, DriverProcess] = {}  # by job
        self.unconfirmed: set[str] = set()  # these jobs end with their submitter's session
        self.outcomes = Outcomes(resources.disk, resources.clock)
        self.deaths: deque[tuple[str, str]] = deque(maxlen=MOST_OUTCOMES)  # each job, and how its driver ended
        resources.drivers_bytes = lambda: sum(driver.rss_bytes() for driver in list(self.drivers.values()))

    def is_idle(self) -> bool:
        return not (self.drivers or self.outcomes.kept)

    def needs_worker(self, job_id: str) -> bool:
        """Whether Dask should count this worker as busy on account of a job."""
        return job_id in self.drivers or (job_id in self.outcomes.kept and self.outcomes.kept[job_id].is_awaited)

    def tick(self) -> None:
        self.outcomes.expire()
        for job_id, driver in list(self.drivers.items()):
            if (how := driver.check()) is None:
                continue
            del self.drivers[job_id]
            if driver.last_word not in (Word.OUTCOME, Word.CANCELLED):
                self.deaths.append((job_id, "was frozen, and has been killed" if driver.was_frozen else how))
            if driver.descriptor is not None:
                is_awaited = driver.last_word is not Word.CANCELLED and job_id not in self.unconfirmed
                self.outcomes.add(job_id, driver.descriptor, is_awaited=is_awaited)
            self.unconfirmed.discard(job_id)

    def kill_unless_confirmed(self, job_id: str) -> None:
        if job_id in self.unconfirmed:
            self.drivers[job_id].kill()

    async def close(self) -> None:
        for driver in self.drivers.values():
            driver.kill()
        while self.drivers:
            await asyncio.sleep(0.01)
            self.tick()
        for job_id in list(self.outcomes.kept):
            os.close(self.outcomes.kept.pop(job_id).descriptor)


def _fits(session: Session) -> DetachedFits:
    fits: DetachedFits = worker_side.supervisor(session.resources.worker).detached
    return fits


def _check_room(session: Session) -> None:
    to_come = [max(_DRIVER_BYTES - driver.rss_bytes(), 0) for driver in _fits(session).drivers.values()]
    session.check_room(sum(to_come) + _DRIVER_BYTES, f"a process to drive a detached fit, beside {len(to_come)} others")


async def count_drivers(session: Session) -> int:
    return len(_fits(session).drivers)


async def start(session: Session, job_id: str, order: Blob) -> None:
    """Start the process that is to drive a job. Unless `confirm` follows, it is killed when this session ends."""
    fits, resources, worker = _fits(session), session.resources, session.resources.worker
    try:
        _check_room(session)
    except Failed:
        await asyncio.sleep(_ENDING_SECONDS)
        _check_room(session)
    file = Shard(worker.local_directory, resources.disk)
    try:
        await file.append(pack((worker.scheduler.address, worker.security, order)))
        fits.drivers[job_id] = DriverProcess(
            file.file, worker.local_directory, session.terms.stall_timeout, resources.clock
        )
    finally:
        file.close()
    fits.unconfirmed.add(job_id)
    session.at_end.callback(fits.kill_unless_confirmed, job_id)


async def confirm(session: Session, job_id: str) -> None:
    """Let a job outlast the session that started it."""
    _fits(session).unconfirmed.discard(job_id)


async def ending(session: Session, job_id: str) -> Ending | None:
    """Return None while the job's driving process lives."""
    if job_id in (fits := _fits(session)).drivers:
        return None
    kept = fits.outcomes.kept.get(job_id)
    return Ending(kept.size_bytes if kept else None, fits.outcomes.why_gone(job_id), dict(fits.deaths).get(job_id))


async def read(session: Session, job_id: str, offset: int) -> Blob | None:
    """Return the next piece of what is kept of a job, or None if that has just been dropped."""
    if (kept := _fits(session).outcomes.kept.get(job_id)) is None:
        return None
    size = min(kept.size_bytes - offset, _PIECE_BYTES)
    return await asyncio.wrap_future(session.resources.disk.submit(read_blob, kept.descriptor, offset, size))


async def mark_collected(session: Session, job_id: str) -> None:
    """Stop keeping the worker from being retired for a job's sake. Its outcome stays."""
    if (kept := _fits(session).outcomes.kept.get(job_id)) is not None:
        kept.is_awaited = False
        session.on_change()
