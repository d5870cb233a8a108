"""The soak's own cluster, and the faults that it may therefore inject."""

from __future__ import annotations

import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dtrain.cluster.hosts import Workers
from dtrain.cluster.launch import CUDA_WORKER, DASK_WORKER, Launcher

_SIGNALS = {
    "kill": signal.SIGKILL,
    "stop": signal.SIGTERM,
    "freeze": signal.SIGSTOP,
    "crash": signal.SIGSEGV,
    "interrupt": signal.SIGINT,
}
_FAULTS = ["kill worker", "stop worker", "freeze worker", "kill rank", "crash rank", "freeze rank"]
_CLIENT_FAULTS = ["kill client", "interrupt client"]


class OwnCluster:
    """A cluster of real processes on loopback, with TLS."""

    def __init__(self, folder: Path, workers: int | None, on_gpu: bool) -> None:
        self.launcher = Launcher(folder / "scheduler.json")
        settings = Workers(
            workers or (None if on_gpu else 2), 1, scratch=str(folder), gpus=on_gpu, host="127.0.0.1"
        ).settings()
        self._settings = {f"soak-{number}": each for number, each in enumerate(settings)}
        # Without a nanny, a worker that is killed stays down until `heal`.
        self._command = CUDA_WORKER if on_gpu else (*DASK_WORKER, "--no-nanny")
        self.names = list(self._settings)
        self._random = random.Random(0)

    def heal(self, registered: Callable[[], set[str]]) -> None:
        """Start the workers that aren't running, and wait for them."""
        launcher = self.launcher
        # A worker that was asked to stop may have left the scheduler without yet having exited.
        launcher.stop(list(set(self.names) - registered()), gently=False)
        launcher.wait_for(lambda: registered() <= launcher.running.keys(), ["scheduler"])
        for name in set(self.names) - launcher.running.keys():
            launcher.start_worker(name, *self._settings[name], self._command)
        launcher.wait_for(lambda: registered() >= set(self.names), self.names)

    @contextmanager
    def fault(self, within_seconds: float, client: Callable[[], psutil.Process] | None) -> Iterator[list[str]]:
        """Send a random signal at a random moment. The list that is yielded gets its name if it was sent."""
        what, name = (self._random.choice(_FAULTS + _CLIENT_FAULTS * bool(client)), self._random.choice(self.names))
        action, victim = what.split()
        sent: list[str] = []
        hit: list[psutil.Process] = []

        def strike() -> None:
            nonlocal name
            with suppress(psutil.Error, IndexError):
                if victim == "rank":  # workers that have lent their threads to another's rank have none
                    name = max([name, *self.names], key=lambda each: bool(_ranks(self.launcher.running[each])))
                process = client() if client and victim == "client" else self.launcher.running[name]
                process = _ranks(process)[0] if victim == "rank" else process
                process.send_signal(_SIGNALS[action])
                hit.append(process)
                sent.append(what if victim == "client" else f"{what} {name}")

        timer = threading.Timer(self._random.uniform(0, within_seconds), strike)
        timer.start()
        try:
            yield sent
        finally:
            timer.cancel()
            timer.join()
            for process in hit:
                with suppress(psutil.Error):
                    process.resume()
            if hit and victim == "worker" and action != "freeze":
                self.launcher.stop([name], gently=False)


def _ranks(worker: psutil.Process) -> list[psutil.Process]:
    return [child for child in worker.children(recursive=True) if "dtrain.rank" in child.cmdline()]
