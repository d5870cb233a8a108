"""Cross-validation. A fold is a rule that each rank applies to its own rows, so no row is sent again."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from xgboost.callback import EarlyStopping

from dtrain.core.batch import Array
from dtrain.core.model import Model
from dtrain.core.output import Output
from dtrain.errors import InputError
from dtrain.job.call import Call, Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.fit import Plan, fit
from dtrain.job.place import place_and_keep
from dtrain.job.predict import score_placed
from dtrain.report.recorder import Recorder
from dtrain.report.records import CrossValidationReport

_STOPPING_SHARE = 0.1


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """Each row's prediction comes from the model that didn't see it. Rows are in the data's order."""

    report: CrossValidationReport
    predictions: Array
    proba: Array | None
    folds: Array  # each row's
    model: Model  # the last fold's

    @property
    def scores(self) -> dict[str, list[float]]:
        """By metric, each fold's score at its best round, or else at its last."""
        return self.report.scores

    def __repr__(self) -> str:
        return f"<CrossValidation: {self.report.summary()}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def cross_validate(cluster: Cluster, plan: Plan, folds: int, *, stratified: bool) -> CrossValidation:
    if not isinstance(data := plan.data, Dataset):
        with Call(cluster, Recorder(plan.display)) as call:
            placed = place_and_keep(call, data)
        with placed:
            return cross_validate(cluster, replace(plan, data=placed), folds, stratified=stratified)
    report = CrossValidationReport()
    if not 2 <= folds <= data.rows:
        raise InputError(f"folds is {folds}; it must be at least 2, and at most the {data.rows:,} rows.")
    if plan.recipe.rounds < 1 or plan.checkpoint or plan.resume or plan.evals:
        raise InputError("Cross-validation needs at least one round, and takes no eval_set, checkpoint or resume.")
    if plan.recipe.early_stopping_rounds or any(isinstance(each, EarlyStopping) for each in plan.recipe.callbacks):
        plan = replace(plan, stopping_share=_STOPPING_SHARE)  # stopping on the rows that score it would flatter a fold
    values, numbers = None, np.zeros(data.rows, np.min_scalar_type(folds))
    try:
        for number in range(folds):
            part = replace(plan, held_out=(number / folds, (number + 1) / folds), stratified=stratified)
            fitted = fit(cluster, part)
            model, schema = fitted.model, fitted.model.schema
            report.add(fitted.report)
            with Call(cluster) as call:
                placement = data.use(call)
                fold = part.folds(placement.profile, schema)[1][0]
                output = Output("proba" if schema.classes else "value")
                scores, scored = score_placed(call, model, output, placement, fold, Counter())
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
