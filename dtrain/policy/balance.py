"""Sharing rows out between workers."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from dtrain.net.messages import WorkerInfo


class Described(Protocol):
    @property
    def info(self) -> WorkerInfo: ...


W = TypeVar("W", bound=Described)


class Balance(Generic[W]):
    """Gives each worker rows in proportion to its threads or its memory, whichever is scarcer.

    Which rows end up together depends only on the workers' sizes. Their order, which follows the load, only
    says which of two equal workers gets which rows. So a seed gives the same model however busy the cluster is.
    """

    def __init__(self, workers: Sequence[W]) -> None:
        threads = max(each.info.threads for each in workers)
        memory = max(each.info.budget_bytes for each in workers)
        capacity = {each: min(each.info.threads / threads, each.info.budget_bytes / memory) for each in workers}
        total = math.fsum(capacity.values())
        self.shares = {each: capacity[each] / total for each in sorted(workers, key=lambda each: -capacity[each])}
        self._loads: Counter[W] = Counter()
        self._homes: dict[int, W] = {}

    def choose(self, rows: int, bucket: int | None = None) -> W:
        """Pick the worker for the next rows. A bucket of query groups always goes to the same one."""
        if bucket in self._homes:
            worker = self._homes[bucket]
        else:
            worker = min(self.shares, key=lambda each: (self._loads[each] + rows) / self.shares[each])
        if bucket is not None:
            self._homes[bucket] = worker
        self._loads[worker] += rows
        return worker
