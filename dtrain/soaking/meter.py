"""Measuring every process of a cluster from outside the engine under test."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from dtrain.errors import ClusterUnavailable
from dtrain.job.cluster import Cluster
from dtrain.net import worker_side
from dtrain.report.facts import Usage
from dtrain.system import gpu


def _probes() -> tuple[Callable[..., Any], ...]:
    """Return the probes. They are nested functions, so that they travel by value to a scheduler without dtrain."""

    def usage(children: bool = False, pid: int | None = None) -> list[tuple[int, ...]]:
        import contextlib

        import psutil

        found: list[tuple[int, ...]] = []
        for process in [psutil.Process(pid), *(psutil.Process().children() if children else [])]:
            with contextlib.suppress(psutil.Error):
                if not found or "dtrain.rank" in process.cmdline():
                    found.append((process.pid, process.memory_info().rss, process.num_threads(), process.num_fds()))
        return found

    def state(dask_scheduler: Any) -> tuple[dict[str, str], list[str], list[tuple[int, ...]]]:
        names = {address: str(worker.name) for address, worker in dask_scheduler.workers.items()}
        return names, [*map(str, dask_scheduler.tasks)], usage()

    return usage, state


_usage, _state = _probes()


def _gpu_bytes() -> int | None:
    return next((device.used_bytes() for device in gpu.visible()), None)


def _held_by_worker(dask_worker: Any) -> list[str]:
    if (supervisor := worker_side.supervisor(dask_worker)) is None:
        return []
    shards = supervisor.resources.store.keys()
    return [*(f"session {key}" for key in supervisor.sessions), *(f"shard {key}" for key in shards)]


def usage_of(pid: int) -> Usage:
    """Measure a process on this host."""
    return Usage(*_usage(pid=pid)[0])


class Meter:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def _ask(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        try:
            return self._cluster.on_client_loop(partial(method, *args, **options)).result(
                self._cluster.limits.stall_timeout + 5
            )
        except (OSError, AttributeError) as error:
            raise ClusterUnavailable(f"The soak can't measure the cluster any more: {error!r}") from None

    def workers(self) -> set[str]:
        return set(self._ask(self._cluster.client.run_on_scheduler, _state)[0].values())

    def held(self) -> list[str]:
        """Name the scheduler's tasks, and the workers' sessions and shards."""
        client = self._cluster.client
        tasks = self._ask(client.run_on_scheduler, _state)[1]
        return [*tasks, *(item for items in self._ask(client.run, _held_by_worker).values() for item in items)]

    def take(self) -> dict[str, Usage]:
        client = self._cluster.client
        names, _, scheduler = self._ask(client.run_on_scheduler, _state)
        found = {"client": _usage()[0], "scheduler": scheduler[0]}
        answers = self._ask(client.run, _usage, True, workers=list(names), on_error="ignore")
        for address in sorted(answers, key=names.get):
            found |= {
                f"{kind} {names[address]}": each
                for kind, each in zip(("worker", "rank"), answers[address], strict=False)
            }
        for address, used in self._ask(client.run, _gpu_bytes, workers=list(names), on_error="ignore").items():
            found |= {} if used is None else {f"gpu {names[address]}": (0, used, 0, 0)}
        return {process: Usage(*usage) for process, usage in found.items()}
