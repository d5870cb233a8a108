"""What a prediction can ask for, and the forms in which it comes back."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dtrain.core.batch import Array
from dtrain.core.schema import Schema

_UNCHECKED_BYTES = 16 << 20


@dataclass(frozen=True)
class Output:
    """What to compute for each row. "value" is a regressor's prediction, or a class's position."""

    kind: Literal["value", "proba", "margin", "leaf", "shap", "interactions"]
    rounds: tuple[int, int] | None = None
    native: bool = False  # a frame's scores take the form that `xgboost.dask.predict` gives them
    approximate: bool = False  # XGBoost's `approx_contribs`
    strict_shape: bool = False

    def present(self, values: Array, schema: Schema, index: Any = None) -> Any:
        """Replace class positions with the user's labels. Given an `index`, return pandas where that is usual."""
        if self.kind == "value" and schema.classes:
            values = schema.class_array[values]
        if index is None or values.ndim > 1 + self.native:
            return values
        import pandas as pd

        if values.ndim == 2:
            return pd.DataFrame(values, index)
        return pd.Series(values, index, values.dtype, 0 if self.native else "prediction")


@dataclass(frozen=True)
class Scores:
    values: Array
    unseen: Counter[str]  # by column, the cells whose category the model doesn't know


class ScoreTable:
    """Collects scores in one array that grows in place, so that they are never held twice."""

    def __init__(self, blank: Array, check_room: Callable[[int], None], rows: int = 0) -> None:
        """`check_room` is given a number of bytes before they are taken, and raises if there is no room for them."""
        self.values = np.zeros((0, *blank.shape[1:]), blank.dtype)
        self._check_room, self._filled = check_room, 0
        self._grow(rows)

    def expect(self, rows: int) -> None:
        """Raise if there would be no room for this many rows in all."""
        row_bytes = self.values.itemsize * math.prod(self.values.shape[1:])
        if rows * row_bytes > _UNCHECKED_BYTES:
            self._check_room((rows - len(self.values)) * row_bytes)

    def add(self, scores: Array) -> None:
        self._grow(end := self._filled + len(scores))
        self.values[self._filled : end], self._filled = scores, end

    def _grow(self, rows: int) -> None:
        if rows > len(self.values):
            self.expect(rows)
            self.values.resize((rows, *self.values.shape[1:]), refcheck=False)


def describe_unseen(unseen: Counter[str]) -> list[str]:
    return [
        f"Column {column!r} has {count:,} cells with a category not seen in training; they count as missing."
        for column, count in unseen.items()
    ]
