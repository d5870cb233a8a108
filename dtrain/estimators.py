"""The estimators of `xgboost.dask`, with every fit and prediction going through dtrain.

XGBoost has no public way to give an estimator its booster or to tell whether it has a client,
so this file, and no other, touches `_Booster` and `_client`.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import xgboost
import xgboost.dask
from sklearn import metrics
from sklearn.utils import Tags, TransformerTags

from dtrain import export
from dtrain.cluster.current import current_client, on_client
from dtrain.cluster.handover import Handover, client_of_search, note_cloning, pickling_backend
from dtrain.core.checkpoint import Checkpoint
from dtrain.core.inputs import input_columns, input_importances
from dtrain.core.model import Model
from dtrain.core.output import Output
from dtrain.core.schema import Task
from dtrain.core.spec import FitSpec
from dtrain.core.wire import Blob, unpack
from dtrain.errors import InputError
from dtrain.job.boost import Follower
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.fit import Data, Fitted, fit
from dtrain.job.predict import predict
from dtrain.job.truth import predict_with_truth
from dtrain.limits import Limits
from dtrain.read.source import open_source, roles_of
from dtrain.report.facts import Round
from dtrain.report.recorder import logger
from dtrain.report.records import FitReport
from dtrain.system import gpu

# XGBoost's `get_params` climbs through each class's first base that has the method, so at run time
# the shared part must be a plain mixin.
if TYPE_CHECKING:
    _Base = xgboost.dask.DaskScikitLearnBase
else:
    _Base = object

_ROLE_ARGUMENTS = itemgetter("y", "sample_weight", "base_margin", "qid", "label_lower_bound", "label_upper_bound")
_NOT_PICKLED = ("_client", "_cluster", "_handover", "_model")
_EVALUATION_ARGUMENTS = itemgetter("eval_set", "sample_weight_eval_set", "base_margin_eval_set", "eval_qid")


class Estimator(_Base):
    """What the estimators share. Set `limits` on one, or on this class, to change its guards."""

    task: ClassVar[Task]
    limits: Limits = Limits()
    report_: FitReport
    _cluster: Cluster | None = None
    _handover: Handover | None = None  # only in a child process of joblib's
    _model: Model | None = None

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        eval_set: Sequence[Any] | Dataset | None = None,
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
        ranks: int | None = None,
        name: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: Checkpoint | str | os.PathLike[str] | None = None,
    ) -> Self:
        """Fit on the current Dask client or, with none, on a private cluster.

        X: a table, files, a Dask collection or placed data.
        y, sample_weight, base_margin, qid: each a column, or the name of one of X's.
        label_lower_bound, label_upper_bound: survival times, in place of y.
        eval_set: a list of (X, y), (X, lower, upper) or placed data. The lists that follow it have an item for each.
        verbose: log the metrics every so many rounds, to the logger "dtrain".
        xgb_model: a model, booster or file to add trees to.
        on_round: called in this thread after each round. It returns true to stop.
        retries: how many lost or frozen workers to recover from.
        ranks: train on this many workers, each with its own rank, instead of letting dtrain choose.
        name: what the job is called in `dtrain jobs`.
        checkpoint: a path at which to keep a recent checkpoint.
        resume: a checkpoint, or its path, to go on from.
        """
        spec, open_inputs = self.compile_fit(dict(locals()))

        def work(cluster: Cluster) -> Estimator:
            follower = Follower(on_round=on_round, verbose=verbose or False, checkpoint_path=checkpoint, job_name=name)
            return self.take_fitted(fit(cluster, spec, *open_inputs(), follower, resume))

        return self._on_cluster(work, needed=True)  # type: ignore[no-any-return]

    def compile_fit(self, given: Mapping[str, Any]) -> tuple[FitSpec, Callable[[], tuple[Data, list[Data]]]]:
        """Check `fit`'s arguments. Returns what to train, and a function that opens the data and evaluation sets."""
        if given["group"] is not None or given["eval_group"] is not None:
            raise InputError("Give each row's query in `qid` instead of `group`, as with xgboost.dask.")
        spec = self.compile(given["xgb_model"], given["feature_weights"])
        spec, X = replace(spec, retries=given["retries"], ranks=given["ranks"]), given["X"]
        roles = roles_of(*_ROLE_ARGUMENTS(given))
        evals = _evaluation_sets(*_EVALUATION_ARGUMENTS(given))

        def open_inputs() -> tuple[Data, list[Data]]:
            data, opened = open_data(spec, X, roles, "X"), []
            for number, (features, own) in enumerate(evals):
                is_same = features is X and own.keys() == roles.keys() and all(own[r] is roles[r] for r in roles)
                opened.append(data if is_same else open_data(spec, features, own, f"eval_set[{number}]"))
            return data, opened

        return spec, open_inputs

    def recipe(self) -> tuple[type[Estimator], dict[str, Any]]:
        """Return the class and parameters from which `from_recipe` makes this estimator again in another process."""
        return type(self), self.get_params()

    def compile(self, xgb_model: Any = None, feature_weights: Any = None) -> FitSpec:
        """Check the estimator's parameters, and return them as what a job trains."""
        params = _boosting_params(self) | ({} if feature_weights is None else {"feature_weights": feature_weights})
        return FitSpec.of(self.task, params, None if xgb_model is None else _as_model(xgb_model, self.task))

    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Any = None,
    ) -> Any:
        """Predict on the current Dask client or, with none, in this process."""
        return self.predict_as(
            "margin" if output_margin else "value", X, validate_features, base_margin, iteration_range
        )

    def apply(self, X: Any, iteration_range: Any = None) -> Any:
        """The leaf that each row reaches in each tree."""
        return self.predict_as("leaf", X, iteration_range=iteration_range)

    def explain(self, X: Any, *, base_margin: Any = None, iteration_range: Any = None, as_frame: bool = False) -> Any:
        """SHAP values, laid out as XGBoost's `pred_contribs`: a column for each of `transform`'s, then the bias.

        With `as_frame`, they come as a frame that names those columns.
        """
        output, model = _output("shap", iteration_range), self.model

        def work(cluster: Cluster | None) -> Any:
            values = predict(cluster, model, output, X, base_margin)
            return export.shap_frame(model, values, X) if as_frame else values

        return self._on_cluster(work, needed=False)

    def transform(self, X: Any) -> Any:
        """Return the features as the booster sees them, as a frame: text as categories, dates spelled out, no IDs."""
        return export.feature_frame(self.model.schema, X)

    def fit_transform(self, X: Any, y: Any = None, **arguments: Any) -> Any:
        """`fit`, then `transform`. scikit-learn expects this of all that has `transform`."""
        return self.fit(X, y, **arguments).transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns of `transform` and, but for the bias, of `explain`."""
        return np.array(export.feature_names(self.model.schema), dtype=object)

    def to_xgboost(self) -> xgboost.XGBModel:
        """Return a plain XGBoost estimator that takes the frame of `transform`, and needs no dtrain.

        A classifier predicts positions in its attribute `labels_`, which is this estimator's `classes_`.
        """
        return export.plain_estimator(self.model)

    def predict_as(
        self, kind: Any, X: Any, validate_features: bool = True, base_margin: Any = None, iteration_range: Any = None
    ) -> Any:
        """Columns are always matched by name where there are names, so `validate_features` has no effect."""
        output, model = _output(kind, iteration_range), self.model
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

    def take_fitted(self, fitted: Fitted) -> Self:
        """Become the estimator that a finished job has trained."""
        self._take(fitted.model)
        self.evals_result_, self.report_ = fitted.history, fitted.report
        return self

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
        return np.array(input_columns(self.model), dtype=object)

    @property
    def n_features_in_(self) -> int:
        return len(input_columns(self.model))

    @property
    def feature_importances_(self) -> np.ndarray:
        """A share for each of the caller's columns. A date's features count together, and an ID has none."""
        return input_importances(self.model, self.importance_type)

    @property
    def client(self) -> Any:
        """The one that was set, or the current one, or None. Stock raises then, even for `dir(model)`."""
        return self._client or current_client()

    @client.setter
    def client(self, client: Any) -> None:
        self._client = client

    def bound_to(self, cluster: Cluster) -> Self:
        """Return a shallow copy whose jobs run on a Trainer's cluster."""
        bound = copy.copy(self)
        bound._cluster, bound._model = cluster, self.model if self.__sklearn_is_fitted__() else None
        return bound

    def on_device(self, cluster: Cluster) -> Cluster:
        """Return a Trainer's cluster with this estimator's device, if it names one."""
        return replace(cluster, on_gpu=gpu.wanted(self.device)) if self.device else cluster

    def _on_cluster(self, work: Callable[[Any], Any], *, needed: bool) -> Any:
        if self._cluster is not None:
            return work(self.on_device(self._cluster))
        with ExitStack() as stack:
            client, handover = self._client or client_of_search(self), self._handover
            if client is None and handover is not None and (needed or handover.is_reachable):
                client = handover.connect(stack, self.limits.stall_timeout)
            return on_client(work, client, self.limits, on_gpu=gpu.wanted(self.device), may_start=needed)

    def __sklearn_clone__(self) -> Self:
        clone: Self = super().__sklearn_clone__()
        clone.__dict__.update(
            {name: own for name, own in vars(self).items() if name in ("limits", "_client", "_handover")}
        )
        note_cloning(self, clone)
        return clone

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cluster, unless joblib is sending this estimator to a child that must use it too."""
        state = {name: own for name, own in vars(self).items() if name not in _NOT_PICKLED}
        if backend := pickling_backend():
            client = self._client or (None if self._handover else current_client() or client_of_search(self))
            state |= {"limits": self.limits, "_handover": Handover.of(client, backend) if client else self._handover}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._handover is not None and self._handover.is_home:
            del self._handover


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
    adopted: Estimator = kind(**_boosting_params(estimator))
    if fitted:
        adopted._take(Model.of(estimator.get_booster(), adopted.task))
    return adopted


def _boosting_params(estimator: xgboost.XGBModel) -> dict[str, Any]:
    """Return an estimator's parameters, with a random forest's restated as one round of many trees."""
    params = estimator.get_params()
    if not any(kind.__name__.endswith(("XGBRFClassifier", "XGBRFRegressor")) for kind in type(estimator).__mro__):
        return params
    if estimator.early_stopping_rounds or estimator.callbacks:
        raise InputError("A random forest is a single round, so it takes neither early_stopping_rounds nor callbacks.")
    return params | {"n_estimators": 1, "num_parallel_tree": estimator.n_estimators or 100}


def from_recipe(recipe: Blob, fitted: Fitted) -> Estimator:
    """Make a detached fit's estimator from its packed class and parameters. For no class, the task decides."""
    try:
        kind, params = unpack(recipe)
    except (ImportError, AttributeError) as error:
        logger.warning("The estimator has its model but not its parameters, which can't be loaded here: %s", error)
        kind, params = None, {}
    usual = {each.task: each for each in (DaskXGBClassifier, DaskXGBRegressor, DaskXGBRanker)}
    estimator: Estimator = (kind or usual[fitted.model.schema.task])(**params)
    return estimator.take_fitted(fitted)


def _output(kind: Any, iteration_range: Any) -> Output:
    return Output(kind, None if iteration_range is None else (int(iteration_range[0]), int(iteration_range[1])))


def _as_model(given: Any, task: Task) -> Model:
    if isinstance(given, xgboost.XGBModel):
        return Model.of(given.get_booster(), task).with_missing(given.missing)
    return Model.of(given, task) if isinstance(given, xgboost.Booster) else Model.load(given, task)


def _evaluation_sets(eval_set: Any, *lists: Sequence[Any] | None) -> list[tuple[Any, dict[str, Any]]]:
    """Pair each evaluation set's features with its roles. The `lists` are of weights, base margins and queries."""
    items = [eval_set] if isinstance(eval_set, Dataset) else list(eval_set or ())
    if any(values is not None and len(values) != len(items) for values in lists):
        raise InputError(
            f"There are {len(items)} evaluation sets, so each list that goes with them needs as many items."
        )
    sets = []
    for number, item in enumerate(items):
        parts = [item] if isinstance(item, Dataset) else item
        if not isinstance(parts, list | tuple) or not 0 < len(parts) <= 3:
            raise InputError("eval_set must be a list, such as [(X_valid, y_valid)].")
        label, bounds = (parts[1], ()) if len(parts) == 2 else (None, parts[1:])
        sets.append((parts[0], roles_of(label, *(None if each is None else each[number] for each in lists), *bounds)))
    return sets


def open_data(spec: FitSpec, features: Any, roles: Mapping[str, Any], name: str) -> Data:
    """Check that features come with the roles that a fit needs, and open them unless they are placed data."""
    if not isinstance(features, Dataset):
        spec.check_roles(list(roles), name)
        return open_source(features, roles, name, spec.missing if spec.missing in (np.inf, -np.inf) else None)
    if roles:
        raise InputError(f"{name} is placed data, which has its own labels and weights. Give them to `place`.")
    return features
