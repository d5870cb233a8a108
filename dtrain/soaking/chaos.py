"""The soak's own cluster, and the faults that it may therefore inject."""

from __future__ import annotations

import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dtrain.cluster.launch import Launcher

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
    """Real processes on loopback, with TLS."""

    def __init__(self, folder: Path, workers: int) -> None:
        self.launcher = Launcher(folder / "scheduler.json")
        self.names = [f"soak-{number}" for number in range(workers)]
        self._folder = folder
        self._random = random.Random(0)

    def heal(self, registered: Callable[[], set[str]]) -> None:
        """Start the workers that aren't running, and wait for them."""
        launcher = self.launcher
        # A worker that was asked to stop may have left the scheduler without yet having exited.
        launcher.stop(list(set(self.names) - registered()), gently=False)
        launcher.wait_for(lambda: registered() <= launcher.running.keys(), ["scheduler"])
        memory = str(psutil.virtual_memory().total // (len(self.names) + 1))
        for name in set(self.names) - launcher.running.keys():
            options = ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--memory-limit", memory]
            launcher.start_worker(name, [*options, "--local-directory", str(self._folder)])
        launcher.wait_for(lambda: registered() >= set(self.names), self.names)

    @contextmanager
    def fault(self, within_seconds: float, client: Callable[[], psutil.Process] | None) -> Iterator[list[str]]:
        """Send a random signal at a random moment. The list that is yielded gets its name if it was sent."""
        what, name = (self._random.choice(_FAULTS + _CLIENT_FAULTS * bool(client)), self._random.choice(self.names))
        action, victim = what.split()
        sent: list[str] = []
        hit: list[psutil.Process] = []

        def strike() -> None:
            with suppress(psutil.Error, IndexError):
                process = client() if client and victim == "client" else self.launcher.running[name]
                process = process.children()[0] if victim == "rank" else process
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
