"""Cross-validation. A fold is a rule that each rank applies to its own rows, so no row is sent again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from xgboost.callback import EarlyStopping

from dtrain.core.batch import Array
from dtrain.core.model import Model
from dtrain.core.output import Output
from dtrain.core.scorer import Scorer
from dtrain.core.spec import FitSpec
from dtrain.errors import DtrainError, FitStalled, InputError, WorkerLost
from dtrain.job.boost import Follower
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.driver import Driver, drive
from dtrain.job.fit import Data, fit
from dtrain.job.score import score_placed
from dtrain.report.records import CrossValidationReport

_STOPPING_SHARE = 0.1


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """Each row's prediction comes from the model that didn't see it. Rows are in the data's order."""

    report: CrossValidationReport
    predictions: Array
    proba: Array | None
    folds: Array  # the number of each row's fold
    model: Model  # the last fold's

    @property
    def scores(self) -> dict[str, list[float]]:
        """By metric, each fold's score at its best round, or else at its last."""
        return self.report.scores

    def __repr__(self) -> str:
        return f"<CrossValidation: {self.report.summary()}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def cross_validate(cluster: Cluster, spec: FitSpec, data: Data, folds: int, follower: Follower) -> CrossValidation:
    if spec.rounds < 1:
        raise InputError("Cross-validation needs at least one round.")
    if spec.early_stopping_rounds or any(isinstance(each, EarlyStopping) for each in spec.callbacks):
        spec = replace(spec, stopping_share=_STOPPING_SHARE)  # stopping on the rows that score it would flatter a fold
    if not isinstance(data, Dataset):
        with drive(cluster, partial(Dataset.place, source=data), "place", follower.display) as placed:
            return _fit_folds(cluster, spec, placed, folds, follower)
    lease = drive(cluster, data.pin, "place", follower.display)  # its name may be taken over between two folds
    try:
        return _fit_folds(cluster, spec, data, folds, follower)
    finally:
        lease.release()


def _fit_folds(cluster: Cluster, spec: FitSpec, data: Dataset, folds: int, follower: Follower) -> CrossValidation:
    if not 2 <= folds <= data.rows:
        raise InputError(f"folds is {folds}; it must be at least 2, and at most the {data.rows:,} rows.")

    async def score_held_out(driver: Driver) -> tuple[Array, Array]:
        placement = await data.claim(driver)
        return await score_placed(driver, scorer, placement, part.folds(placement.profile, schema)[1][0])

    def recover(driver: Driver, error: DtrainError) -> bool:
        return isinstance(error, WorkerLost | FitStalled) and driver.attempt < spec.retries

    report, values, numbers = CrossValidationReport(), None, np.zeros(data.rows, np.min_scalar_type(folds))
    try:
        for number in range(folds):
            part = replace(spec, held_out=(number / folds, (number + 1) / folds))
            fitted = fit(cluster, part, data, follower=follower)
            model, schema = fitted.model, fitted.model.schema
            report.add(fitted.report)
            scorer = Scorer(model, [Output("proba" if schema.classes else "value")])
            scores, scored = drive(cluster, score_held_out, "predict", recover=recover)
            values = scores if values is None else values
            values[scored], numbers[scored] = scores[scored], number
    except BaseException as error:
        if (failed := getattr(error, "report", None)) is not None:
            report.fits = [*report.fits, failed]
        report.fail(error)
        raise
    assert values is not None
    report.status = "ok"
    if not schema.classes:
        return CrossValidation(report, values, None, numbers, model)
    return CrossValidation(report, schema.class_array[model.decide(values)], values, numbers, model)
