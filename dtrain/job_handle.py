"""The handle through which users follow, cancel and collect a job, whoever started it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dtrain.errors import InputError
from dtrain.job import jobs
from dtrain.job.cluster import Cluster
from dtrain.limits import seconds
from dtrain.net.ledger import UNDER_WAY
from dtrain.report import tables
from dtrain.report.facts import JobInfo
from dtrain.report.notebook import usual_display

if TYPE_CHECKING:
    from dtrain.estimators import Estimator


class Job:
    """A fit, prediction or placement that the cluster knows of. Made by a Trainer's `submit`, `job` and `jobs`."""

    def __init__(self, cluster: Cluster, info: JobInfo) -> None:
        self.id = info.id
        self._cluster, self._info = cluster, info

    @property
    def info(self) -> JobInfo:
        """Who started the job, on what, and how it stands. The scheduler is asked again until the job has ended."""
        if self._info.status in UNDER_WAY:
            self._info = jobs.find(self._cluster, self.id)
        return self._info

    @property
    def status(self) -> str:
        """One of "queued", "running" and "ok", or the name of the error's class."""
        return self.info.status

    def result(self, timeout: float | str | None = None) -> Estimator:
        """Wait for a detached fit, and return its fitted estimator, or raise its error with its checkpoint and report.

        Past `timeout` this raises the built-in `TimeoutError`. Neither that nor Ctrl-C stops the job.
        """
        from dtrain.estimators import from_recipe
        from dtrain.job import collect

        if not self._info.detached:
            raise InputError(
                f"Job {self.id} isn't detached, so its result goes only to its own caller.\n"
                "Start a fit with Trainer.submit to collect it from elsewhere."
            )
        timeout_seconds = None if timeout is None else 0 if timeout == 0 else seconds("timeout", timeout)
        result = collect.wait(self._cluster, self.id, usual_display(), timeout_seconds)
        assert result is not None
        return from_recipe(result.estimator, result.fitted)

    def cancel(self) -> None:
        """Stop the job, unless it has ended, and wait until it has. Its caller gets `Cancelled`."""
        self._info = jobs.cancel(self._cluster, self.id)

    def __repr__(self) -> str:
        info = self._info
        return f"<Job {self.id}: {info.kind}{f' {info.name!r}' * bool(info.name)} of {info.user!r}, {info.status}>"

    def _repr_html_(self) -> str:
        from dtrain.report.page import card

        return card(f"Job {self.id}", tables.job_facts(self._info))
