"""The cluster that a soak test runs on, whether its own or the user's, and the check that nothing is left there."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
from distributed import Client

from dtrain.core.wire import pack
from dtrain.errors import LeakDetected, listing
from dtrain.limits import Limits
from dtrain.soaking.chaos import OwnCluster
from dtrain.soaking.iteration import Workload
from dtrain.soaking.meter import Meter
from dtrain.system import gpu
from dtrain.trainer import Trainer

_CLEAN_UP_SECONDS = 5


class Bench:
    def __init__(self, stack: ExitStack, workload: Workload, *, own: bool, most_stall_seconds: float) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dtrain-soak-")))
        connection = dict(workload.connection)
        on_gpu = gpu.wanted(connection.get("device"))
        self.own = OwnCluster(self.folder, connection.get("workers"), on_gpu) if own else None
        if self.own is not None:
            stack.enter_context(self.own.launcher).start_scheduler()
            connection |= {"scheduler_file": self.own.launcher.scheduler_file, "workers": None}
        limits = connection.get("limits") or Limits()
        connection["limits"] = replace(limits, stall_timeout=min(limits.stall_timeout, most_stall_seconds))
        self.observer = observer = stack.enter_context(Trainer(**connection))
        if isinstance(connection.get("client"), Client) or hasattr(connection.get("client"), "scheduler_address"):
            connection |= {"client": observer.client.scheduler.address, "security": observer.client.security}
        self.meter = Meter(observer.cluster)
        self.workload = replace(workload, connection=connection)
        self.heal()

    def workload_file(self) -> Path:
        """Return a file from which another process can load the workload."""
        if not (path := self.folder / "workload").exists():
            path.write_bytes(pack(self.workload).data)
        return path

    def fault(
        self, within_seconds: float, client: Callable[[], psutil.Process] | None = None
    ) -> AbstractContextManager[list[str]]:
        assert self.own is not None
        return self.own.fault(within_seconds, client)

    def heal(self) -> None:
        if self.own is not None:
            self.own.heal(self.meter.workers)

    def check_nothing_left(self, index: int) -> None:
        """Raise if the soak's own cluster still holds anything. On any other, that may be someone else's."""
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        while self.own is not None and not self.workload.stock and (held := self.meter.held()):
            if time.monotonic() > deadline:
                raise LeakDetected(f"Iteration {index} left {listing(held)} on the cluster.")
            time.sleep(0.05)
