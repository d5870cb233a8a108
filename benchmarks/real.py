"""Fits and searches as people run them, through each of dtrain's interfaces and beside every peer."""

import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from types import ModuleType
from typing import Any

import dask.dataframe as dd
import lightgbm
import numpy as np
import xgboost
import xgboost.dask
from distributed import Client
from sklearn.metrics import log_loss, root_mean_squared_error

import dtrain
from benchmarks.measure import Bench, Engine, cluster, connect
from benchmarks.real_data import PROBLEMS, Problem, flights
from dtrain.cluster.launch import Launcher

Loss = Callable[[], float]
SETTINGS = [{"max_depth": depth, "learning_rate": rate} for depth in (4, 5, 6, 7, 8) for rate in (0.1, 0.3)]


def run(bench: Bench) -> None:
    for name, workers in [*((name, 2) for name in PROBLEMS), ("flights", 6)]:
        if bench.wants(case := f"{name}, {workers} workers"):
            with cluster(workers, f"{18 // workers}GiB") as launcher, connect(launcher) as client:
                bench.race(case, _Fits(launcher, client, PROBLEMS[name]()).engines(every=workers == 2))
    for case, engines in [("ten settings", _Fits.searches), ("five folds", _Fits.folds)]:
        if bench.wants(case):
            with cluster() as launcher, connect(launcher) as client:
                bench.race(f"{case} of 60 trees, on flights", engines(_Fits(launcher, client, flights())))


def _cut(table: Any) -> Any:
    return dd.from_pandas(table, npartitions=12)


class _Fits:
    def __init__(self, launcher: Launcher, client: Client, problem: Problem) -> None:
        self._launcher, self._client, self._problem, self._trainer = launcher, client, problem, dtrain.Trainer(client)
        self._X, self._y, self._X_valid, self._y_valid = problem.split()
        self._kind = "Regressor" if problem.params["objective"].startswith("reg") else "Classifier"

    def engines(self, *, every: bool) -> dict[str, Engine]:
        others = {
            "dtrain estimator": partial(self._estimator, dtrain),
            "dtrain.train": self._train,
            "dtrain fit": self._command(),
        }
        peers = {"xgboost.dask": partial(self._estimator, xgboost.dask), "lightgbm.dask": self._lightgbm}
        return {"dtrain Trainer": self._on_trainer, **(others if every else {}), **peers, "plain": self._plain}

    def searches(self) -> dict[str, Engine]:
        def from_threads() -> None:
            def fit(settings: dict[str, Any]) -> None:
                self._trainer.fit(self._model(dtrain, n_estimators=60, **settings), data, eval_set=[valid])

            with (
                self._trainer.place(self._X, self._y) as data,
                self._trainer.place(self._X_valid, self._y_valid) as valid,
                ThreadPoolExecutor(2) as pool,
            ):
                list(pool.map(fit, SETTINGS))

        def loop(package: ModuleType) -> None:
            for settings in SETTINGS:
                self._estimator(package, n_estimators=60, **settings)

        return {
            "placed, from threads": from_threads,
            "drop-in loop": partial(loop, dtrain),
            "xgboost.dask loop": partial(loop, xgboost.dask),
        }

    def folds(self) -> dict[str, Engine]:
        def ours() -> None:
            self._trainer.cross_validate(self._model(dtrain, n_estimators=60), self._X, self._y)

        def stock() -> None:
            for held in (np.arange(len(self._X)) % 5 == fold for fold in range(5)):
                X, y, X_held, y_held = (_cut(table[rows]) for rows in (~held, held) for table in (self._X, self._y))
                model = self._model(xgboost.dask, n_estimators=60).fit(X, y, eval_set=[(X_held, y_held)], verbose=False)
                model.predict_proba(X_held).compute()

        return {"cross_validate": ours, "xgboost.dask loop": stock}

    def _loss(self, predict: Callable[[Any], Any]) -> Loss:
        measure = root_mean_squared_error if self._kind == "Regressor" else log_loss
        return lambda: measure(self._y_valid, predict(self._X_valid))

    def _model(self, package: ModuleType, **changes: Any) -> Any:
        params = {"n_estimators": self._problem.rounds, **self._problem.params, **changes}
        return getattr(package, f"DaskXGB{self._kind}")(enable_categorical=True, **params)

    def _on_trainer(self) -> Loss:
        model = self._trainer.fit(self._model(dtrain), self._X, self._y, eval_set=[(self._X_valid, self._y_valid)])
        return self._loss(model.get_booster().inplace_predict)

    def _estimator(self, package: ModuleType, **changes: Any) -> Loss:
        valid = [(_cut(self._X_valid), _cut(self._y_valid))]
        model = self._model(package, **changes).fit(_cut(self._X), _cut(self._y), eval_set=valid, verbose=False)
        return self._loss(model.get_booster().inplace_predict)

    def _train(self) -> Loss:
        pairs = [(self._X, self._y), (self._X_valid, self._y_valid)]
        train, valid = (dtrain.DaskDMatrix(self._client, _cut(X), _cut(y)) for X, y in pairs)
        done = dtrain.train(self._client, self._problem.params, train, self._problem.rounds, evals=[(valid, "valid")])
        return self._loss(done["booster"].inplace_predict)

    def _command(self) -> Engine:
        """Write the rows as Parquet, and return what runs `dtrain fit` on them as a whole process."""
        folder = self._launcher.scheduler_file.parent
        self._X.assign(label=self._y).to_parquet(folder / "train.parquet")
        self._X_valid.assign(label=self._y_valid).to_parquet(folder / "valid.parquet")
        params = {"n_estimators": self._problem.rounds, **self._problem.params}
        command = [
            sys.executable,
            "-m",
            "dtrain",
            "fit",
            "train.parquet",
            "--valid",
            "valid.parquet",
            "--label",
            "label",
        ]
        command += [
            "--scheduler-file",
            "scheduler.json",
            *(f"--param={name}={value}" for name, value in params.items()),
        ]

        def fit() -> Loss:
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return self._loss(lambda X: xgboost.Booster(model_file=folder / "model.json").inplace_predict(X))

        return fit

    def _lightgbm(self) -> Loss:
        """With trees of the same size, and the same learning rate and sampling."""
        params = {"max_depth": 6, "learning_rate": 0.3, **self._problem.params}
        alike = {
            name: params[name]
            for name in ("max_depth", "learning_rate", "subsample", "colsample_bytree")
            if name in params
        }
        alike |= {"num_leaves": 2 ** params["max_depth"], "subsample_freq": 1, "metric": params.get("eval_metric", "")}
        model = getattr(lightgbm, f"DaskLGBM{self._kind}")(n_estimators=self._problem.rounds, verbose=-1, **alike)
        with redirect_stdout(StringIO()):
            model.fit(_cut(self._X), _cut(self._y), eval_set=[(_cut(self._X_valid), _cut(self._y_valid))])
        return self._loss(model.booster_.predict)

    def _plain(self) -> Loss:
        """One process on both cores."""
        train = xgboost.QuantileDMatrix(self._X, self._y, enable_categorical=True, nthread=2)
        valid = xgboost.QuantileDMatrix(self._X_valid, self._y_valid, ref=train, enable_categorical=True, nthread=2)
        params, rounds = self._problem.params | {"nthread": 2}, self._problem.rounds
        booster = xgboost.train(params, train, rounds, evals=[(valid, "valid")], verbose_eval=False)
        return self._loss(booster.inplace_predict)
