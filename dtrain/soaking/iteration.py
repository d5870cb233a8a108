"""One iteration: connect, place, fit, predict and release."""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrain.core import prepare
from dtrain.core.batch import Array, concat, is_sparse
from dtrain.core.output import Output
from dtrain.core.schema import Task
from dtrain.core.spec import FitSpec
from dtrain.errors import InputError, LeakDetected
from dtrain.job.boost import Follower
from dtrain.job.fit import fit
from dtrain.job.predict import predict
from dtrain.read.encode import Encoder
from dtrain.report.recorder import Silent
from dtrain.trainer import Trainer

_CHECKED_ROWS = 1000


@dataclass(frozen=True)
class Outcome:
    seconds: float
    metric_name: str
    metric: float
    scores: Array  # the scores of rows from all over the data, to compare between iterations


@dataclass(frozen=True)
class Workload:
    connection: Mapping[str, Any]  # a Trainer's arguments
    features: Any
    roles: Mapping[str, Any]
    task: Task | None
    params: Mapping[str, Any]
    stock: bool = False

    def run(self) -> Outcome:
        began = time.perf_counter()
        with Trainer(**self.connection) as trainer:
            history, scores = self._stock(trainer) if self.stock else self._dtrain(trainer)
        name, log = list(history["validation_0"].items())[-1]
        return Outcome(time.perf_counter() - began, name, log[-1], scores[:: len(scores) // _CHECKED_ROWS + 1].copy())

    def _dtrain(self, trainer: Trainer) -> tuple[Any, Array]:
        with trainer.place_roles(self.features, self.roles, Silent()) as data:
            fitted = fit(trainer.cluster, FitSpec.of(self.task, self.params), data, [data], Follower(Silent()))
            scores = predict(trainer.cluster, fitted.model, Output("margin"), data)
        if fitted.report.residue:
            raise LeakDetected(f"A fit left {fitted.report.residue} on the cluster.")
        return fitted.history, scores

    def _stock(self, trainer: Trainer) -> tuple[Any, Array]:
        import dask.dataframe as dd
        import xgboost.dask

        kind = xgboost.dask.DaskXGBClassifier if self.task == "classify" else xgboost.dask.DaskXGBRegressor
        with trainer.client.as_current(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            X, y = (dd.from_pandas(part, chunksize=50_000) for part in (self.features, self.roles["label"]))
            model = kind(**self.params).fit(X, y, eval_set=[(X, y)], verbose=False)
            scores = trainer.client.compute(model.predict(X, output_margin=True)).result()
            trainer.client.cancel([X, y])
        return model.evals_result(), np.asarray(scores)

    def for_stock(self) -> Workload:
        """Return this workload with its rows as a pandas frame of numbers, which is what xgboost.dask's users have."""
        import pandas as pd

        from dtrain.read.source import open_source

        source: Any = open_source(self.features, self.roles)
        if not hasattr(source, "pieces") or set(self.roles) != {"label"}:
            raise InputError("The stock engine takes only features and a label, read by this process.")
        batch = concat(list(source.pieces(encoder := Encoder())))
        _, schema = FitSpec.of(self.task, self.params).for_data(encoder.profile)
        if is_sparse(batch.x):
            raise InputError("The stock engine takes no sparse data.")
        X = pd.DataFrame(prepare.features(batch, schema).astype(np.float64)).add_prefix("f")
        y = pd.Series(prepare.labels(batch.roles["label"], schema))
        return Workload(self.connection, X, {"label": y}, schema.task, self.params, stock=True)


def higgs_shaped(rows: int, seed: int = 0) -> tuple[Any, Any]:
    """Make up 28 float64 features and a noisy binary label. Only the shape of the data is HIGGS's."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    x = rng.standard_normal((28, rows))
    np.exp(x[21:] / 2, out=x[21:])
    signal = x[0] * x[1] + np.sin(2 * x[2]) + x[3] - np.abs(x[4]) + np.log(x[25] * x[27]) + 0.8
    label = (signal + 1.5 * rng.standard_normal(rows) > 0).astype(np.int64)
    return pd.DataFrame(x.T, columns=[f"x{n}" for n in range(28)], copy=False), pd.Series(label, name="y")
