"""The memory that this process may use, under SLURM, Kubernetes or systemd too."""


def host_bytes(root: str = "/") -> int:
    """The least of the host's memory and the limit of each cgroup that contains this process.

    Dask reads only the top cgroup, which misses a SLURM job's. This function imports what it
    needs and names nothing outside itself, so that it can be sent to a scheduler without dtrain.
    """
    from contextlib import suppress
    from pathlib import Path

    import psutil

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
