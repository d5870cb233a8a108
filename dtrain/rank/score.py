"""Calls that predict. They read raw values, never a binned matrix, which is wrong outside its range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dtrain.core.batch import Batch, Rows
from dtrain.core.folds import Fold
from dtrain.core.model import Model
from dtrain.core.output import Output, Scores
from dtrain.core.slots import Slot
from dtrain.core.wire import Blob, unpack
from dtrain.rank.state import Rank, held_rows
from dtrain.system import gpu


def load(rank: Rank, packed: Blob, threads: int, on_gpu: bool) -> None:
    model: Model = unpack(packed)
    model.booster.set_param({"nthread": threads})
    gpu.configure(model.booster, on_gpu)
    rank.model = replace(model, on_gpu=on_gpu)


def score(rank: Rank, batch: Batch, outputs: Sequence[Output]) -> list[Scores]:
    assert rank.model is not None
    return rank.model.scores(batch, outputs)


def score_stored(
    rank: Rank, pieces: Sequence[tuple[Slot, range]], output: Output, fold: Fold | None
) -> list[tuple[Rows, Scores]]:
    """Score a range of each slot's rows, or those of them in `fold`. Returns their places in the dataset too."""
    assert rank.model is not None
    scored: list[tuple[Rows, Scores]] = []
    for slot, span in pieces:
        batch = rank.read(slot)
        rows: Rows = slice(span.start, span.stop)
        if fold is not None:
            held = held_rows(batch, slot.start, fold, rank.model.schema)
            rows = held[(span.start <= held) & (held < span.stop)]
        if (part := batch[rows]).rows:
            places = np.arange(slot.rows) if slot.bucket is None else np.asarray(batch.roles["row"], np.int64)
            scored.append((slot.start + places[rows], score(rank, part, [output])[0]))
    return scored
