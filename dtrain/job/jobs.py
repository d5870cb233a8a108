"""Listing and cancelling a cluster's jobs, whoever started them. Only the scheduler is asked."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial

from dtrain.errors import FitStalled, InputError
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.job.record import who
from dtrain.limits import UNLIMITED_BYTES
from dtrain.net.ledger import REMEMBERED_JOBS, UNDER_WAY
from dtrain.report.facts import JobInfo

_POLL_SECONDS = 0.05


def listed(cluster: Cluster) -> list[JobInfo]:
    """Return the jobs that have ended, in that order, and then those that are under way."""
    return drive(lenient(cluster), partial(_look, job_id=None))


def find(cluster: Cluster, job_id: str) -> JobInfo:
    return drive(lenient(cluster), partial(look_up, job_id=job_id.strip().lower()))


def cancel(cluster: Cluster, job_id: str) -> JobInfo:
    return drive(lenient(cluster), partial(_cancel, job_id=job_id))


def lenient(cluster: Cluster) -> Cluster:
    """A swollen scheduler is just when people need to see and stop its jobs."""
    return replace(cluster, limits=replace(cluster.limits, scheduler_memory=UNLIMITED_BYTES))


async def _look(driver: Driver, job_id: str | None) -> list[JobInfo]:
    await driver.scheduler()
    return [JobInfo.from_json(text) for text in await driver.monitor.records(job_id)]


async def look_up(driver: Driver, job_id: str) -> JobInfo:
    if not (found := await _look(driver, job_id)):
        raise InputError(
            f"The cluster has no job {job_id!r}. It remembers the last {REMEMBERED_JOBS:,}; `dtrain jobs` lists them."
        )
    return found[0]


async def _cancel(driver: Driver, job_id: str) -> JobInfo:
    await driver.scheduler()
    await driver.monitor.cancel(job_id, who())
    limit = driver.cluster.limits.stall_timeout
    deadline = driver.clock.now() + limit
    with driver.excused():
        while (info := await look_up(driver, job_id)).status in UNDER_WAY:
            if driver.clock.now() > deadline:
                raise FitStalled(
                    f"The driver of job {job_id}, on {info.driven_at or info.host}, hasn't stopped it in {limit:g} s.\n"
                    "It is suspended or cut off. The workers drop the job once its own stall limit has passed."
                )
            await asyncio.sleep(_POLL_SECONDS)
    return info
