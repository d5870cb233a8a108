"""The same job on each engine: connect, fit, predict on the training rows, release."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import dask.dataframe as dd
import lightgbm
import xgboost
import xgboost.dask
from sklearn.metrics import log_loss

import dtrain
from benchmarks.measure import connect
from dtrain.cluster.launch import Launcher
from dtrain.soaking.iteration import higgs_shaped

Loss = Callable[[], float]


@dataclass
class Job:
    launcher: Launcher
    X: Any
    y: Any
    trees: int
    held_out: Any = field(default_factory=partial(higgs_shaped, 100_000, seed=1))

    def loss(self, predict: Callable[[Any], Any]) -> Loss:
        return lambda: log_loss(self.held_out[1], predict(self.held_out[0]))

    def trainer(self) -> Loss:
        with dtrain.Trainer(scheduler_file=self.launcher.scheduler_file) as trainer:
            return self.placed(trainer, trainer.place(self.X, self.y))

    def placed(self, trainer: dtrain.Trainer, data: dtrain.Dataset) -> Loss:
        model = trainer.fit(dtrain.DaskXGBClassifier(n_estimators=self.trees), data)
        trainer.predict(model, data)
        return self.loss(model.get_booster().inplace_predict)

    def _on_dask(self, model: Any) -> Any:
        with connect(self.launcher) as client:
            X, y = dd.from_pandas(self.X, chunksize=50_000), dd.from_pandas(self.y, chunksize=50_000)
            model.fit(X, y)
            model.predict(X).compute()
            client.cancel(X)
            client.cancel(y)
        return model

    def drop_in(self) -> Loss:
        return self.loss(self._on_dask(dtrain.DaskXGBClassifier(n_estimators=self.trees)).get_booster().inplace_predict)

    def stock(self) -> Loss:
        model = self._on_dask(xgboost.dask.DaskXGBClassifier(n_estimators=self.trees))
        return self.loss(model.get_booster().inplace_predict)

    def lightgbm(self) -> Loss:
        """With XGBoost's default size of tree and learning rate."""
        alike = {"max_depth": 6, "num_leaves": 64, "learning_rate": 0.3, "verbose": -1}
        return self.loss(self._on_dask(lightgbm.DaskLGBMClassifier(n_estimators=self.trees, **alike)).booster_.predict)

    def plain(self, matrix: xgboost.DMatrix | None = None) -> Loss:
        """One process on both cores. Given a matrix, only the rounds and the prediction."""
        matrix = matrix or xgboost.QuantileDMatrix(self.X, self.y, nthread=2)
        booster = xgboost.train({"objective": "binary:logistic", "nthread": 2}, matrix, self.trees)
        booster.inplace_predict(self.X)
        return self.loss(booster.inplace_predict)
