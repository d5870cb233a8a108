"""Cutting rows into the batches that workers store, with query groups kept whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash
from more_itertools import peekable

from dtrain.core.batch import Batch, Coded, is_sparse, rebatch
from dtrain.core.bins import mix
from dtrain.core.wire import Blob, pack

# Fixed, so that a bucket holds the same rows on any cluster. It is also the most ranks a ranker uses.
BUCKETS = 64


@dataclass(frozen=True)
class Slot:
    """Where one batch lies on a worker."""

    shard: str
    offset: int
    size: int
    rows: int
    start: int  # the number of its first row in the dataset
    bucket: int | None  # its bucket of query groups, if any; `start` is then that of the batch it was split from
    digest: int

    @property
    def order(self) -> tuple[int, int]:
        return self.start, self.bucket or 0


def cut(pieces: Iterable[Batch], *, by_group: bool = True) -> Iterator[list[tuple[Slot, Blob]]]:
    """Cut rows into standard batches, and give each batch's parts, ready to store."""
    batches, start = peekable(rebatch(pieces)), 0
    by_group = by_group and len(batches[:2]) > 1  # a lone batch goes to one rank, so its groups are together anyway
    for batch in batches:
        yield packed(batch, start, by_group=by_group)
        start += batch.rows


def packed(batch: Batch, start: int, *, by_group: bool) -> list[tuple[Slot, Blob]]:
    """Pack a batch, or each of its buckets of query groups. The slots lack only their shard and offset."""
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


def slices(batch: Batch, most_rows: int) -> list[Batch]:
    return (
        [batch] if batch.rows <= most_rows else [batch[at : at + most_rows] for at in range(0, batch.rows, most_rows)]
    )
