"""The Dask tasks through which the scheduler, its dashboard and an adaptive cluster see jobs and placed data.

Dask counts a worker as busy only while it has a task. These tasks do no work, and no work waits for them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import dask
import distributed
from dask.task_spec import Task

from dtrain.job.cluster import Cluster
from dtrain.net import client_side
from dtrain.net.scheduler_side import SPAN
from dtrain.worker.dask_tasks import hold_worker, task

RESTART = "scheduler-restart"  # Dask's reason for cancelling every future
_PRIORITY = 1000  # each needs a thread only for an instant


class Presence:
    """The futures of one attempt at a job. All are given up at its end, unless they are kept."""

    def __init__(self, cluster: Cluster, kind: str | None, session: str) -> None:
        """A `kind` such as "fit" names the tasks. A job that only asks questions has none, and no tasks."""
        self._cluster, self._kind, self._session = cluster, kind, session
        self._futures: dict[Any, distributed.Future] = {}
        self._kept: set[Any] = set()
        self._homes: set[str | None] = set()

    def occupy(self, addresses: Iterable[str | None]) -> None:
        """Put a task on each of these workers. One for None waits for any, so an adaptive cluster starts one."""
        if self._kind and (new := [address for address in addresses if address not in self._homes]):
            keys = [(f"dtrain-{self._kind}-{self._session}", len(self._homes) + n) for n in range(len(new))]
            self._homes.update(new)
            self.own(_submit(self._cluster, dict(zip(keys, new, strict=True)), self._session, may_move=False))

    def own(self, futures: Iterable[distributed.Future]) -> None:
        self._futures |= {future.key: future for future in futures}

    def keep(self, futures: Iterable[distributed.Future]) -> None:
        """Leave futures to whoever else holds them."""
        self._kept.update(future.key for future in futures)

    def release_when_sent(self, scattering: Future[Any]) -> None:
        """Give up the futures that a scatter returns, unless they are kept, even if it outlasts the job."""
        kept = self._kept

        def release(done: Future[Any]) -> None:
            for key, future in done.result().items() if isinstance(done.result(), dict) else ():
                if key not in kept:
                    future.release()

        scattering.add_done_callback(release)

    def cancellation(self) -> str | None:
        """Return Dask's words if someone has cancelled one of the job's own tasks.

        A restart of the cluster cancels them too, but that is reported as the loss of the workers.
        """
        name = f"dtrain-{self._kind}-{self._session}"
        errors = [client_side.cancellation(future) for key, future in self._futures.items() if key[0] == name]
        return next((error.reason for error in errors if error and error.reason != RESTART), None)

    def release(self) -> list[Any]:
        """Give up the futures, which makes Dask cancel what nothing else needs. Returns their keys."""
        futures = {key: future for key, future in self._futures.items() if key not in self._kept}
        self._futures = {}
        for future in futures.values():
            future.release()
        return list(futures)


def hold_for_data(cluster: Cluster, shard: str, addresses: Sequence[str]) -> None:
    """Put a task on each worker that has a dataset. It ends when the worker's store says so, with no client there."""
    if addresses:
        homes = {(f"dtrain-data-{shard}", address): address for address in addresses}
        # A task that was tied to a worker would wait for ever once that had gone.
        distributed.fire_and_forget(_submit(cluster, homes, shard, may_move=True))


def submit_urgent(cluster: Cluster, task: Task) -> distributed.Future:
    """Submit a task that needs a thread only for an instant, ahead of those that wait."""
    with in_own_span(), dask.annotate(priority=_PRIORITY):
        return cluster.client.get({task.key: task}, task.key, sync=False)


def in_own_span() -> AbstractContextManager[Any]:
    """File the tasks that this thread submits under dtrain's one span, unless the user has opened another."""
    span: AbstractContextManager[Any] = dask.annotate(span=dask.get_annotations().get("span", SPAN))
    return span


def _submit(cluster: Cluster, homes: dict[Any, Any], reason: str, *, may_move: bool) -> list[distributed.Future]:
    if cluster.client.status != "running":
        return []  # the driver is about to notice
    graph = {key: task(key, hold_worker, home, reason) for key, home in homes.items()}
    places = {"workers": homes.get, "allow_other_workers": may_move} if all(homes.values()) else {}
    with in_own_span(), dask.annotate(priority=_PRIORITY, **places):
        return list(cluster.client.get(graph, list(graph), sync=False))
