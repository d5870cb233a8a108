"""Starting a cluster, or adding this host to one, with settings that suit XGBoost."""

from __future__ import annotations

import itertools
import re
import socket
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from dask.system import CPU_COUNT
from distributed.comm import get_address_host
from distributed.utils import get_ip, get_ip_interface

from dtrain.cluster import connect, credentials
from dtrain.cluster.launch import CUDA_WORKER, DASK_WORKER, Launcher
from dtrain.errors import ClusterUnavailable, InputError
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.limits import Limits, port_range, seconds, size
from dtrain.system import gpu
from dtrain.system.cgroup import host_bytes
from dtrain.system.scratch import unfit

_WORKERS_SHARE = 0.9  # of the host's memory; the rest is for nannies, a scheduler and a client
_FEWEST_PORTS = 100  # a worker and its nanny take one each, and each fit two more, for a minute


@dataclass(frozen=True)
class Workers:
    """The workers to start on this host. By default there is one, with all its cores, or one for each GPU."""

    count: int | None = None
    threads: int | None = None
    memory: str | None = None
    scratch: str | None = None
    gpus: bool = False
    host: str | None = None
    interface: str | None = None
    ports: str | None = None
    max_job_time: str | None = None
    max_job_memory: str | None = None

    def address(self) -> str | None:
        if self.host and self.interface:
            raise InputError("Pass --host or --interface, not both.")
        try:
            return str(get_ip_interface(self.interface)) if self.interface else self.host
        except ValueError as error:
            raise InputError(str(error)) from None

    def settings(self) -> list[tuple[list[str], dict[str, str]]]:
        """Return each worker's arguments and environment."""
        devices = gpu.visible() if self.gpus else []
        if self.gpus and not (devices and find_spec("dask_cuda")):
            raise ClusterUnavailable(f"This host has no GPU that dtrain can see.\n{gpu.INSTALL}")
        count = (len(devices) or 1) if self.count is None else self.count
        if self.gpus and count > len(devices):
            raise InputError(f"Each of {count} workers needs a GPU, but this host has {len(devices)}.")
        common = ["--nthreads", str(self.threads or max(CPU_COUNT // max(count, 1), 1))]
        memory = size("memory", self.memory or int(_WORKERS_SHARE * host_bytes() / max(count, 1)))
        common += ["--memory-limit", str(memory), "--local-directory", self._scratch()]
        common += ["--host", host] if (host := self.address()) else []
        ports, found = port_range("ports", self.ports), []
        if 0 < len(ports) < _FEWEST_PORTS * count:
            raise InputError(f"ports is {self.ports}, but each of the {count} workers needs {_FEWEST_PORTS} or more.")
        for number in range(count):
            arguments = list(common)
            environment = self._ceilings() | ({"CUDA_VISIBLE_DEVICES": devices[number].uuid} if devices else {})
            if own := ports[len(ports) * number // count : len(ports) * (number + 1) // count]:
                arguments += ["--worker-port", str(own[0]), *([] if devices else ["--nanny-port", str(own[1])])]
                environment["DASK_DTRAIN__RANK_PORTS"] = f"{own[2]}:{own[-1]}"
            found.append((arguments, environment))
        return found

    def _ceilings(self) -> dict[str, str]:
        found = {}
        if self.max_job_time is not None:
            found["DASK_DTRAIN__MAX_JOB_TIME"] = str(seconds("max-job-time", self.max_job_time))
        if self.max_job_memory is not None:
            found["DASK_DTRAIN__MAX_JOB_MEMORY"] = str(size("max-job-memory", self.max_job_memory))
        return found

    def _scratch(self) -> str:
        """Return the scratch folder. The default avoids a /tmp in RAM, where shards would save no memory."""
        if self.scratch is not None:
            try:
                (folder := Path(self.scratch).expanduser().absolute()).mkdir(0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Can't make the scratch folder {self.scratch}: {error.strerror}.") from None
            return str(folder)
        usual = [tempfile.gettempdir(), "/var/tmp"]
        return next((each for each in usual if Path(each).is_dir() and not unfit(each)), usual[0])


def up(
    launcher: Launcher, workers: Workers, port: int = 0, *, tls: bool = True, dashboard: str | None = None
) -> list[str]:
    """Start a scheduler and this host's workers, on loopback unless told otherwise. Returns the workers' names."""
    workers.settings()  # raises on bad settings before anything starts
    if dashboard is not None and not re.fullmatch(r".+:\d+", dashboard):
        raise InputError(f"--dashboard-address is {dashboard!r}; it must be a host and a port, such as 127.0.0.1:8787.")
    if dashboard is not None and not find_spec("bokeh"):
        raise InputError("Dask's dashboard needs bokeh. Install dtrain's extra `dashboard`.")
    if launcher.running or (launcher.scheduler_file.exists() and _scheduler_answers(launcher)):
        raise InputError(
            f"{launcher.scheduler_file} belongs to a cluster that is running. "
            "Stop it first (dtrain cluster down), or name another --scheduler-file."
        )
    launcher.start_scheduler(workers.address() or "127.0.0.1", port, tls=tls, dashboard=dashboard)
    return join(launcher, workers)


def _scheduler_answers(launcher: Launcher) -> bool:
    try:
        address = credentials.read_address(launcher.scheduler_file)
    except ClusterUnavailable:
        raise InputError(f"{launcher.scheduler_file} isn't a scheduler file, and would be written over.") from None
    try:
        connect.knock(address)
    except OSError:
        return False
    return True


def join(launcher: Launcher, workers: Workers) -> list[str]:
    """Start this host's workers, wait until they have registered, and return their names.

    Unless they are given a host, they listen on the interface that leads to the scheduler.
    """
    scheduler_host = get_address_host(credentials.read_address(launcher.scheduler_file))
    try:  # left to itself, Dask would listen on every interface
        host = workers.address() or get_ip(scheduler_host)
    except OSError as error:
        raise ClusterUnavailable(f"There is no route to the scheduler at {scheduler_host}: {error}") from None
    settings, limits = replace(workers, host=host, interface=None).settings(), Limits()
    with ExitStack() as stack:
        client = connect.remote(stack, None, launcher.scheduler_file, None, limits.stall_timeout)

        def registered() -> set[str]:
            return set(drive(Cluster(client, limits), Driver.scheduler).workers.values())

        taken = {*registered(), *launcher.running}
        numbered = (f"{socket.gethostname().split('.')[0]}-{number}" for number in itertools.count())
        names = list(itertools.islice((name for name in numbered if name not in taken), len(settings)))
        for name, (arguments, environment) in zip(names, settings, strict=True):
            launcher.start_worker(name, arguments, environment, CUDA_WORKER if workers.gpus else DASK_WORKER)
        launcher.wait_for(lambda: set(names) <= registered(), names)
    return names
