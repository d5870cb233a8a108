"""28 float64 features in pandas on the client, beside every peer."""

import time
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from statistics import median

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
    import dask.array as da

    X, y = higgs_shaped(50_000)
    params = {"objective": "binary:logistic", "max_depth": 3}
    guarded, bare = [], []

    class Stopwatch(xgboost.callback.TrainingCallback):
        def before_training(self, model: xgboost.Booster) -> xgboost.Booster:
            self.began = time.perf_counter()
            return model

        def after_training(self, model: xgboost.Booster) -> xgboost.Booster:
            model.set_attr(seconds=str(time.perf_counter() - self.began))
            return model

    with connect(launcher) as client, dtrain.Trainer(client) as trainer:
        data = trainer.place(X, y)
        sizes = tuple(data.rows_by_worker.values())  # the same rows on each worker for both
        parts = [da.from_array(each.to_numpy(), chunks=(sizes, *each.shape[1:])) for each in (X, y)]
        parts = [client.persist(part) for part in parts]
        client.rebalance()
        matrix = xgboost.dask.DaskQuantileDMatrix(client, *parts)
        for _ in range(3 * bench.repeats):
            report = trainer.fit(dtrain.DaskXGBClassifier(n_estimators=1000, **params), data).report_
            guarded.append(report.phases["boost"])
            trained = xgboost.dask.train(client, params, matrix, 1000, callbacks=[Stopwatch()])
            bare.append(float(trained["booster"].attr("seconds")))
    ratio = median(a / b for a, b in zip(guarded, bare, strict=True))
    print(f"guards, 1,000 rounds: {median(guarded):.3f} s, against {median(bare):.3f} s without; {ratio:.3f}x")
