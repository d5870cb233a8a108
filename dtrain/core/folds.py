"""Folds, as rules that each rank applies to its own rows."""

from dataclasses import dataclass

import numpy as np

from dtrain.core.batch import Array
from dtrain.core.bins import mix


@dataclass(frozen=True)
class Fold:
    """The rows whose lot falls in [low, high) or, if not `held_out`, all the others. Past 1, it goes on from 0."""

    low: float
    high: float
    held_out: bool
    stratified: bool
    seed: int = 0
    groups: tuple[int, ...] = ()  # all of them, sorted, if so few that chance could share them out unevenly

    def rows(self, start: int, rows: int, label: Array | None, group: Array | None) -> Array:
        """Choose among the rows of the batch that begins at row `start` of its dataset."""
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
