"""28 float64 features in pandas on the client, beside every peer."""

from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from statistics import median
from timeit import timeit

import dask.array as da
import numpy as np
import xgboost
import xgboost.dask

import dtrain
from benchmarks.engines import Job
from benchmarks.measure import Bench, cluster, connect
from dtrain.cluster.launch import Launcher
from dtrain.soaking.iteration import higgs_shaped

CASES = {
    "10k rows, 2 trees": (10_000, 2),
    "1M rows, 2 trees": (1_000_000, 2),
    "5M rows, 2 trees": (5_000_000, 2),
    "1M rows, 100 trees": (1_000_000, 100),
}


def run(bench: Bench) -> None:
    for case, (rows, trees) in CASES.items():
        if bench.wants(case):
            with cluster() as launcher:
                _race(bench, case, Job(launcher, *higgs_shaped(rows), trees))
    if bench.wants("guards"):
        with cluster() as launcher:
            _guards(bench, launcher)


def _race(bench: Bench, case: str, job: Job) -> None:
    def quietly() -> object:
        with redirect_stdout(StringIO()):
            return job.lightgbm()

    with dtrain.Trainer(scheduler_file=job.launcher.scheduler_file) as trainer:
        engines = {
            "dtrain Trainer": job.trainer,
            "dtrain drop-in": job.drop_in,
            "dtrain, placed": partial(job.placed, trainer, trainer.place(job.X, job.y)),
            "xgboost.dask": job.stock,
            "lightgbm.dask": quietly,
            "plain": job.plain,
            "plain, matrix built": partial(job.plain, xgboost.QuantileDMatrix(job.X, job.y, nthread=2)),
        }
        bench.race(case, engines, more=5 if len(job.X) < 100_000 else 1)


def _guards(bench: Bench, launcher: Launcher) -> None:
    """The same 1,000 rounds on the same two workers, with dtrain's guards and with none."""
    X, y = higgs_shaped(50_000)
    params = {"objective": "binary:logistic", "max_depth": 3}
    with connect(launcher) as client, dtrain.Trainer(client) as trainer:
        data = trainer.place(X, y)
        sizes = list(data.rows_by_worker.values())  # as many rows on each worker for both
        parts = [
            da.concatenate(
                [
                    da.from_delayed(client.scatter(part, workers=[name]), part.shape, part.dtype)
                    for part, name in zip(np.split(each.to_numpy(), sizes[:1]), data.rows_by_worker, strict=True)
                ]
            )
            for each in (X, y)
        ]
        matrix = xgboost.dask.DaskQuantileDMatrix(client, *parts)

        def rounds(train: Callable[[int], object]) -> float:
            """Less the time of a fit of one round, which is all set-up."""
            return timeit(lambda: train(1001), number=1) - timeit(lambda: train(1), number=1)

        def ours(count: int) -> None:
            trainer.fit(dtrain.DaskXGBClassifier(n_estimators=count, **params), data, ranks=2)

        ours(1)
        stock = partial(xgboost.dask.train, client, params, matrix)
        guarded, bare = zip(*((rounds(ours), rounds(stock)) for _ in range(3 * bench.repeats)), strict=True)
    ratios = sorted(a / b for a, b in zip(guarded, bare, strict=True))
    print(
        f"guards, 1,000 rounds: {median(guarded):.3f} s, against {median(bare):.3f} s without; "
        f"{median(ratios):.3f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
