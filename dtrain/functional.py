"""`train`, `predict` and `inplace_predict` of `xgboost.dask`, with every call going through dtrain."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import distributed
import numpy as np
import xgboost

from dtrain.cluster.current import on_client
from dtrain.core.checkpoint import Checkpoint
from dtrain.core.model import Model
from dtrain.core.output import Output
from dtrain.core.spec import FitSpec, Native
from dtrain.errors import InputError, listing
from dtrain.job import predict as scoring
from dtrain.job.boost import Follower
from dtrain.job.cluster import Cluster
from dtrain.job.fit import fit
from dtrain.limits import Limits
from dtrain.matrices import DaskDMatrix
from dtrain.report.facts import Round
from dtrain.report.records import FitReport


class Trained(dict[str, Any]):
    """What `train` returns: "booster" and "history", and the fit's report as an attribute."""

    report_: FitReport


def train(
    client: Any,
    params: Mapping[str, Any] | Iterable[tuple[str, Any]],
    dtrain: DaskDMatrix,
    num_boost_round: int = 10,
    evals: Sequence[tuple[DaskDMatrix, str]] | None = None,
    obj: Callable[..., Any] | None = None,
    early_stopping_rounds: int | None = None,
    xgb_model: Any = None,
    verbose_eval: bool | int | None = True,
    callbacks: Sequence[Any] | None = None,
    custom_metric: Callable[..., Any] | None = None,
    coll_cfg: Any = None,
    *,
    maximize: bool | None = None,
    limits: Limits | None = None,
    on_round: Callable[[Round], object] | None = None,
    retries: int = 0,
    ranks: int | None = None,
    name: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: Checkpoint | str | os.PathLike[str] | None = None,
) -> Any:
    """Train a plain booster, as `xgboost.dask.train` does. Parameters and labels are taken as they are.

    `limits` are the matrix's unless given. The arguments that follow it are those of an estimator's `fit`.
    """
    evals = list(evals or ())
    if not all(isinstance(each, Sequence) and len(each) == 2 and isinstance(each[1], str) for each in evals):
        raise InputError("evals must be a list of matrices with names, such as [(dvalid, 'valid')].")
    for matrix in [dtrain, *(matrix for matrix, _ in evals)]:
        if not isinstance(matrix, DaskDMatrix):
            raise InputError(
                f"Expected dtrain's DaskDMatrix, but got {type(matrix).__module__}.{type(matrix).__name__}."
            )
    given = _as_dict(params)
    if dtrain.max_bin is not None and given.setdefault("max_bin", dtrain.max_bin) != dtrain.max_bin:
        raise InputError(f"max_bin is {given['max_bin']} in the parameters, but {dtrain.max_bin} in the matrix.")

    def work(cluster: Cluster | None) -> Trained:
        base = None if xgb_model is None else _as_model(xgb_model, cluster)
        known = base.schema.columns if base and base.schema.named else dtrain.feature_names
        for matrix in [dtrain, *(matrix for matrix, _ in evals)]:
            _check_names(matrix, known)
        task = "rank" if dtrain.has_queries else "regress"
        # These names mean nothing among native parameters, so they are free for the arguments that they stand for.
        arguments = {
            "n_estimators": num_boost_round,
            "early_stopping_rounds": early_stopping_rounds,
            "callbacks": callbacks,
            "coll_cfg": coll_cfg,
            "missing": None,
            "feature_types": dtrain.feature_types,
            "feature_weights": dtrain.feature_weights,
        }
        native = Native([label for _, label in evals], obj, custom_metric, maximize, dtrain.feature_names)
        objective = {"objective": base.kinds["objective"] if base else "reg:squarederror"}
        spec = FitSpec.of(task, objective | given | arguments, base and base.for_task(task), native)  # type: ignore[arg-type]
        fitted = fit(
            replace(cluster or dtrain.dataset.cluster, limits=limits or dtrain.limits),
            replace(spec, retries=retries, ranks=ranks),
            dtrain.dataset,
            [matrix.dataset for matrix, _ in evals],
            Follower(on_round=on_round, verbose=verbose_eval or False, checkpoint_path=checkpoint, job_name=name),
            resume,
        )
        trained = Trained(booster=fitted.model.plain_booster(base), history=fitted.history)
        if dtrain.feature_types is not None:
            trained["booster"].feature_types = dtrain.feature_types
        trained.report_ = fitted.report
        return trained

    return on_client(work, client, Limits())


def predict(
    client: Any,
    model: Any,
    data: Any,
    output_margin: bool = False,
    missing: float = np.nan,
    pred_leaf: bool = False,
    pred_contribs: bool = False,
    approx_contribs: bool = False,
    pred_interactions: bool = False,
    validate_features: bool = True,
    iteration_range: tuple[int, int] = (0, 0),
    strict_shape: bool = False,
    *,
    limits: Limits | None = None,
) -> Any:
    """As `xgboost.dask.predict`. `model` is a booster, a future of one, or what `train` returned."""
    asked = {"interactions": pred_interactions, "shap": pred_contribs, "leaf": pred_leaf}
    if sum(map(bool, asked.values())) > 1:
        raise InputError("Ask for one of pred_leaf, pred_contribs and pred_interactions at a time.")
    kind: Any = next((kind for kind, wanted in asked.items() if wanted), "margin" if output_margin else "value")
    output = Output(kind, iteration_range, native=True, approximate=approx_contribs, strict_shape=strict_shape)
    return _predict(client, model, data, output, missing, validate_features, None, limits)


def inplace_predict(
    client: Any,
    model: Any,
    data: Any,
    iteration_range: tuple[int, int] = (0, 0),
    predict_type: str = "value",
    missing: float = np.nan,
    validate_features: bool = True,
    base_margin: Any = None,
    strict_shape: bool = False,
    *,
    limits: Limits | None = None,
) -> Any:
    """As `xgboost.dask.inplace_predict`. `predict_type` is "value" or "margin"."""
    if predict_type not in ("value", "margin"):
        raise InputError(f'predict_type is {predict_type!r}; it must be "value" or "margin".')
    output = Output(predict_type, iteration_range, native=True, strict_shape=strict_shape)  # type: ignore[arg-type]
    return _predict(client, model, data, output, missing, validate_features, base_margin, limits)


def _predict(
    client: Any,
    given: Any,
    data: Any,
    output: Output,
    missing: float,
    by_name: bool,
    margin: Any,
    limits: Limits | None,
) -> Any:
    def work(cluster: Cluster | None) -> Any:
        model = _as_model(given, cluster).for_task("regress")
        model = model if by_name else replace(model, schema=replace(model.schema, named=False))
        assert output.rounds is not None
        first, last = map(int, output.rounds)
        whole = replace(output, rounds=(first, last or model.booster.num_boosted_rounds()))  # not only up to the best
        if not isinstance(data, DaskDMatrix):
            return scoring.predict(cluster, model.with_missing(missing), whole, data, margin)
        if margin is not None:
            raise InputError("A matrix has its own base_margin; give it when the matrix is made.")
        _check_names(data, model.schema.columns if model.schema.named else None)
        return scoring.predict_matrix(cluster or data.dataset.cluster, model, whole, data.dataset)

    return on_client(work, client, limits or (data.limits if isinstance(data, DaskDMatrix) else Limits()))


def _check_names(matrix: DaskDMatrix, known: Sequence[str] | None) -> None:
    """Refuse an array whose `feature_names` aren't the model's, since its columns are taken by position."""
    given = matrix.feature_names
    if given and known and given not in (list(known), matrix.dataset.columns):
        raise InputError(
            f"The matrix's feature_names are {listing(given)}, but the model's are {listing(known)}.\n"
            "Give the same columns in the same order."
        )


def _as_dict(params: Any) -> dict[str, Any]:
    """Copy native parameters. Given as pairs, they may name several metrics."""
    if isinstance(params, Mapping):
        return dict(params)
    pairs = list(params)
    return dict(pairs) | {"eval_metric": [value for name, value in pairs if name == "eval_metric"]}


def _as_model(given: Any, cluster: Cluster | None) -> Model:
    if isinstance(given, distributed.Future):
        given = (cluster.client if cluster else given.client).gather(given, direct=True)
    if isinstance(given, dict):
        given = given["booster"]
    if isinstance(given, xgboost.XGBModel):
        given = given.get_booster()
    if not isinstance(given, xgboost.Booster | str | os.PathLike | bytearray):
        raise InputError(f"Expected a Booster, or what `train` returned, but got {type(given).__name__}.")
    return Model.of(given, "regress") if isinstance(given, xgboost.Booster) else Model.load(given, "regress")
