"""One table of cut values for all ranks, whichever rank holds which batch.

It takes two passes. The first adds up each column's weight. The second sorts each batch's columns and
notes a value at every step of that weight, so the points of all batches together are an
even summary of all the rows. What a batch gives depends only on the batch and the totals, and
summaries merge as sets, so neither the number of ranks nor the order of merging matters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtrain.core.batch import Array, Matrix, is_sparse, take, unique

_POINTS_A_BIN, _FEWEST_POINTS_A_BIN, _POINTS_A_BATCH, _MOST_POINTS = 16, 4, 4, 1 << 21
_GOLDEN = 0x9E3779B97F4A7C15
_SHUFFLE = 0x9E3779B1  # odd, so multiplying 32 bits by it can be undone
_SIGN = np.uint32(1 << 31)


def totals(x: Matrix, weight: Array | None) -> Array:
    """Return, for each column, the number and the total weight of the values that aren't missing."""
    x, weight = _without_zero_weights(x, weight)
    if is_sparse(x):
        known = ~np.isnan(x.data)
        each = None if weight is None else np.repeat(weight, np.diff(x.indptr))[known]
        return np.array([np.bincount(x.indices[known], w, x.shape[1]) for w in (None, each)], np.float64)
    result = np.empty((2, x.shape[1]))
    result[0], result[1] = len(x), len(x) if weight is None else weight.sum(dtype=np.float64)
    if len(x) and len(gaps := np.flatnonzero(np.isnan(x.min(axis=0)))):
        known = ~np.isnan(x.T[gaps])
        result[:, gaps] = np.count_nonzero(known, axis=1)
        if weight is not None:
            result[1, gaps] = known @ weight.astype(np.float64)
    return result


def steps(total: Array, max_bin: int, batches: int) -> Array:
    """Return, for each column, the weight between one point of the summary and the next."""
    count, weight = total
    wanted = max(_POINTS_A_BIN * max_bin, _POINTS_A_BATCH * batches)
    points = max(min(wanted, _MOST_POINTS // len(count)), _FEWEST_POINTS_A_BIN * max_bin)
    exact = np.where(count > 0, weight / np.clip(count, 1, points), 1)
    # Round to a power of two, so that the order in which the weights were added can't change the step.
    rounded: Array = np.exp2(np.round(np.log2(exact)))
    return rounded


@dataclass(frozen=True)
class Summary:
    """A sample of each column's values, from which the cuts are chosen.

    Each array holds keys: a column and a value packed into 64 bits, which sort as the pair does.
    """

    points: Array
    distinct: Array  # shuffled: all of a column's values, or the first `max_bin`, which depend only on the set
    ends: Array  # least and greatest values

    @classmethod
    def of(cls, x: Matrix, weight: Array | None, step: Array, max_bin: int, seed: int) -> Summary:
        values, weights, counts = _sorted(*_without_zero_weights(x, weight))
        columns = np.flatnonzero(counts)
        counts, step = counts[columns], step[columns]
        if not len(columns):
            return cls(*[np.empty(0, np.uint64)] * 3)
        ends = np.cumsum(counts)
        starts = ends - counts

        first = np.empty(len(values), bool)
        np.not_equal(values[1:], values[:-1], out=first[1:])
        first[starts] = True
        few = np.add.reduceat(first.view(np.uint8), starts, dtype=np.int32) <= max_bin
        few &= (step > 1) | (weights is not None)  # otherwise every value is a point already
        distinct = np.flatnonzero(first & np.repeat(few, counts)) if few.any() else starts[:0]

        # Each batch starts at another fraction of a step, so that their errors cancel.
        offset = ((int(mix(np.array([seed]))[0]) >> 40) + 0.5) / (1 << 24)
        running = None if weights is None else np.concatenate([[0], np.cumsum(weights, dtype=np.float64)])
        mass = counts if running is None else running[ends] - running[starts]
        taken = np.ceil(mass / step - offset).astype(np.int64)
        owner = np.repeat(np.arange(len(columns)), taken)
        targets = (np.arange(len(owner)) - (np.cumsum(taken) - taken)[owner] + offset) * step[owner]
        if running is None:
            points = starts[owner] + targets.astype(np.int64)
        else:
            points = np.searchsorted(running, running[starts][owner] + targets, side="right") - 1
        points = np.clip(points, starts[owner], ends[owner] - 1)

        def keys(at: Array) -> Array:
            return _keys(columns[np.searchsorted(ends, at, side="right")], values[at])

        edges = keys(np.concatenate([starts, ends - 1]))
        return cls(_keys(columns[owner], values[points]), _shuffled(keys(distinct), _SHUFFLE), edges)

    @classmethod
    def merge(cls, parts: Sequence[Summary], max_bin: int) -> Summary:
        distinct = unique(np.concatenate([part.distinct for part in parts]))
        early = np.ones(len(distinct), bool)
        early[max_bin:] = distinct[max_bin:] >> 32 != distinct[:-max_bin] >> 32
        ends = unique(np.concatenate([part.ends for part in parts]))
        edge = np.diff((ends >> 32).astype(np.int64), prepend=-1, append=-1) != 0
        points = np.concatenate([part.points for part in parts])
        return cls(points, distinct[early], ends[edge[:-1] | edge[1:]])

    def table(self, width: int, max_bin: int, *, sparse: bool) -> Matrix:
        """Return a table of at most `max_bin` values a column. Given so few, XGBoost makes a bin of each."""
        distinct = _shuffled(self.distinct, pow(_SHUFFLE, -1, 1 << 32))
        keys, weights = np.unique(np.concatenate([self.points, distinct, self.ends]), return_counts=True)
        firsts = np.arange(width + 1, dtype=np.uint64) << 32
        bounds = np.searchsorted(keys, firsts)
        keep = np.ones(len(keys), bool)
        for column in np.flatnonzero(np.diff(bounds) > max_bin).tolist():
            span = slice(bounds[column], bounds[column + 1])
            keep[span] = _choose_cuts(weights[span], max_bin)
        keys = keys[keep]
        values, bounds = _from_sortable(keys.astype(np.uint32)), np.searchsorted(keys, firsts)
        counts = np.diff(bounds)
        rows, height = np.arange(len(keys)) - np.repeat(bounds[:-1], counts), max(int(counts.max()), 1)
        if sparse:
            from scipy.sparse import csc_matrix

            return csc_matrix((values, rows, bounds), (height, width)).tocsr()
        table = np.full((height, width), np.nan, np.float32)
        table[rows, keys >> 32] = values
        return table


def mix(numbers: Array) -> Array:
    """Scramble 64-bit integers, one to one (SplitMix64's finaliser)."""
    z = numbers.astype(np.uint64) + np.uint64(_GOLDEN)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = z ^ (z >> 31)
    return mixed


def _choose_cuts(weights: Array, most: int) -> Array:
    """Mark up to `most` values that start bins of equal weight. A heavy value gets one to itself."""
    heavy, light, bins = np.zeros(len(weights), bool), weights, most - 1
    while light.max() * bins > 2 * (total := light.sum()):
        more = heavy | (light * bins > 2 * total)
        if (left := most - 1 - 2 * int(more.sum())) < 1:
            break
        heavy, light, bins = more, np.where(more, 0, weights), left
    place = (light.cumsum() - light) * bins // (total + 1)
    heavy[1:] |= heavy[:-1] | (place[1:] != place[:-1])
    heavy[0] = heavy[-1] = True
    return heavy


def _without_zero_weights(x: Matrix, weight: Array | None) -> tuple[Matrix, Array | None]:
    """Leave out rows of weight zero, as XGBoost's own sketch does."""
    if weight is None or weight.all():
        return x, weight
    rows = np.flatnonzero(weight)
    return take(x, rows), weight[rows]


def _sorted(x: Matrix, weight: Array | None) -> tuple[Array, Array | None, Array]:
    """Return the values that aren't missing, sorted column by column, their weights, and each column's count."""
    if is_sparse(x):
        known = np.flatnonzero(~np.isnan(x.data))
        keys, counts = _keys(x.indices[known], x.data[known]), np.bincount(x.indices[known], minlength=x.shape[1])
        if weight is None:
            return _from_sortable(np.sort(keys).astype(np.uint32)), None, counts
        order = known[np.argsort(keys)]
        return x.data[order], np.repeat(weight, np.diff(x.indptr))[order], counts
    if weight is None:
        values, weights = np.sort(x.T, axis=1), None
    else:
        # Sorting value and weight as one number is several times quicker than an argsort.
        pairs = (_to_sortable(x.T).astype(np.uint64) << 32) | weight.astype(np.float32).view(np.uint32)
        pairs.sort(axis=1)
        values, weights = (_from_sortable((pairs >> 32).astype(np.uint32)), pairs.astype(np.uint32).view(np.float32))
    if not (np.isnan(values[:, :1]).any() or np.isnan(values[:, -1:]).any()):
        return values.ravel(), None if weights is None else weights.ravel(), np.full(x.shape[1], len(x))
    known = ~np.isnan(values)
    return values[known], None if weights is None else weights[known], np.count_nonzero(known, axis=1)


def _to_sortable(values: Array) -> Array:
    bits = (values + np.float32(0)).view(np.uint32)  # adding zero turns -0.0 into 0.0
    ordered: Array = bits ^ ((bits.view(np.int32) >> 31).view(np.uint32) | _SIGN)
    return ordered


def _from_sortable(bits: Array) -> Array:
    values: Array = bits ^ ((~bits.view(np.int32) >> 31).view(np.uint32) | _SIGN)
    return values.view(np.float32)


def _keys(columns: Array, values: Array) -> Array:
    keys: Array = (columns.astype(np.uint64) << 32) | _to_sortable(values)
    return keys


def _shuffled(keys: Array, factor: int) -> Array:
    """Return keys of the same columns, with the values' bits scrambled so that they sort in another order."""
    shuffled: Array = (keys >> 32 << 32) | (keys.astype(np.uint32) * np.uint32(factor))
    return shuffled
