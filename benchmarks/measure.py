"""A cluster to measure on, and ways to measure that treat every engine alike."""

import gc
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from distributed import Client

from dtrain.cluster.launch import Launcher

MIB = 1 << 20
# Does the work, and returns what gives its loss, which is not timed.
Engine = Callable[[], Callable[[], float] | None]


@dataclass(frozen=True)
class Bench:
    only: str
    repeats: int

    def wants(self, case: str) -> bool:
        return re.search(self.only, case) is not None

    def race(self, case: str, engines: Mapping[str, Engine], more: int = 1) -> None:
        """Run the engines in turn, again and again. Ratios are to the first one's median."""
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        losses = {}
        for _ in range(self.repeats * more + 1):
            for name, engine in engines.items():
                gc.collect()
                time.sleep(0.3)  # for the cluster to release what the last engine held
                began = time.perf_counter()
                loss = engine()
                seconds[name].append(time.perf_counter() - began)
                if loss is not None and name not in losses:
                    losses[name] = f"loss {loss():.5f}"
                del loss
        first = median(next(iter(seconds.values()))[1:])
        print(case)
        for name, (_, *times) in seconds.items():
            usual, spread = median(times), f"({min(times):.2f} to {max(times):.2f})"
            print(f"  {name:22}{usual:8.3f} s {spread:18}{usual / first:6.2f}x  {losses.get(name, '')}", flush=True)


@contextmanager
def cluster(workers: int = 2, memory: str = "9GiB", nanny: bool = True) -> Iterator[Launcher]:
    """A scheduler and workers of one thread, as `dask scheduler` and `dask worker` start them."""
    with tempfile.TemporaryDirectory() as folder, Launcher(Path(folder, "scheduler.json")) as launcher:
        launcher.start_scheduler(tls=False)
        options = ["--host", "127.0.0.1", "--nthreads", "1", "--memory-limit", memory, "--local-directory", folder]
        for number in range(workers):
            launcher.start_worker(f"w{number}", [*options, "--nanny" if nanny else "--no-nanny"])
        with connect(launcher) as client:
            client.wait_for_workers(workers, timeout=120)
        yield launcher


def connect(launcher: Launcher) -> Client:
    return Client(scheduler_file=str(launcher.scheduler_file))


@contextmanager
def peaks(launcher: Launcher) -> Iterator[dict[str, int]]:
    """Peak RSS in MiB of this process, the scheduler, and all workers with their ranks (but not their nannies)."""
    found = {"client": 0, "scheduler": 0, "workers": 0}
    running, done = launcher.running, threading.Event()
    scheduler = running.pop("scheduler")

    def rss(process: psutil.Process) -> int:
        with suppress(psutil.Error):
            return 0 if "resource_tracker" in process.cmdline()[-1] else process.memory_info().rss
        return 0

    def watch() -> None:
        while True:
            family = [child for nanny in running.values() for child in nanny.children(recursive=True)]
            for name, processes in {"client": [psutil.Process()], "scheduler": [scheduler], "workers": family}.items():
                with suppress(IndexError):  # a process that is exiting has no command line
                    found[name] = max(found[name], sum(map(rss, processes)) // MIB)
            if done.wait(0.02):
                return

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()
