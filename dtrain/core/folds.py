"""Folds, as rules that each rank applies to its own rows."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import xxhash

from dtrain.core.batch import Array
from dtrain.core.bins import mix


@dataclass(frozen=True)
class Fold:
    """Selects rows by their lot, a pseudo-random number in [0, 1) that each row or query group draws.

    It takes the lots in [low, high) or, if not `held_out`, all the others. A range past 1 wraps round to 0.
    """

    low: float
    high: float
    held_out: bool
    stratified: bool
    seed: int = 0
    groups: tuple[int, ...] = ()  # every query group, sorted, if so few that chance could split them unevenly

    @property
    def share(self) -> float:
        """About what part of all the rows it takes."""
        return self.high - self.low if self.held_out else 1 - self.high + self.low

    def rows(self, start: int, rows: int, label: Array | None, group: Array | None) -> Array:
        """Return the positions of this fold's rows in the batch that begins at row `start` of its dataset."""
        salt = mix(np.array([self.seed]))
        if group is not None and self.groups:
            known = np.array(self.groups, np.int64)
            places = np.argsort(np.argsort(mix(known.view(np.uint64) ^ salt)))
            lots = (places[np.searchsorted(known, group)] + 0.5) / len(known)
        elif group is not None:
            lots = mix(group.view(np.uint64) ^ salt) / 2.0**64
        else:
            # Each class's rows are spread evenly over [0, 1), in a shuffled order.
            strata = label if self.stratified and label is not None and label.ndim == 1 else np.zeros(rows)
            shuffle = mix(np.arange(start, start + rows, dtype=np.uint64) ^ salt)
            order = np.lexsort((shuffle, strata))
            _, firsts, counts = np.unique(strata[order], return_index=True, return_counts=True)
            offsets = mix(shuffle[order[firsts]]) / 2.0**64
            lots = np.empty(rows)
            lots[order] = (np.arange(rows) - np.repeat(firsts - offsets, counts)) / np.repeat(counts, counts)
        lots = np.minimum(lots, np.nextafter(1, 0))
        return np.flatnonzero((((self.low <= lots) & (lots < self.high)) | (lots < self.high - 1)) == self.held_out)


@dataclass(frozen=True)
class RowSet:
    """Some of a dataset's rows, as a bit for each row."""

    bits: bytes = field(repr=False)
    count: int
    total: int
    digest: int  # of the bits, since a matrix's key is made from the repr

    @classmethod
    def where(cls, mask: Array) -> Self:
        bits = np.packbits(mask, bitorder="little").tobytes()
        return cls(bits, int(mask.sum()), len(mask), xxhash.xxh3_128_intdigest(bits))

    @classmethod
    def of(cls, rows: Any, total: int) -> Self:
        """Make the set that an array of positions, or a mask, selects."""
        mask, rows = np.zeros(total, bool), np.asarray(rows)
        if not rows.size or not (selected := len(mask[rows])):
            raise ValueError("a split has no rows to train on, or none to test on.")
        mask[rows] = True
        if mask.sum() < selected:
            raise ValueError("a split names a row twice. To repeat rows, use sample_weight.")
        return cls.where(mask)

    def has(self, rows: Array) -> Array:
        """Return whether each of these row numbers is in the set."""
        found: Array = np.frombuffer(self.bits, np.uint8)[rows >> 3] >> (rows & 7) & 1 == 1
        return found


@dataclass(frozen=True)
class Split:
    """The rows to train on and those to test on. Any others play no part."""

    train: RowSet
    test: RowSet
    stopping: RowSet | None = None  # the rows that decide early stopping, if not the test rows


@dataclass(frozen=True, kw_only=True)
class ListedFold(Fold):
    """A fold that takes only those of its rows that are also in `among`."""

    among: RowSet

    @classmethod
    def of(cls, rows: RowSet) -> Self:
        return cls(0, 1, True, False, among=rows)

    @property
    def share(self) -> float:
        return super().share * self.among.count / self.among.total
