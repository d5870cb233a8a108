"""The estimators of `xgboost.dask`, with every fit and prediction going through dtrain.

XGBoost has no public way to give an estimator its booster or to tell whether it has a client,
so this file, and no other, touches `_Booster` and `_client`.
"""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import distributed
import numpy as np
import xgboost
import xgboost.dask
from sklearn import metrics

from dtrain.cluster import private
from dtrain.core.checkpoint import Checkpoint
from dtrain.core.model import Model
from dtrain.core.output import Output
from dtrain.core.schema import Task
from dtrain.core.spec import Recipe
from dtrain.errors import InputError
from dtrain.job.call import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.fit import Plan, fit
from dtrain.job.predict import predict
from dtrain.job.truth import predict_with_truth
from dtrain.limits import Limits
from dtrain.read.source import Input, open_input
from dtrain.report.facts import Round
from dtrain.report.records import FitReport
from dtrain.system import gpu

# XGBoost's `get_params` climbs through each class's first base that has the method, so at run time
# the shared part must be a plain mixin.
if TYPE_CHECKING:
    _Base = xgboost.dask.DaskScikitLearnBase
else:
    _Base = object


class Estimator(_Base):
    """What the three estimators share. Set `limits` on one, or on this class, to change its guards."""

    task: ClassVar[Task]
    limits: Limits = Limits()
    report_: FitReport
    _cluster: Cluster | None = None
    _model: Model | None = None

    def fit(self, X: Any, y: Any = None, **options: Any) -> Self:
        """Fit on the current Dask client or, with none, on a private cluster. See `fit_on` for the options."""
        return self._on_cluster(lambda cluster: self.fit_on(cluster, X, y, **options), needed=True)  # type: ignore[no-any-return]

    def fit_on(self, cluster: Cluster, X: Any, y: Any = None, **options: Any) -> Self:
        fitted = fit(cluster, self.plan(X, y, **options))
        self._take(fitted.model)
        self.evals_result_, self.report_ = fitted.history, fitted.report
        return self

    def plan(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        eval_set: Sequence[Any] | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        group: Any = None,
        eval_group: Any = None,
        verbose: bool | int | None = True,
        xgb_model: Any = None,
        feature_weights: Any = None,
        on_round: Callable[[Round], object] | None = None,
        retries: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: Checkpoint | str | os.PathLike[str] | None = None,
    ) -> Plan:
        """Check the arguments of `fit`. An evaluation set is (X, y), (X, lower, upper) or placed data."""
        if group is not None or eval_group is not None:
            raise InputError("Give each row's query in `qid` instead of `group`, as with xgboost.dask.")
        params = self.get_params() | ({} if feature_weights is None else {"feature_weights": feature_weights})
        recipe = Recipe.of(self.task, params, None if xgb_model is None else _as_model(xgb_model, self.task))
        roles = {"label": y, "weight": sample_weight, "margin": base_margin, "group": qid}
        roles |= {"lower": label_lower_bound, "upper": label_upper_bound}
        data = _open(recipe, X, roles, "X")
        sets = [eval_set] if isinstance(eval_set, Dataset) else list(eval_set or ())
        extras = {"weight": sample_weight_eval_set, "margin": base_margin_eval_set, "group": eval_qid}
        if any(values is not None and len(values) != len(sets) for values in extras.values()):
            raise InputError(
                f"There are {len(sets)} evaluation sets, so each list that goes with them needs as many items."
            )
        evals = []
        for number, item in enumerate(sets):
            parts = [item] if isinstance(item, Dataset) else item
            if not isinstance(parts, list | tuple) or len(parts) > 3:
                raise InputError("eval_set must be a list, such as [(X_valid, y_valid)].")
            own = dict(zip(["label"] if len(parts) < 3 else ["lower", "upper"], parts[1:], strict=False))
            own |= {role: values[number] for role, values in extras.items() if values is not None}
            same = parts[0] is X and all(own.get(role) is value for role, value in roles.items())
            evals.append(data if same else _open(recipe, parts[0], own, f"eval_set[{number}]"))
        return Plan(
            recipe,
            data,
            evals,
            on_round=on_round,
            verbose=verbose or False,
            retries=retries,
            resume=resume,
            checkpoint=checkpoint,
        )

    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Any = None,
    ) -> Any:
        """Predict at once, on the current Dask client or, with none, in this process."""
        return self.predict_as(
            "margin" if output_margin else "value", X, validate_features, base_margin, iteration_range
        )

    def apply(self, X: Any, iteration_range: Any = None) -> Any:
        """The leaf that each row reaches in each tree."""
        return self.predict_as("leaf", X, iteration_range=iteration_range)

    def explain(self, X: Any, *, base_margin: Any = None, iteration_range: Any = None) -> Any:
        """SHAP values, laid out as XGBoost's `pred_contribs`: a column for each feature, then the bias."""
        return self.predict_as("shap", X, base_margin=base_margin, iteration_range=iteration_range)

    def predict_as(
        self, kind: Any, X: Any, validate_features: bool = True, base_margin: Any = None, iteration_range: Any = None
    ) -> Any:
        """Columns are always matched by name where there are names, so `validate_features` has no effect."""
        output = Output(kind, None if iteration_range is None else (int(iteration_range[0]), int(iteration_range[1])))
        model = self.model
        return self._on_cluster(lambda cluster: predict(cluster, model, output, X, base_margin), needed=False)

    def _scored(self, metric: Callable[..., Any], X: Any, y: Any, sample_weight: Any) -> float:
        def score(cluster: Cluster | None) -> float:
            truth, predicted, weight = predict_with_truth(cluster, self.model, X, y, sample_weight)
            return float(metric(truth, predicted, sample_weight=weight))

        return self._on_cluster(score, needed=False)  # type: ignore[no-any-return]

    @property
    def model(self) -> Model:
        """The booster with its schema."""
        booster = self.get_booster()
        if self._model is None or self._model.booster is not booster:
            self._model = Model.of(booster, self.task)
        return self._model.with_missing(self.missing)

    def _take(self, model: Model) -> None:
        if model.schema.task != self.task:
            raise InputError(f"The model was trained to {model.schema.task}, which {type(self).__name__} doesn't do.")
        self._Booster = model.booster
        self._model = model
        if model.schema.classes:
            self.n_classes_ = len(model.schema.classes)

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        """Write one ordinary XGBoost model file, whole or not at all."""
        self.model.save(fname)

    def load_model(self, fname: Any) -> None:
        """Read a model that dtrain or plain XGBoost saved. As in XGBoost, it sets `objective` and `booster`."""
        self._take(model := Model.load(fname, self.task))
        self.booster = model.kinds["booster"]
        if not callable(self.objective):  # a file can't hold a custom objective
            self.objective = model.kinds["objective"]

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self.model.schema.named:
            raise AttributeError("The model was trained on columns that have no names.")
        return np.array(self.model.schema.columns, dtype=object)

    @property
    def client(self) -> Any:
        """The one that was set, or the current one, or None. Stock raises then, even for `dir(model)`."""
        with suppress(ValueError):
            return self._client or distributed.get_client()
        return None

    @client.setter
    def client(self, client: Any) -> None:
        self._client = client

    def bound_to(self, cluster: Cluster) -> Self:
        bound = copy.copy(self)
        bound._cluster, bound._model = cluster, self.model
        return bound

    def _on_cluster(self, work: Callable[[Any], Any], *, needed: bool) -> Any:
        on_gpu = gpu.wanted(self.device)
        if self._cluster is not None:
            return work(replace(self._cluster, on_gpu=on_gpu) if self.device else self._cluster)
        with ExitStack() as stack:
            client = self._client
            if client is None:
                with suppress(ValueError):  # inside a task, give up its thread while waiting
                    distributed.get_worker()
                    client = stack.enter_context(distributed.worker_client())
            client = client or self.client
            if client is None and needed:
                client = private.start(stack, None, on_gpu)
            cluster = None if client is None else Cluster(client, self.limits, on_gpu=on_gpu)
            if client is not None and client.asynchronous:
                return asyncio.ensure_future(asyncio.to_thread(work, cluster))
            return work(cluster)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_client", "_cluster", "_model")}


class DaskXGBClassifier(Estimator, xgboost.dask.DaskXGBClassifier):
    """Takes the parameters of `xgboost.dask.DaskXGBClassifier`, and labels of any type."""

    task = "classify"

    @property
    def classes_(self) -> np.ndarray:
        return self.model.schema.class_array

    def predict_proba(
        self, X: Any, validate_features: bool = True, base_margin: Any = None, iteration_range: Any = None
    ) -> Any:
        """A column for each of `classes_`."""
        return self.predict_as("proba", X, validate_features, base_margin, iteration_range)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy."""
        return self._scored(metrics.accuracy_score, X, y, sample_weight)


class DaskXGBRegressor(Estimator, xgboost.dask.DaskXGBRegressor):
    """Takes the parameters of `xgboost.dask.DaskXGBRegressor`."""

    task = "regress"

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination."""
        return self._scored(metrics.r2_score, X, y, sample_weight)


class DaskXGBRanker(Estimator, xgboost.dask.DaskXGBRanker):
    """Takes the parameters of `xgboost.dask.DaskXGBRanker`. Query groups always stay whole."""

    task = "rank"


def adopt(estimator: Any, *, fitted: bool = False) -> Estimator:
    """A dtrain estimator as it is, or a new one with an XGBoost estimator's parameters."""
    if isinstance(estimator, Estimator):
        return estimator
    if not isinstance(estimator, xgboost.XGBModel):
        raise InputError(f"Expected an estimator of dtrain or XGBoost, but got {type(estimator).__name__}.")
    kind: Any = DaskXGBRegressor
    if isinstance(estimator, xgboost.XGBClassifier | xgboost.dask.DaskXGBClassifier):
        kind = DaskXGBClassifier
    elif isinstance(estimator, xgboost.XGBRanker | xgboost.dask.DaskXGBRanker):
        kind = DaskXGBRanker
    params = estimator.get_params()
    if estimator.get_num_boosting_rounds() != (estimator.n_estimators or 100):  # a random forest
        params |= {"n_estimators": 1, "num_parallel_tree": estimator.get_xgb_params()["num_parallel_tree"]}
    adopted: Estimator = kind(**params)
    if fitted:
        adopted._take(Model.of(estimator.get_booster(), adopted.task))
    return adopted


def _as_model(given: Any, task: Task) -> Model:
    if isinstance(given, xgboost.XGBModel):
        return Model.of(given.get_booster(), task).with_missing(given.missing)
    return Model.of(given, task) if isinstance(given, xgboost.Booster) else Model.load(given, task)


def _open(recipe: Recipe, features: Any, roles: Mapping[str, Any], name: str) -> Input | Dataset:
    given = [role for role, value in roles.items() if value is not None]
    if not isinstance(features, Dataset):
        recipe.check_roles(given, name)
        return open_input(features, roles, name)
    if given:
        raise InputError(f"{name} is placed data, which has its own labels and weights. Give them to `place`.")
    return features
