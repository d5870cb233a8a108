"""A cluster of real processes for tests, and the data that they share."""

import logging
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
import psutil
from distributed import Client

import dtrain
from dtrain.cluster.launch import Launcher

ROWS = 60_000  # enough for a batch on each of three workers
# A fit with these is estimated to need all of a worker's memory, so others queue behind it. It uses very little.
HOG = {"max_depth": 12, "max_bin": 1 << 14}


def table(rows=ROWS, seed=0, digits=1):
    """Features with few distinct values, so that dtrain's model must equal plain XGBoost's."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, 4)).round(digits), columns=list("abcd"))
    y = pd.Series((X.a + X.b * X.c + rng.normal(size=rows) > 0).astype(int), name="y")
    return X, y


def eventually(check, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.02)
    return result


@contextmanager
def at_phase(phase, action):
    """Run `action` in the calling thread at the moment that a call first enters `phase`."""

    class Trigger(logging.Handler):
        fired = False

        def emit(self, record):
            if not self.fired and record.getMessage() == f"Phase {phase}":
                self.fired = True
                action()

    logger, trigger = logging.getLogger("dtrain"), Trigger()
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(trigger)
    try:
        yield
    finally:
        logger.removeHandler(trigger)
        logger.setLevel(level)


def cli(*arguments, cwd=None):
    command = [sys.executable, "-m", "dtrain", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=100)


def _held_by_worker(dask_worker):
    supervisor = dask_worker.extensions.get("dtrain")
    held = [*map(str, dask_worker.data)]
    if supervisor is not None:
        reservations = supervisor.resources.reservations
        held += [f"dtrain-shard-{key}" for key in supervisor.resources.store.keys()]  # noqa: SIM118
        held += [*supervisor.sessions, *supervisor.holds, *["turn"] * len(reservations.queue)]
        for rank in reservations.ranks:
            held += ["job"] * (rank.activity() is not None) + list(rank.holds)
    return held


class Rig:
    def __init__(self, folder, workers=2, **options):
        self.folder = folder
        self.file = folder / "scheduler.json"
        self.launcher = Launcher(self.file)
        self.launcher.start_scheduler(tls=False)
        self.client = Client(scheduler_file=str(self.file), set_as_default=False, timeout=5)
        self.names = [f"w{number}" for number in range(workers)]
        self._options = options
        self.heal()

    def add(self, name, memory="2GiB", nanny=False, environment=None, threads=1, scratch=None):
        arguments = ["--host", "127.0.0.1", "--nthreads", str(threads), "--memory-limit", memory]
        arguments += ["--nanny" if nanny else "--no-nanny", "--local-directory", scratch or str(self.folder / name)]
        # As on a real cluster, the workers can't import the tests or see their relative paths.
        self.launcher.start_worker(
            name, arguments, environment, ("env", "-C", "/", sys.executable, "-m", "distributed.cli.dask_worker")
        )

    def heal(self):
        """Start whichever of the usual workers have died."""
        eventually(lambda: self.addresses().keys() <= self.launcher.running.keys())
        for name in set(self.names) - self.launcher.running.keys():
            self.add(name, **self._options)
        self.wait(self.names)

    def wait(self, names):
        self.launcher.wait_for(lambda: set(names) <= self.addresses().keys(), names)

    def addresses(self):
        workers = self.client.run_on_scheduler(
            lambda dask_scheduler: {w.name: a for a, w in dask_scheduler.workers.items()}
        )
        return dict(workers)

    def process(self, name):
        return self.launcher.running[name]

    def ranks(self, name):
        found = []
        for child in self.process(name).children(recursive=True):
            try:
                found += [child] * ("dtrain.rank" in child.cmdline())
            except psutil.Error:
                continue
        return found

    def rank(self, name):
        return eventually(lambda: self.ranks(name))[0]

    def trainer(self, ranks=99, **limits):
        """Its fits have a rank on every worker, as across machines. With `ranks=None` they are sized and merged."""
        trainer = dtrain.Trainer(self.client, limits=dtrain.Limits(**limits))
        trainer.fit, trainer.cross_validate = (partial(f, ranks=ranks) for f in (trainer.fit, trainer.cross_validate))
        return trainer

    def held(self, workers=None):
        held = self.client.run_on_scheduler(lambda dask_scheduler: [*map(str, dask_scheduler.tasks)])
        addresses = None if workers is None else [self.addresses()[name] for name in workers]
        for items in self.client.run(_held_by_worker, workers=addresses).values():
            held += items
        return held

    def assert_clean(self, seconds=5, workers=None):
        deadline = time.monotonic() + seconds
        while (held := self.held(workers)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not held, held

    def close(self):
        try:
            self.client.close(timeout=1)
        except OSError:
            pass
        finally:
            self.launcher.stop(gently=False)
