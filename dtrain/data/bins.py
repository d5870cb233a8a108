"""One table of cut values for all ranks, whichever rank holds which batch.

Two passes. The first adds up each column's weight. The second sorts each batch's columns and
notes a value at every step of that weight, so the points of all batches together are an
even summary of all the rows. What a batch gives depends only on the batch and the totals, and
summaries merge as sets, so neither the number of ranks nor the order of merging matters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtrain.data.batch import Array, Matrix, is_sparse, take

_POINTS_A_BIN, _POINTS_A_BATCH, _MOST_POINTS = 16, 4, 1 << 22
_GOLDEN = 0x9E3779B97F4A7C15
_SIGN = np.uint32(1 << 31)


def totals(x: Matrix, weight: Array | None) -> Array:
    """For each column, the number and the weight of the values that aren't missing."""
    x, weight = _weighty(x, weight)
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
    """The weight between one point and the next, for each column."""
    count, weight = total
    points = max(_POINTS_A_BIN * max_bin, min(_POINTS_A_BATCH * batches, _MOST_POINTS // len(count)))
    exact = np.where(count > 0, weight / np.clip(count, 1, points), 1)
    # A power of two, so that the order in which the weights were added can't show.
    rounded: Array = np.exp2(np.round(np.log2(exact)))
    return rounded


@dataclass(frozen=True)
class Summary:
    """Each array holds keys: a column and a value in 64 bits that sort as the pair does."""

    points: Array
    distinct: Array  # all of a column's values, or a choice of `max_bin` that depends only on the set
    ends: Array  # least and greatest values

    @classmethod
    def of(cls, x: Matrix, weight: Array | None, step: Array, max_bin: int, seed: int) -> Summary:
        values, weights, counts = _sorted(*_weighty(x, weight))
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

        return cls(keys(points), keys(distinct), keys(np.concatenate([starts, ends - 1])))

    @classmethod
    def merge(cls, parts: Sequence[Summary], max_bin: int) -> Summary:
        distinct = _unique(np.concatenate([part.distinct for part in parts]))
        distinct = distinct[np.lexsort((mix(distinct), distinct >> 32))]
        columns = distinct >> 32
        place = np.arange(len(distinct)) - np.searchsorted(columns, columns)
        ends = _unique(np.concatenate([part.ends for part in parts]))
        edge = np.diff((ends >> 32).astype(np.int64), prepend=-1, append=-1) != 0
        points = np.concatenate([part.points for part in parts])
        return cls(points, distinct[place < max_bin], ends[edge[:-1] | edge[1:]])

    def table(self, width: int, max_bin: int, *, sparse: bool) -> Matrix:
        """At most `max_bin` values a column. Given so few, XGBoost makes a bin of each."""
        keys, weights = np.unique(np.concatenate([self.points, self.distinct, self.ends]), return_counts=True)
        columns, values = _unkeys(keys)
        bounds = np.searchsorted(columns, np.arange(width + 1))
        keep = np.ones(len(keys), bool)
        for column in np.flatnonzero(np.diff(bounds) > max_bin):
            span = slice(bounds[column], bounds[column + 1])
            keep[span] = _choose(weights[span], max_bin)
        columns, values = columns[keep], values[keep]
        rows = np.arange(len(columns)) - np.searchsorted(columns, columns)
        shape = (int(rows.max(initial=0)) + 1, width)
        if sparse:
            from scipy.sparse import csr_matrix

            return csr_matrix((values, (rows, columns)), shape=shape)
        table = np.full(shape, np.nan, np.float32)
        table[rows, columns] = values
        return table


def mix(numbers: Array) -> Array:
    """Scramble 64-bit integers, one to one (SplitMix64's finaliser)."""
    z = numbers.astype(np.uint64) + np.uint64(_GOLDEN)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = z ^ (z >> 31)
    return mixed


def _choose(weights: Array, most: int) -> Array:
    """Mark up to `most` values that start bins of equal weight. A heavy value gets one to itself."""
    heavy = np.zeros(len(weights), bool)
    while True:
        light = np.where(heavy, 0, weights)
        bins = most - 1 - 2 * int(heavy.sum())
        more = heavy | (light * bins > 2 * light.sum())
        if more.sum() == heavy.sum() or most - 1 - 2 * more.sum() < 1:
            break
        heavy = more
    chosen: Array = np.diff((np.cumsum(light) - light) * bins // (light.sum() + 1), prepend=-1) > 0
    chosen |= heavy
    chosen[1:] |= heavy[:-1]
    chosen[-1] = True
    return chosen


def _weighty(x: Matrix, weight: Array | None) -> tuple[Matrix, Array | None]:
    """Leave out rows of weight zero, as XGBoost's own sketch does."""
    if weight is None or weight.all():
        return x, weight
    rows = np.flatnonzero(weight)
    return take(x, rows), weight[rows]


def _sorted(x: Matrix, weight: Array | None) -> tuple[Array, Array | None, Array]:
    """The values that aren't missing, column after column; their weights; each column's count."""
    if is_sparse(x):
        known = np.flatnonzero(~np.isnan(x.data))
        order = known[np.argsort(_keys(x.indices[known], x.data[known]))]
        weights = None if weight is None else np.repeat(weight, np.diff(x.indptr))[order]
        return x.data[order], weights, np.bincount(x.indices[known], minlength=x.shape[1])
    if weight is None:
        values, weights = np.sort(x.T, axis=1), None
    else:
        # Sorting value and weight as one number is several times quicker than an argsort.
        pairs = (_ordered(x.T).astype(np.uint64) << 32) | weight.astype(np.float32).view(np.uint32)
        pairs.sort(axis=1)
        values, weights = (
            _unordered((pairs >> 32).astype(np.uint32)),
            pairs.astype(np.uint32).view(np.float32),
        )
    if not (np.isnan(values[:, :1]).any() or np.isnan(values[:, -1:]).any()):
        return values.ravel(), None if weights is None else weights.ravel(), np.full(x.shape[1], len(x))
    known = ~np.isnan(values)
    return values[known], None if weights is None else weights[known], np.count_nonzero(known, axis=1)


def _unique(keys: Array) -> Array:
    """As np.unique, which hashes integers and is slower for it."""
    keys = np.sort(keys)
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def _ordered(values: Array) -> Array:
    bits = (values + np.float32(0)).view(np.uint32)  # adding zero turns -0.0 into 0.0
    ordered: Array = bits ^ ((bits.view(np.int32) >> 31).view(np.uint32) | _SIGN)
    return ordered


def _unordered(bits: Array) -> Array:
    values: Array = bits ^ ((~bits.view(np.int32) >> 31).view(np.uint32) | _SIGN)
    return values.view(np.float32)


def _keys(columns: Array, values: Array) -> Array:
    keys: Array = (columns.astype(np.uint64) << 32) | _ordered(values)
    return keys


def _unkeys(keys: Array) -> tuple[Array, Array]:
    return (keys >> 32).astype(np.int64), _unordered(keys.astype(np.uint32))
