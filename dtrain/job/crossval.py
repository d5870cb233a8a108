"""Cross-validation. A fold is a rule that each rank applies to its own rows, so no row is sent again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
from xgboost.callback import EarlyStopping

from dtrain.core.batch import Array
from dtrain.core.folds import Split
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
from dtrain.job.lanes import hold, side_by_side
from dtrain.job.observers import announce
from dtrain.job.score import score_placed
from dtrain.job.splits import with_stopping_rows
from dtrain.report.recorder import Silent
from dtrain.report.records import CrossValidationReport, FitReport

_STOPPING_SHARE = 0.1

Folds = int | Callable[[Dataset], Sequence[Split]]  # how many, or a function that lists their rows


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """Each row's prediction comes from the model that didn't see it. Rows are in the data's order.

    A row that several folds scored has the last one's. One that none scored has fold -1, and NaN or None.
    """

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


def cross_validate(cluster: Cluster, spec: FitSpec, data: Data, folds: Folds, follower: Follower) -> CrossValidation:
    if spec.rounds < 1:
        raise InputError("Cross-validation needs at least one round.")
    if spec.early_stopping_rounds or any(isinstance(each, EarlyStopping) for each in spec.callbacks):
        spec = replace(spec, stopping_share=_STOPPING_SHARE)  # stopping on the rows that score it would flatter a fold

    with ExitStack() as stack:
        placed, threads = hold(stack, cluster, data, follower.display)
        # `on_round` must see the folds in order, and in the caller's thread.
        in_turn = follower.on_round is not None or spec.pruners or spec.on_gpu or cluster.on_gpu
        parts = _fold_specs(cluster, spec, placed, folds)
        return _fit_folds(cluster, parts, placed, follower, 1 if in_turn else threads // (spec.ranks or 1))


def _fold_specs(cluster: Cluster, spec: FitSpec, data: Dataset, folds: Folds) -> list[FitSpec]:
    if callable(folds):
        splits = with_stopping_rows(cluster, spec, data, folds(data)) if spec.stopping_share else folds(data)
        return [replace(spec, split=split) for split in splits]
    if not 2 <= folds <= data.rows:
        raise InputError(f"folds is {folds}; it must be at least 2, and at most the {data.rows:,} rows.")
    return [replace(spec, held_out=(number / folds, (number + 1) / folds)) for number in range(folds)]


def _fit_folds(
    cluster: Cluster, parts: Sequence[FitSpec], data: Dataset, follower: Follower, at_once: int
) -> CrossValidation:
    folds = len(parts)
    reports: dict[int, FitReport] = {}
    held_out: dict[int, tuple[Array, Array]] = {}  # by fold, the numbers of its rows and their scores
    models: list[Model] = []  # only the last fold's

    def recover(driver: Driver, error: DtrainError) -> bool:
        return isinstance(error, WorkerLost | FitStalled) and driver.attempt < parts[0].retries

    def one_fold(number: int, is_shown: bool) -> None:
        async def score(driver: Driver) -> tuple[Array, Array]:
            placement = await data.claim(driver)
            return await score_placed(driver, scorer, placement, part.folds(placement.profile, model.schema)[1][0])

        part, own = parts[number], follower if is_shown else replace(follower, display=Silent())
        fitted = fit(cluster, part, data, follower=own, announced=False)
        reports[number], model = fitted.report, fitted.model
        models.extend([model] * (number == folds - 1))
        scorer = Scorer(model, [Output("proba" if model.schema.classes else "value")])
        scores, is_scored = drive(cluster, score, "predict", recover=recover)
        held_out[number] = np.flatnonzero(is_scored), scores[is_scored]

    report = CrossValidationReport()
    try:
        try:
            side_by_side(one_fold, iter(range(folds)), min(at_once, folds))
        finally:
            for number in sorted(reports):
                report.add(reports[number])
    except BaseException as error:
        if (failed := getattr(error, "report", None)) is not None:
            report.fits = [*report.fits, failed]
        report.fail(error)
        announce(report)
        raise
    report.status, (model,), first = "ok", models, held_out[0][1]
    announce(report)
    values = np.full((data.rows, *first.shape[1:]), np.nan, first.dtype)
    numbers = np.full(data.rows, -1, np.min_scalar_type(-folds))
    for number, (rows, scores) in sorted(held_out.items()):
        values[rows], numbers[rows] = scores, number
    if not model.schema.classes:
        return CrossValidation(report, values, None, numbers, model)
    classes = model.schema.class_array[model.decide(values)]
    if (is_unscored := numbers < 0).any():
        classes = classes.astype(object)
        classes[is_unscored] = None
    return CrossValidation(report, classes, values, numbers, model)
