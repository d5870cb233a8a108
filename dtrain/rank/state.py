"""What a rank keeps between calls, and how it reads its shards."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dtrain.core import prepare
from dtrain.core.batch import Array, Batch, Matrix, concat
from dtrain.core.folds import Fold, ListedFold
from dtrain.core.schema import Schema
from dtrain.core.slots import Slot
from dtrain.core.wire import read_blob, unpack
from dtrain.rank.pipe import Pipe
from dtrain.system import freshness, scratch

if TYPE_CHECKING:
    import xgboost

    from dtrain.core.model import Model
    from dtrain.rank.threads import Threads


@dataclass(frozen=True)
class View:
    """One rank's rows of a dataset, as one model sees them."""

    dataset: str  # the key of its own shard; a matrix is kept for as long as the worker has that
    slots: Sequence[Slot]
    schema: Schema
    fold: Fold | None = None
    muted: Sequence[int] = ()  # features that are made constant, so that no tree splits on them

    @property
    def shards(self) -> list[str]:
        return sorted({slot.shard for slot in self.slots})


@dataclass(frozen=True)
class Block:
    seed: int  # the same whichever rank holds the block
    x: Matrix
    roles: dict[str, Array]


@dataclass(frozen=True)
class Census:
    """The counts from the first pass over a rank's training rows."""

    rows: int
    blocks: int
    totals: Array
    unseen: Counter[str]  # by column, the cells whose category the model doesn't know


@dataclass(frozen=True)
class Cached:
    dataset: str
    matrix: xgboost.DMatrix
    unseen: Counter[str]


class Rank:
    def __init__(self, pipe: Pipe, threads: Threads, cache_folder: Path) -> None:
        self.pipe, self.threads = pipe, threads
        self._cache_folder = cache_folder
        self.descriptors: dict[str, int] = {}
        self.matrices: dict[str, Cached] = {}
        self.censuses: dict[str, Census] = {}
        self.model: Model | None = None
        self.tracker: xgboost.RabitTracker | None = None
        self.communicator: xgboost.collective.CommunicatorContext | None = None
        self._own_modules = set(sys.modules)
        self._user_modules: dict[str, freshness.Stamp] = {}

    def note_user_modules(self) -> None:
        """Remember the files that the user's code has imported, so that the worker can tell when they change."""
        self._user_modules |= freshness.stamps(sys.modules.keys() - self._own_modules - self._user_modules.keys())

    def tidy(self, live: frozenset[str]) -> tuple[frozenset[str], dict[str, freshness.Stamp]]:
        """Drop all that doesn't come from the live shards. Return the shards still in use, and the user's modules."""
        self._leave_peers()
        self.model = None
        self.matrices = {key: kept for key, kept in self.matrices.items() if kept.dataset in live}
        self.censuses = {key: census for key, census in self.censuses.items() if key in self.matrices}
        return_memory()
        return frozenset(cached.dataset for cached in self.matrices.values()), self._user_modules

    def _leave_peers(self) -> None:
        """Close the last fit's communicator and tracker, or else exit, so that the worker starts a new rank."""
        if self.communicator is None and self.tracker is not None:
            os._exit(0)  # its fit was cancelled, and a tracker that nobody has joined can't be freed
        try:
            if self.communicator is not None:
                self.communicator.__exit__()
            if self.tracker is not None:
                self.tracker.wait_for()
        except ValueError:  # XGBoost's error
            os._exit(0)
        self.communicator = self.tracker = None

    def cache_prefix(self, key: str) -> str:
        """Return the path prefix for an on-disk matrix. The worker removes the folder when this process ends."""
        scratch.claim(self._cache_folder)
        return str(self._cache_folder / key)

    def read(self, slot: Slot) -> Batch:
        self.pipe.steps += 1
        batch: Batch = unpack(read_blob(self.descriptors[slot.shard], slot.offset, slot.size))
        return batch

    def _read_for(self, view: View, slot: Slot) -> Batch:
        batch = self.read(slot)
        return batch if view.fold is None else batch[held_rows(batch, slot.start, view.fold, view.schema)]

    def blocks(self, view: View, unseen: Counter[str] | None = None) -> Iterator[Block]:
        """Yield a view's rows in blocks. A block is a batch or, for a ranker, a bucket of whole groups in order."""
        schema = view.schema
        slots = sorted(view.slots, key=lambda slot: (slot.bucket or 0, slot.start))
        for seed, members in groupby(slots, lambda slot: slot.start if slot.bucket is None else slot.bucket):
            batch = concat([self._read_for(view, slot) for slot in members])
            if schema.task == "rank":
                batch = batch[np.argsort(np.asarray(batch.roles["group"]), kind="stable")]
            if batch.rows:
                roles = {
                    role: prepare.labels(column, schema) if role == "label" else np.asarray(column)
                    for role, column in batch.roles.items()
                }
                x = prepare.features(batch, schema, unseen)
                if view.muted:
                    x[:, list(view.muted)] = 0
                yield Block(seed, x, roles)


def row_numbers(batch: Batch, start: int) -> Array:
    """Return the place in the dataset of each row of a stored batch, which may be a bucket of query groups."""
    return start + np.asarray(batch.roles.get("row", np.arange(batch.rows)), np.int64)


def held_rows(batch: Batch, start: int, fold: Fold, schema: Schema) -> Array:
    """Return the positions of a fold's rows in one stored batch."""
    label, group = batch.roles.get("label"), batch.roles.get("group")
    rows = fold.rows(
        start,
        batch.rows,
        None if label is None else prepare.labels(label, schema),
        None if group is None else np.asarray(group),
    )
    return rows[fold.among.has(row_numbers(batch, start)[rows])] if isinstance(fold, ListedFold) else rows


def return_memory() -> None:
    gc.collect()
    with suppress(AttributeError):  # only glibc has it, or needs it
        ctypes.CDLL(None).malloc_trim(0)
