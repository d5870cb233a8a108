"""What a prediction can ask for, and the forms in which it comes back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dtrain.core.batch import Array
from dtrain.core.schema import Schema


@dataclass(frozen=True)
class Output:
    """What to compute for each row. "value" is a regressor's prediction, or a class's position."""

    kind: Literal["value", "proba", "margin", "leaf", "shap"]
    rounds: tuple[int, int] | None = None

    def present(self, values: Array, schema: Schema, index: Any = None) -> Any:
        """Put the user's own labels for classes' positions, and a frame's index on a single column."""
        if self.kind == "value" and schema.classes:
            values = schema.class_array[values]
        if index is None or values.ndim > 1:
            return values
        import pandas as pd

        return pd.Series(values, index, values.dtype, "prediction")


@dataclass(frozen=True)
class Scores:
    values: Array
    unseen: Counter[str]  # by column, the cells whose category the model doesn't know

    @classmethod
    def joined(cls, parts: Sequence[Scores]) -> Scores:
        if len(parts) == 1:
            return parts[0]
        return cls(np.concatenate([part.values for part in parts]), sum((part.unseen for part in parts), Counter()))


def describe_unseen(unseen: Counter[str]) -> list[str]:
    return [
        f"Column {column!r} has {count:,} cells with a category not seen in training; they count as missing."
        for column, count in unseen.items()
    ]
