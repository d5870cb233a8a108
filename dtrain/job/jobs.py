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
from dtrain.report import tables
from dtrain.report.facts import JobInfo

_POLL_SECONDS = 0.05


class Job:
    """A fit, prediction or placement that the cluster knows of. Made by `Trainer.job` and `Trainer.jobs`."""

    def __init__(self, cluster: Cluster, info: JobInfo) -> None:
        self.id = info.id
        self._cluster, self._info = cluster, info

    @property
    def info(self) -> JobInfo:
        """Who started the job, on what, and how it stands. The scheduler is asked again until the job has ended."""
        if self._info.status in UNDER_WAY:
            self._info = find(self._cluster, self.id)
        return self._info

    @property
    def status(self) -> str:
        """One of "queued", "running" and "ok", or the name of the error's class."""
        return self.info.status

    def cancel(self) -> None:
        """Stop the job, unless it has ended, and wait until it has. Its caller gets `Cancelled`."""
        self._info = drive(_lenient(self._cluster), partial(_cancel, job_id=self.id))

    def __repr__(self) -> str:
        info = self._info
        return f"<Job {self.id}: {info.kind}{f' {info.name!r}' * bool(info.name)} of {info.user!r}, {info.status}>"

    def _repr_html_(self) -> str:
        from dtrain.report.page import card

        return card(f"Job {self.id}", tables.job_facts(self._info))


def listed(cluster: Cluster) -> list[JobInfo]:
    """Return the jobs that have ended, in that order, and then those that are under way."""
    return drive(_lenient(cluster), partial(_look, job_id=None))


def find(cluster: Cluster, job_id: str) -> JobInfo:
    return drive(_lenient(cluster), partial(_one, job_id=job_id.strip().lower()))


def _lenient(cluster: Cluster) -> Cluster:
    """A swollen scheduler is just when people need to see and stop its jobs."""
    return replace(cluster, limits=replace(cluster.limits, scheduler_memory=UNLIMITED_BYTES))


async def _look(driver: Driver, job_id: str | None) -> list[JobInfo]:
    await driver.scheduler()
    return [JobInfo.from_json(text) for text in await driver.monitor.records(job_id)]


async def _one(driver: Driver, job_id: str) -> JobInfo:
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
        while (info := await _one(driver, job_id)).status in UNDER_WAY:
            if driver.clock.now() > deadline:
                raise FitStalled(
                    f"The client of job {job_id}, on {info.host}, hasn't stopped it within {limit:g} s.\n"
                    "It is suspended or cut off. The workers drop the job once its own stall limit has passed."
                )
            await asyncio.sleep(_POLL_SECONDS)
    return info
