"""Metrics over all ranks' rows, where XGBoost would only average each rank's own figure.

XGBoost's link between ranks isn't encrypted, so only sums go over it. Labels and scores go through the driver.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import xgboost
from scipy import sparse
from xgboost import collective

from dtrain.core.batch import Array
from dtrain.core.wire import unpack
from dtrain.rank.pipe import Pipe

POOLED = ("auc", "aucpr")
# With up to this many positives both areas are exact. With more, they are off by about its inverse.
_MOST_THRESHOLDS = 1 << 18


def total(values: Array) -> Array:
    if not collective.is_distributed() or not values.size:
        return values
    return collective.allreduce(values, collective.Op.SUM).reshape(values.shape)


@dataclass(frozen=True)
class Contribution:
    """Rank to driver: once each rank has sent one, join them in rank order, and send that back."""

    rank: int
    values: Array
    for_all: bool  # or else only the first rank gets the whole


def gather(pipe: Pipe, values: Array, *, for_all: bool = False) -> Array:
    """Return all ranks' rows to the first rank, or to all. Any other gets none."""
    if not collective.is_distributed():
        return values
    pipe.post(Contribution(collective.get_rank(), values, for_all))
    pipe.send()
    return np.asarray(unpack(pipe.receive())) if for_all or collective.get_rank() == 0 else values[:0]


def area(pipe: Pipe, name: str, scores: Array, label: Array, weight: Array | None) -> tuple[float, float]:
    """Return the area under the ROC or precision-recall curve as XGBoost defines it, and the positives' weight.

    A row with the label 0.8 counts as 0.8 of a positive and 0.2 of a negative.
    """
    hits, hit_mass = _cumulative(scores, label, weight)
    misses, miss_mass = _cumulative(scores, 1 - label, weight)
    count, hit_total, miss_total = total(np.array([len(hits), hit_mass[-1], miss_mass[-1]], np.float64))
    if hit_total <= 0 or miss_total <= 0:
        return float("nan"), hit_total
    chosen = hits
    if count > _MOST_THRESHOLDS:
        marks = np.arange(0, hit_mass[-1], hit_total / _MOST_THRESHOLDS)
        chosen = hits[np.searchsorted(hit_mass, marks, side="right") - 1]
    thresholds = np.unique(gather(pipe, chosen, for_all=True))

    def below(values: Array, mass: Array) -> Array:
        """Return the weight below each threshold and the weight up to and including it, interleaved."""
        places = [np.searchsorted(values, thresholds, "left"), np.searchsorted(values, thresholds, "right")]
        return np.concatenate([[0], mass[np.column_stack(places).ravel()], mass[-1:]])

    hit_below, miss_below = total(np.array([below(hits, hit_mass), below(misses, miss_mass)]))
    gained = np.diff(hit_below)
    if name == "auc":
        return float((gained * (miss_below[:-1] + miss_below[1:])).sum() / (2 * hit_total * miss_total)), hit_total
    steps = np.flatnonzero(gained > 0)
    found, wrong = hit_below[-1] - hit_below[steps + 1], miss_below[-1] - miss_below[steps + 1]
    return _precision_integral(found, wrong, gained[steps], np.diff(miss_below)[steps]) / hit_total, hit_total


def _precision_integral(found: Array, wrong: Array, more_found: Array, more_wrong: Array) -> float:
    """Integrate precision over the positives found, where each step adds positives and negatives at a steady rate."""
    rows, more_rows = found + wrong, more_found + more_wrong
    step_precision = more_found / more_rows
    growth = np.log1p(more_rows / np.where(rows > 0, rows, np.inf))
    return float((step_precision * (more_found + (found - step_precision * rows) * growth)).sum())


def _cumulative(scores: Array, share: Array, weight: Array | None) -> tuple[Array, Array]:
    """Return the sorted scores of the rows that have a share in a class, and their running weight in it."""
    chosen = share != 0
    scores, mass = scores[chosen], share[chosen] if weight is None else share[chosen] * weight[chosen]
    if (mass == 1).all():
        return np.sort(scores), np.arange(len(scores) + 1, dtype=np.float64)
    order = np.argsort(scores)
    return scores[order], np.concatenate([[0], np.cumsum(mass[order], dtype=np.float64)])


class Evaluation:
    """One evaluation set on one rank. Every rank must make the same calls in the same order."""

    def __init__(self, pipe: Pipe, matrix: xgboost.DMatrix, *, grouped: bool, is_native: bool) -> None:
        self.matrix, self._pipe, self._grouped = matrix, pipe, grouped
        # A metric in XGBoost's own style may use the collective itself, so it runs on every rank.
        self._gather = partial(gather, pipe, for_all=is_native)

    @cached_property
    def _label(self) -> Array:
        label = self.matrix.get_label().reshape(self.matrix.num_row(), -1)
        return label[:, 0] if label.shape[1] == 1 else label

    @cached_property
    def _weight(self) -> Array | None:
        weight = self.matrix.get_weight()
        return weight if weight.size else None

    def pooled(self, name: str, scores: Array) -> float:
        label, weight = self._label, self._weight
        if scores.ndim == 1:
            return area(self._pipe, name, scores, label, weight)[0]
        if label.ndim == 2:
            return float(
                np.mean([area(self._pipe, name, s, y, weight)[0] for s, y in zip(scores.T, label.T, strict=True)])
            )
        # Each class against the rest. A class that these rows lack is passed over, where XGBoost would give NaN.
        areas, shares = np.array(
            [area(self._pipe, name, s, (label == k) * 1.0, weight) for k, s in enumerate(scores.T)]
        ).T
        present = shares > 0
        return float(np.average(areas[present], weights=shares[present] if name == "auc" else None))

    @cached_property
    def _gathered(self) -> tuple[int, Array, Array | None, Array]:
        """This rank's number of real rows, and as `gather` gives them all ranks' labels, weights and group sizes."""
        weight = self._weight
        padding = self.matrix.num_row() == 1 and weight is not None and not weight[0]
        rows = 0 if padding else self.matrix.num_row()
        weights = self._gather(np.empty(0, np.float32) if padding or weight is None else weight)
        sizes = self._gather(np.diff(self.matrix.get_uint_info("group_ptr"))[:rows].astype(np.int64))
        return rows, self._gather(self._label[:rows]), weights if weights.size else None, sizes

    @cached_property
    def _whole(self) -> xgboost.DMatrix:
        """A matrix with all ranks' labels, weights, queries and bounds, but not their features."""
        rows, label, weight, sizes = self._gathered
        bounds = {name: self.matrix.get_float_info(name)[:rows] for name in ("label_lower_bound", "label_upper_bound")}
        fields = {name: self._gather(values) for name, values in bounds.items()}
        fields |= {"label": label, "weight": np.empty(0) if weight is None else weight, "group": sizes}
        count = int(total(np.array([rows], np.int64))[0])
        matrix = xgboost.DMatrix(sparse.csr_matrix((count, self.matrix.num_col()), dtype=np.float32))
        matrix.set_info(**{name: values for name, values in fields.items() if values.size})
        return matrix

    def native(self, metric: Callable[..., Any], scores: Array) -> dict[str, float]:
        """Apply a metric in XGBoost's own style, which returns a name and a value or a list of those, to all rows."""
        matrix = self.matrix
        if collective.is_distributed():
            matrix, scores = self._whole, self._gather(scores[: self._gathered[0]])
        with self._pipe.user_code("the custom metric"):
            result = metric(scores, matrix)
        return {name: float(value) for name, value in (result if isinstance(result, list) else [result])}

    def prepare_custom(self, scores: Array) -> Callable[[Callable[..., Any], str], float]:
        """Gather all ranks' rows, and return a function that applies a metric in scikit-learn's style to them."""
        rows, label, weight, sizes = self._gathered
        scores = self._gather(scores[:rows])

        def by_group(metric: Callable[..., Any]) -> float:
            pairs = zip(*(np.split(values, np.cumsum(sizes)[:-1]) for values in (label, scores)), strict=True)
            return float(np.average([metric(y, s) if len(y) > 1 else 1.0 for y, s in pairs], weights=weight))

        def by_row(metric: Callable[..., Any]) -> float:
            return float(metric(label, scores) if weight is None else metric(label, scores, sample_weight=weight))

        def apply(metric: Callable[..., Any], name: str) -> float:
            with self._pipe.user_code(f"the metric {name}"):
                value = 0.0 if collective.get_rank() else by_group(metric) if self._grouped else by_row(metric)
            return float(total(np.array([value]))[0])

        return apply
