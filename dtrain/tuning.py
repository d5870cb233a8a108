"""`Trainer.tune`: a search that takes an estimator and gives one back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sklearn.base import clone

from dtrain.core.spec import FitSpec
from dtrain.errors import InputError
from dtrain.estimators import Estimator
from dtrain.job.cluster import Cluster
from dtrain.job.search import Plan, search
from dtrain.limits import seconds
from dtrain.report.notebook import usual_display
from dtrain.report.records import SearchReport

if TYPE_CHECKING:
    import optuna


@dataclass(frozen=True, repr=False)
class Search:
    best_estimator_: Estimator  # as its trial left it, so it hasn't seen the rows that were held out
    best_params_: dict[str, Any]  # those that the search chose
    best_score_: float
    study: optuna.Study
    report: SearchReport

    def __repr__(self) -> str:
        return f"<Search: {self.report.metric} {self.best_score_:.5g} with {self.best_params_}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def tune(cluster: Cluster, estimator: Estimator, given: Mapping[str, Any]) -> Search:
    """Run a search. `given` holds the arguments of `Trainer.tune`."""
    if not 0 < (fraction := given["valid_fraction"]) < 1:
        raise InputError(f"valid_fraction is {fraction!r}; it must be between 0 and 1.")
    data, evals = estimator.compile_fit(given)[1]()

    def with_params(params: Mapping[str, Any]) -> Estimator:
        changed: Estimator = clone(estimator).set_params(**params)
        return changed

    def compile_trial(params: Mapping[str, Any]) -> FitSpec:
        return replace(with_params(params).compile_fit(given)[0], held_out=None if evals else (0, fraction))

    budget = None if given["budget"] is None else seconds("budget", given["budget"])
    plan = Plan(
        estimator.get_params(), compile_trial, given["space"], given["trials"], budget, given["study"], given["name"]
    )
    found = search(cluster, plan, data, evals, usual_display())
    assert found.report.best is not None
    best = with_params(found.params).take_fitted(found.fitted)
    return Search(best, found.chosen, found.report.best.score, found.study, found.report)
