"""The memory that this process may use, under SLURM, Kubernetes or systemd too."""

from contextlib import suppress
from pathlib import Path

import psutil


def free_bytes() -> int:
    """Return how much more memory this process can take."""
    return int(min(psutil.virtual_memory().available, host_bytes() - psutil.Process().memory_info().rss))


def host_bytes(root: str = "/") -> int:
    """Return the least of the host's memory and the limit of each cgroup that contains this process.

    Dask reads only the top cgroup, which misses a SLURM job's. This function is sent to the scheduler, so it must use
    nothing else of dtrain's.
    """
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int(Path(root, "sys/fs/cgroup", mount, folder, name).read_text()))
    return int(min(limits))
