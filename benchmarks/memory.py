"""Peak RSS on 5M rows, each engine on a new cluster and from a new client process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO

import psutil

from benchmarks.engines import Job
from benchmarks.measure import MIB, Bench, cluster, peaks
from dtrain.soaking.iteration import higgs_shaped

ENGINES = {  # names of the methods of a job
    "dtrain Trainer": "trainer",
    "dtrain drop-in": "drop_in",
    "xgboost.dask": "stock",
    "lightgbm.dask": "lightgbm",
}


def run(bench: Bench) -> None:
    print(f"{'MiB':18}{'scheduler':>10}{'on 1k rows':>12}{'workers':>10}{'client, over its data':>24}")
    for name, engine in ENGINES.items():
        if bench.wants(name):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                print(f"{name:18}{pool.submit(_measure, engine).result()}", flush=True)


def _measure(engine: str) -> str:
    with cluster() as launcher, redirect_stdout(StringIO()):
        with peaks(launcher) as tiny:
            getattr(Job(launcher, *higgs_shaped(1000), 2), engine)()
        job = Job(launcher, *higgs_shaped(5_000_000), 2)
        before = psutil.Process().memory_info().rss // MIB
        with peaks(launcher) as large:
            getattr(job, engine)()
    return f"{large['scheduler']:10}{tiny['scheduler']:12}{large['workers']:10}{large['client'] - before:24}"
