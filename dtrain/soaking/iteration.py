"""One client's turn in an iteration: connect, place, fit, predict and release."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np

from dtrain.core import prepare
from dtrain.core.batch import Array, concat, is_sparse
from dtrain.core.model import Model
from dtrain.core.output import Output
from dtrain.core.schema import Task
from dtrain.core.spec import FitSpec
from dtrain.errors import InputError, LeakDetected
from dtrain.job.boost import Follower
from dtrain.job.dataset import Dataset
from dtrain.job.fit import Data, Fitted, fit
from dtrain.job.predict import predict
from dtrain.read.encode import Encoder
from dtrain.read.source import open_source
from dtrain.report.recorder import Silent
from dtrain.soaking.faults import JOB_FAULTS
from dtrain.trainer import Trainer

_CHECKED_ROWS = 1000
_ENDLESS_ROUNDS = 10**6
_MAY_VARY = {"subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode", "rate_drop"}


@dataclass(frozen=True)
class Turn:
    """What a client is to do. All but "predict" fit, and then score the same rows."""

    kind: str = "placed"  # or "named", for a named dataset; "direct", for rows that aren't placed first; "predict"
    ranks: int | None = None
    more_rounds: int = 0
    name: str = ""  # of the fit, and of a named dataset
    fault: str | None = None  # one of `JOB_FAULTS`
    model: Model | None = None  # to predict with

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.kind, f"ranks={self.ranks}" * bool(self.ranks), self.fault]))


@dataclass(frozen=True)
class Outcome:
    seconds: float
    metric_name: str
    metric: float | None
    scores: Array  # the scores of rows from all over the data, to compare between iterations
    model: Model | None

    def agrees_with(self, other: Outcome) -> bool:
        return np.allclose(self.scores, other.scores, rtol=1e-5, atol=1e-5)


@dataclass(frozen=True)
class Workload:
    connection: Mapping[str, Any]  # a Trainer's arguments
    features: Any
    roles: Mapping[str, Any]
    task: Task | None
    params: Mapping[str, Any]
    stock: bool = False

    @property
    def is_repeatable(self) -> bool:
        """Whether the model is the same whichever workers train it."""
        return not (self.stock or self.params.keys() & _MAY_VARY or self.params.get("tree_method") == "approx")

    def run(self, turn: Turn) -> Outcome:
        began, model = time.perf_counter(), turn.model
        with Trainer(**self.connection) as trainer:
            if self.stock:
                history, scores = self._stock(trainer)
            elif model is not None:
                history, scores = {}, _margins(trainer, model, self.features)
            else:
                with self._rows(trainer, turn) as data:
                    fitted = self._fit(trainer, turn, data)
                    history, model = fitted.history, fitted.model
                    scores = _margins(trainer, model, data if isinstance(data, Dataset) else self.features)
        name, log = list(history["validation_0"].items())[-1] if history else ("", [None])
        checked = scores[:: len(scores) // _CHECKED_ROWS + 1].copy()
        return Outcome(time.perf_counter() - began, name, log[-1], checked, model)

    @contextmanager
    def _rows(self, trainer: Trainer, turn: Turn) -> Iterator[Data]:
        if turn.kind == "direct":
            yield open_source(self.features, self.roles)
        elif turn.kind == "named":
            trainer.place_roles(self.features, self.roles, Silent(), turn.name, expires_after="1h")
            yield trainer.dataset(turn.name)
            trainer.drop_dataset(turn.name)  # after a failure, the soak drops it
        else:
            with trainer.place_roles(self.features, self.roles, Silent()) as data:
                yield data

    def _fit(self, trainer: Trainer, turn: Turn, data: Data) -> Fitted:
        spec = FitSpec.of(self.task, self.params)
        spec = replace(spec, ranks=turn.ranks, rounds=spec.rounds + turn.more_rounds)
        if turn.fault is not None:
            callback = JOB_FAULTS[turn.fault][0]()
            spec = replace(spec, rounds=_ENDLESS_ROUNDS, early_stopping_rounds=None, callbacks=[callback])
        fitted = fit(trainer.cluster, spec, data, [data], Follower(Silent(), job_name=turn.name))
        if fitted.report.residue:
            raise LeakDetected(f"A fit left {fitted.report.residue} on the cluster.")
        return fitted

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


def _margins(trainer: Trainer, model: Model, rows: Any) -> Array:
    scores = predict(trainer.cluster, model, Output("margin"), rows)
    return np.asarray(trainer.client.compute(scores).result() if dask.is_dask_collection(scores) else scores)


def higgs_shaped(rows: int, seed: int = 0) -> tuple[Any, Any]:
    """Make up 28 float64 features and a noisy binary label. Only the shape of the data is HIGGS's."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    x = rng.standard_normal((28, rows))
    np.exp(x[21:] / 2, out=x[21:])
    signal = x[0] * x[1] + np.sin(2 * x[2]) + x[3] - np.abs(x[4]) + np.log(x[25] * x[27]) + 0.8
    label = (signal + 1.5 * rng.standard_normal(rows) > 0).astype(np.int64)
    return pd.DataFrame(x.T, columns=[f"x{n}" for n in range(28)], copy=False), pd.Series(label, name="y")
