"""Runs Dask's own scheduler and workers as processes on this host, and records which processes they are."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from dtrain.cluster import credentials
from dtrain.errors import ClusterUnavailable, InputError
from dtrain.system.atomic import check_writable, replacing
from dtrain.system.orphans import die_with_parent

DASK_WORKER = (sys.executable, "-m", "distributed.cli.dask_worker")
CUDA_WORKER = (sys.executable, "-m", "dask_cuda.cli")
_START_SECONDS, _STOP_SECONDS = 60, 5
# Dask always opens an HTTP port, which TLS doesn't guard. It is put on loopback, with nothing to serve.
_NO_PAGES = {f"DASK_DISTRIBUTED__{role}__HTTP__ROUTES": "[]" for role in ("SCHEDULER", "WORKER")}
# Dask keeps about 20 KiB of each client that has left, by default for an hour.
_FORGET_SOON = {"DASK_DISTRIBUTED__SCHEDULER__EVENTS_CLEANUP_DELAY": "10s"}
_NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Launcher:
    """Starts and stops this host's processes of one cluster.

    With `detach`, they outlive this process, and a later Launcher on the same scheduler file can stop them.
    """

    def __init__(self, scheduler_file: str | os.PathLike[str], *, detach: bool = False) -> None:
        self.scheduler_file = Path(scheduler_file).expanduser().absolute()
        self.folder = credentials.folder_of(scheduler_file)
        self._detach = detach
        self._record = self.folder / f"processes-{socket.gethostname()}.json"  # the folder may be shared
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    @property
    def running(self) -> dict[str, psutil.Process]:
        """The recorded processes that are alive, by name. Start times are compared too, since pids are reused."""
        found = {}
        for name, (pid, started) in (json.loads(self._record.read_text()) if self._record.exists() else {}).items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                    found[name] = process
        return found

    def start_scheduler(
        self, host: str = "127.0.0.1", port: int = 0, *, tls: bool = True, dashboard: str | None = None
    ) -> None:
        """Start the scheduler. It serves Dask's dashboard and other pages only if given a `dashboard` address."""
        self._make_folder()
        self.scheduler_file.unlink(missing_ok=True)
        if tls:
            credentials.generate(self.folder)
        arguments = ["--host", host, "--port", str(port), *self._common_arguments(tls)]
        arguments += _NO_DASHBOARD if dashboard is None else ["--dashboard-address", dashboard]
        environment = _FORGET_SOON | (_NO_PAGES if dashboard is None else {})
        self._spawn("scheduler", [sys.executable, "-m", "distributed.cli.dask_scheduler", *arguments], environment)

        def announced() -> bool:
            with suppress(ClusterUnavailable):
                return bool(credentials.read_address(self.scheduler_file))
            return False

        self.wait_for(announced, ["scheduler"])

    def start_worker(
        self,
        name: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        command: Sequence[str] = DASK_WORKER,
    ) -> psutil.Process:
        address = credentials.read_address(self.scheduler_file)
        self._make_folder()
        common = ["--death-timeout", "60", *_NO_DASHBOARD, *self._common_arguments(address.startswith("tls://"))]
        return self._spawn(name, [*command, "--name", name, *common, *arguments], {**_NO_PAGES, **(environment or {})})

    def dashboard_port(self) -> int:
        """Return the port of the scheduler's pages. Dask takes any free one if the one asked for is in use."""
        return int(json.loads(self.scheduler_file.read_bytes())["services"]["dashboard"])

    def _make_folder(self) -> None:
        check_writable(self.scheduler_file)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if self.folder.stat().st_uid != os.getuid():
            raise InputError(f"{self.folder} belongs to another user, who could then run code on the cluster.")
        self.folder.chmod(0o700)

    def _common_arguments(self, tls: bool) -> list[str]:
        certificate, key = str(self.folder / credentials.CERTIFICATE), str(self.folder / credentials.KEY)
        secure = ["--protocol", "tls", "--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key]
        return ["--scheduler-file", str(self.scheduler_file), *(secure if tls else [])]

    def _spawn(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> psutil.Process:
        with self.log(name).open("ab") as log:
            child = subprocess.Popen(
                command,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=None if self._detach else die_with_parent,
            )
        self._children[name] = child
        process = psutil.Process(child.pid)
        record = {key: (each.pid, each.create_time()) for key, each in (self.running | {name: process}).items()}
        with replacing(self._record) as draft:
            draft.write_text(json.dumps(record))
        return process

    def crashed(self, name: str) -> bool:
        """Wait for a process that this Launcher started, and return whether it failed. SIGTERM is no failure."""
        return self._children[name].wait() not in (0, -signal.SIGTERM, 128 + signal.SIGTERM)

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def wait_for(self, ready: Callable[[], bool], names: Sequence[str]) -> None:
        """Wait until `ready` returns True. Raise if one of the named processes dies, or time runs out."""
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            dead = [name for name in names if name not in self.running]
            if dead or time.monotonic() > deadline:
                name = (dead or names)[0]
                last = self.log(name).read_text(errors="replace").strip().splitlines()[-3:]
                raise ClusterUnavailable(f"{name} didn't start. The end of {self.log(name)}:\n" + "\n".join(last))
            time.sleep(0.05)

    def stop(self, names: Sequence[str] | None = None, *, gently: bool = True) -> list[str]:
        """End the named processes, or all, with their descendants. Returns the names of those that ran."""
        running = {name: process for name, process in self.running.items() if names is None or name in names}
        for stage in ([name for name in running if name != "scheduler"], ["scheduler"]):
            family = []
            for process in (running[name] for name in stage if name in running):
                with suppress(psutil.Error):
                    family += [process, *process.children(recursive=True)]
                    process.terminate() if gently else process.kill()
            for process in _await_exit(family, _STOP_SECONDS * gently):
                with suppress(psutil.Error):
                    process.kill()
            _await_exit(family, _STOP_SECONDS)
        for child in self._children.values():
            child.poll()
        if "scheduler" in running:
            self.scheduler_file.unlink(missing_ok=True)
        if names is None:
            self._record.unlink(missing_ok=True)
        return list(running)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(gently=False)


def _await_exit(processes: list[psutil.Process], seconds: float) -> list[psutil.Process]:
    """Wait for processes to exit, and return those still alive. `psutil.wait_procs` would wait for zombies too."""

    def alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while (processes := [p for p in processes if alive(p)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return processes
