"""The scheduler's record of dtrain's jobs: those that are under way, and the latest that have ended.

It travels as source with the monitor, so it may import only the standard library. Every release of dtrain on a cluster
shares the one ledger, so a record is JSON, and a change to this class needs a new `NAME`.

A detached fit has two drivers in turn. The second one's records have `driven_at`, and once one of those has come the
submitter's no longer count.
"""

from __future__ import annotations

import json
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

NAME = "dtrain ledger 2"
REMEMBERED_JOBS = 1000
UNDER_WAY = ("queued", "running")
_BUCKET_SECONDS = (0.1, 1, 10, 60, 600, 3600, float("inf"))


@dataclass
class _Live:
    record: dict[str, Any]
    began_at: float
    heard_at: float = 0
    stall_timeout: float = 0
    cancelled_by: str | None = None
    connections: int = 1  # two while a detached fit is handed over


class Ledger:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._live: dict[str, _Live] = {}
        self._ended: deque[tuple[str, str]] = deque(maxlen=REMEMBERED_JOBS)  # each job's id and JSON
        # Their results are collected by id, so these stay known however many other jobs follow.
        self._ended_detached: deque[tuple[str, str]] = deque(maxlen=REMEMBERED_JOBS)
        self._endings, self._ended_within = Counter[str](), Counter[float]()  # by status; by bucket of seconds
        self._total_seconds = 0.0
        self.teardown: Callable[[], None] = lambda: None  # Dask calls this when the scheduler closes

    def update(self, record: dict[str, Any], stall_timeout: float) -> None:
        """Take a job's record from its driver, which sends the next within `stall_timeout`."""
        if record["id"] not in self._live and self.records(record["id"]):
            return  # a detached fit's other driver has ended it
        job = self._live.setdefault(record["id"], _Live(record, self._now()))
        if job.record["driven_at"] and not record["driven_at"]:
            return
        job.connections += record["driven_at"] != job.record["driven_at"]
        job.record, job.heard_at, job.stall_timeout = record, self._now(), stall_timeout
        if record["status"] not in UNDER_WAY:
            self._end(record["id"])

    def abandon(self, job_id: str) -> None:
        """Note that one of a job's drivers has hung up. If that was the last, end the job."""
        if (job := self._live.get(job_id)) is None:
            return
        job.connections -= 1
        if job.connections:
            return
        if not (worker := job.record["driven_at"]):
            message = "Its client went away: it was killed, or lost its connection to the scheduler."
            job.record |= {"status": "Cancelled", "message": message}
        elif (shown := self._shown(job))["status"] in UNDER_WAY:
            message = f"The worker at {worker}, which drove it, was lost, or the driving process there was killed."
            job.record |= {"status": "WorkerLost", "message": message}
        else:  # the worker has killed a driver that was frozen
            job.record = shown
        self._end(job_id)

    def cancel(self, job_id: str, who: str) -> None:
        """Mark a job that is under way, for its driver to stop."""
        if (job := self._live.get(job_id)) is not None:
            job.cancelled_by = job.cancelled_by or who

    def cancelled_by(self, job_id: str | None) -> str | None:
        return self._live[job_id].cancelled_by if job_id in self._live else None

    def records(self, job_id: str | None = None) -> list[str]:
        """Return the JSON of one job or of all: those that have ended in that order, and then the rest."""
        live = [(key, self._text(job)) for key, job in self._live.items() if job_id in (None, key)]
        found = [text for key, text in [*self._ended, *live] if job_id in (None, key)]
        return found or [text for key, text in self._ended_detached if key == job_id]

    def metrics(self, core: ModuleType) -> Iterator[Any]:
        """Yield Prometheus's families, given `prometheus_client.core`."""
        ended = core.CounterMetricFamily("dtrain_jobs", "Jobs that have ended", labels=["status"])
        for status, count in self._endings.items():
            ended.add_metric([status], count)
        yield ended
        live = Counter(self._shown(job)["status"] for job in self._live.values())
        for status in UNDER_WAY:
            yield core.GaugeMetricFamily(f"dtrain_jobs_{status}", f"Jobs that are {status}", live[status])
        buckets = [(str(float(most)).replace("inf", "+Inf"), self._ended_within[most]) for most in _BUCKET_SECONDS]
        yield core.HistogramMetricFamily("dtrain_job_seconds", "How long jobs took", buckets, self._total_seconds)

    def _text(self, job: _Live) -> str:
        return json.dumps(self._shown(job), separators=(",", ":"))

    def _shown(self, job: _Live) -> dict[str, Any]:
        record = job.record | {"seconds": round(self._now() - job.began_at, 3)}
        if (silence := self._now() - job.heard_at) > job.stall_timeout and record["status"] in UNDER_WAY:
            driver = f"driver at {record['driven_at']}" if record["driven_at"] else "client"
            message = f"Its {driver} has sent nothing for {silence:.0f} s, so it is suspended or cut off."
            record |= {"status": "FitStalled", "message": message}
        return record

    def _end(self, job_id: str) -> None:
        job = self._live.pop(job_id)
        self._ended.append((job_id, self._text(job)))
        if job.record["driven_at"]:
            self._ended_detached.append(self._ended[-1])
        self._total_seconds += (seconds := self._now() - job.began_at)
        self._endings[job.record["status"]] += 1
        self._ended_within.update(most for most in _BUCKET_SECONDS if seconds <= most)
        # Under "distributed", so that it is printed; not under its "scheduler", whose lines are also kept in memory.
        logging.getLogger("distributed.dtrain").info(
            "Job %(id)s (%(kind)s %(name)r of %(user)r on %(host)r) ended: %(status)s", job.record
        )
