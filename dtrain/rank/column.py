"""Calls that read one column of stored rows, from which the caller works out its folds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dtrain.core.batch import Array, Coded
from dtrain.core.schema import Categories
from dtrain.core.slots import Slot
from dtrain.rank.state import Rank, row_numbers


def begin(rank: Rank) -> None:
    """Do nothing. A job that takes a rank on demand must name a first call, and reading needs none."""


def read(rank: Rank, slot: Slot, column: str | int, labels: Sequence[str]) -> tuple[Array, Array]:
    """Return the numbers of a slot's rows, and their values of a role, or of the feature at a position.

    A text label becomes its position in `labels`, and a date its seconds in UTC.
    """
    batch = rank.read(slot)
    values = batch.roles[column] if isinstance(column, str) else batch.special.get(column, batch.x[:, column])
    if isinstance(values, Coded):
        values = values.positions_in(Categories(labels).array)
    elif isinstance(column, int) and column in batch.zoned:
        values = values - np.nan_to_num(batch.zoned[column].offset_seconds)
    return row_numbers(batch, slot.start), values
