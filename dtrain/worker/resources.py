"""What all sessions on one worker share: its store, its ranks and the measurements of its process."""

from __future__ import annotations

import math
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any

import dask
import psutil
from dask.system import CPU_COUNT
from distributed import Worker
from distributed.comm import get_address_host

from dtrain.limits import port_range, seconds, size
from dtrain.net import worker_side
from dtrain.net.messages import QueueEntry, Sample, WorkerInfo
from dtrain.system import gpu, machine
from dtrain.system.activity import Activity, Clock
from dtrain.system.cgroup import host_bytes
from dtrain.worker.rank_process import RankProcess
from dtrain.worker.reservations import Reservations
from dtrain.worker.shard import Shard
from dtrain.worker.store import Store

SAFE_SHARE = 0.9  # of a worker's own limit; its nanny kills it at 0.95


class Resources:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.clock = worker, Clock()
        self.max_job_seconds = _ceiling("dtrain.max-job-time", seconds)
        self.max_job_bytes = _ceiling("dtrain.max-job-memory", size)
        self.disk = ThreadPoolExecutor(1, thread_name_prefix="dtrain-disk")
        self.store = Store(partial(Shard, worker.local_directory, self.disk), self.clock)
        start_rank = partial(RankProcess, worker.local_directory, self.clock)
        self.reservations = Reservations(start_rank, self.store.keys, self._room_bytes, self.clock)
        self.history: deque[tuple[int, int]] = deque(maxlen=200)
        self.activity = Activity(0.15, self.clock.now())  # an idle Dask worker uses a few percent
        self.host_bytes = host_bytes()
        self.gpu = next(iter(gpu.visible()), None)
        self.in_client = worker.address.startswith("inproc://")
        self.drivers_bytes: Callable[[], int] = int  # the RSS of the processes that drive detached fits
        self._machine = machine.identity()
        self._process = psutil.Process()

    def rss_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def budget_bytes(self, asked: int | None = None) -> int:
        """Return the limit on the worker and its ranks together: the one asked for, or else the worker's own."""
        return min(asked or worker_side.memory_limit_bytes(self.worker) or self.host_bytes, self.host_bytes)

    def used_bytes(self) -> int:
        """Return what counts against the budget apart from the ranks."""
        return self.rss_bytes() + self.drivers_bytes()

    def _room_bytes(self) -> int:
        return self.budget_bytes() - self.used_bytes()

    def note_cpu_use(self) -> None:
        self.activity.note(self.clock.now(), sum(self._process.cpu_times()[:2]))

    def is_short_of_memory(self) -> bool:
        host, used = psutil.virtual_memory(), self.used_bytes() + self.reservations.own_bytes()
        return bool(used > SAFE_SHARE * self.budget_bytes() or host.available < 0.05 * host.total)

    def metrics(self, core: ModuleType) -> Iterator[Any]:
        """Yield Prometheus's families, given `prometheus_client.core`."""
        yield core.GaugeMetricFamily("dtrain_rank_rss_bytes", "RSS of the ranks", self.reservations.rss_bytes())
        yield core.GaugeMetricFamily("dtrain_shard_bytes", "Rows on the scratch disk", self.store.size_bytes())

    def describe(self, budget_bytes: int, sample: Sample, queue: tuple[QueueEntry, ...]) -> WorkerInfo:
        worker, spares = self.worker, self.reservations.spares.ranks
        return WorkerInfo(
            name=str(worker.name),
            address=worker.contact_address or worker.address,
            host="127.0.0.1" if self.in_client else get_address_host(worker.address),
            threads=worker_side.threads(worker),
            budget_bytes=budget_bytes,
            at_ceiling=budget_bytes == self.max_job_bytes,
            used_bytes=sample.worker_rss_bytes,
            scratch=worker.local_directory,
            scratch_free_bytes=shutil.disk_usage(worker.local_directory).free,
            status=worker.status.name,
            gpu=self.gpu,
            rank_ports=port_range("dtrain.rank-ports", dask.config.get("dtrain.rank-ports", None)),
            queue=queue,
            load=self.reservations.load,
            reserved_share=self.reservations.reserved_share(),
            warm=bool(spares),
            cached=frozenset().union(*(rank.holds for rank in spares)),
            ranks_rss_bytes=self.reservations.rss_bytes(),
            machine=self._machine,
            cores=CPU_COUNT,
            host_bytes=self.host_bytes,
            in_client=self.in_client,
            history=tuple(self.history),
            sample=sample,
        )


def _ceiling(key: str, parse: Callable[[str, Any], float]) -> float:
    """Return a limit on every job from Dask's configuration, or infinity."""
    return math.inf if (value := dask.config.get(key, None)) is None else parse(key, value)
