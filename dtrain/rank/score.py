"""Jobs that predict. They read raw values, never a binned matrix, which is wrong outside its range."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dtrain.core.batch import Batch, Rows
from dtrain.core.folds import Fold
from dtrain.core.model import Model
from dtrain.core.output import Output, Scores
from dtrain.core.slots import Slot
from dtrain.rank.state import Rank, held_rows
from dtrain.system import gpu


def load(rank: Rank, model: Model, threads: int, on_gpu: bool) -> None:
    model.booster.set_param({"nthread": threads})
    gpu.configure(model.booster, on_gpu)
    rank.model = replace(model, on_gpu=on_gpu)


def score(rank: Rank, batch: Batch, outputs: Sequence[Output]) -> list[Scores]:
    assert rank.model is not None
    return rank.model.scores(batch, outputs)


def score_slots(rank: Rank, slots: Sequence[Slot], output: Output, fold: Fold | None) -> list[tuple[Rows, Scores]]:
    """The scores of each slot's rows in `fold`, with those rows' places in the dataset."""
    return [_score_slot(rank, slot, output, fold) for slot in slots]


def _score_slot(rank: Rank, slot: Slot, output: Output, fold: Fold | None) -> tuple[Rows, Scores]:
    assert rank.model is not None
    batch = rank.read(slot)
    rows = None if slot.bucket is None else np.asarray(batch.roles["row"], np.int64)
    if fold is not None:
        held = held_rows(batch, slot.start, fold, rank.model.schema)
        batch, rows = batch[held], held if rows is None else rows[held]
    scores = score(rank, batch, [output])[0] if batch.rows else Scores(rank.model.blank(output), Counter())
    return slice(slot.start, slot.start + slot.rows) if rows is None else slot.start + rows, scores
