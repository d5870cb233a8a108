"""Dividing rows: into slots, with query groups kept whole, and into folds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash
from more_itertools import peekable

from dtrain.data.batch import Array, Batch, Coded, is_sparse, rebatch
from dtrain.data.bins import mix
from dtrain.messages import Slot
from dtrain.wire import Blob, pack

# Fixed, so that a bucket holds the same rows on any cluster. It is also the most ranks a ranker uses.
BUCKETS = 64


def cut(pieces: Iterable[Batch], *, by_group: bool = True) -> Iterator[list[tuple[Slot, Blob]]]:
    """Cut rows into standard batches, and give each batch's parts, ready to store."""
    batches, start = peekable(rebatch(pieces)), 0
    by_group = by_group and len(batches[:2]) > 1  # a lone batch goes to one rank, so its groups are together anyway
    for batch in batches:
        yield packed(batch, start, by_group=by_group)
        start += batch.rows


def packed(batch: Batch, start: int, *, by_group: bool) -> list[tuple[Slot, Blob]]:
    """A batch or its buckets of query groups as blobs, with slots that lack only their shard and offset."""
    parts = _by_group(batch) if by_group and "group" in batch.roles else [(None, batch)]
    blobs = [(bucket, part, pack(part)) for bucket, part in parts]
    return [(Slot("", 0, len(blob), part.rows, start, bucket, _digest(part)), blob) for bucket, part, blob in blobs]


def _digest(batch: Batch) -> int:
    x, digest = batch.x, xxhash.xxh3_64()
    for part in [
        *([x.data, x.indices, x.indptr] if is_sparse(x) else [x.T]),
        *batch.special.values(),
        *batch.roles.values(),
    ]:
        if isinstance(part, Coded):
            offsets, text = part.names.buffers()[1:]
            digest.update(text[: np.frombuffer(offsets, np.int32, len(part.names) + 1)[-1]])
        digest.update(np.ascontiguousarray(part.codes if isinstance(part, Coded) else part).data)
    return digest.intdigest()


def _by_group(batch: Batch) -> Iterator[tuple[int | None, Batch]]:
    """Split a batch into buckets. The role "row" remembers where in the batch each row was."""
    buckets = mix(np.asarray(batch.roles["group"])) % BUCKETS
    numbered = replace(batch, roles={**batch.roles, "row": np.arange(batch.rows, dtype=np.int32)})
    order = np.argsort(buckets, kind="stable")
    bounds = np.searchsorted(buckets[order], np.arange(BUCKETS + 1))
    for bucket in np.flatnonzero(np.diff(bounds)).tolist():
        yield bucket, numbered[order[bounds[bucket] : bounds[bucket + 1]]]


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
