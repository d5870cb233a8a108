"""Scoring rows a bounded number of bytes at a time, and collecting the scores in this process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from dask.utils import format_bytes

from dtrain.core.batch import Array, Batch
from dtrain.core.model import Model
from dtrain.core.output import Output, Scores, ScoreTable
from dtrain.core.slots import slices
from dtrain.errors import OutOfMemory
from dtrain.system.cgroup import free_bytes

STEP_BYTES = 8 << 20  # the most bytes of scores that are computed at once
SHAP_ROWS = 512  # SHAP values are slow, so even one batch is worth sharing out among workers


class Scorer:
    """Computes some outputs of one model. It counts unseen categories as it goes."""

    def __init__(self, model: Model, outputs: Sequence[Output]) -> None:
        for output in outputs:
            model.check(output)
        self.model, self.outputs, self.unseen = model, outputs, Counter[str]()
        self.blank = [model.blank(output) for output in outputs]  # empty, but of the right type and shape
        row_bytes = sum(blank.itemsize * int(np.prod(blank.shape[1:])) for blank in self.blank)
        self.is_slow = any(output.kind in ("shap", "interactions") for output in outputs)
        self.most_rows = max(min(STEP_BYTES // max(row_bytes, 1), SHAP_ROWS if self.is_slow else 1 << 30), 1)

    def table(self, rows: int = 0) -> ScoreTable:
        """Begin a table of the first output in this process, with room for `rows` rows."""
        return ScoreTable(self.blank[0], _check_room_here, rows)

    def here(self, batches: Iterator[Batch], deliver: Callable[[list[Array]], None]) -> None:
        """Score in this process. `deliver` gets each output's scores for consecutive rows."""
        for batch in batches:
            for part in slices(batch, self.most_rows):
                deliver(self.counted(self.model.scores(part, self.outputs)))

    def counted(self, scores: Sequence[Scores]) -> list[Array]:
        """Return the values of each output's scores, having added up their unseen categories."""
        self.unseen += scores[0].unseen
        return [each.values for each in scores]


def _check_room_here(more_bytes: int) -> None:
    if more_bytes > (free := free_bytes()):
        raise OutOfMemory(
            f"The scores need {format_bytes(more_bytes)} more in this process, which has only {format_bytes(free)}.\n"
            "Score fewer rows at a time, or stream them to a file with dtrain predict."
        )
