"""What dtrain's Dask tasks do with a partition or a file that a worker holds or reads itself."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
from dask.utils import format_bytes

from dtrain.core.batch import Array, Batch, concat, rebatch
from dtrain.core.output import Output, ScoreTable
from dtrain.core.profile import Profile
from dtrain.core.schema import Schema, positions
from dtrain.core.slots import Slot, cut, packed, slices
from dtrain.core.wire import Blob, pack, pack_call, unpack
from dtrain.read.encode import Encoder, Stream
from dtrain.read.files import Files, FileSource
from dtrain.read.paths import File
from dtrain.read.tables import Tables
from dtrain.system import gpu
from dtrain.worker import datasets
from dtrain.worker.session import Session

_MOST_HELD_BYTES = 32 << 20
_MOST_RESULT_BYTES = 64 << 10


@dataclass(frozen=True)
class Staged:
    worker: str  # the address of the one that has the rows
    slots: list[Slot]  # counting rows from the partition's first
    profile: Profile


@dataclass(frozen=True)
class OnDisk:
    """Stands for a task's large result, which lies packed in a shard as if it were a batch of one row."""

    worker: str  # the address of the one that has the shard
    slot: Slot


def tables(roles: Sequence[str], named: Mapping[str, str], number: int | None, features: Any, *columns: Any) -> Stream:
    given = {**named, **dict(zip(roles, columns, strict=True))}
    return Tables(
        features, given, "a partition of X" if number is None else f"partition {number} of X", strict_index=True
    )


def find_files(options: Files, session: Session) -> tuple[list[tuple[File, File | None]], list[str]]:
    """List the files, and pair each later one with the first, which sets how it is read. Also return any notes."""
    (first, *others), notes = options.find()
    return [(first, None), *((file, first) for file in others)], notes


def one_file(options: Files, roles: Mapping[str, Any], pair: Blob) -> Stream:
    file, first = unpack(pair)
    return FileSource(options, roles, [file], first=first)


def stage(
    open_source: Callable[..., Stream],
    new_encoder: Callable[[], Encoder],
    shard: str,
    worker: str,
    session: Session,
    *parts: Any,
) -> Staged | OnDisk:
    """Append a partition to this worker's shard, from which `assemble` later takes its rows."""
    encoder = new_encoder()
    slots = []
    for items in cut(open_source(*parts).pieces(encoder), by_group=False):
        slots += session.from_task(datasets.append(session, shard, items))
    _return_memory()
    # A profile has the values of each text column, and Dask would keep every partition's in memory at once.
    if len(blob := pack(staged := Staged(worker, slots, encoder.profile))) <= _MOST_RESULT_BYTES:
        return staged
    (slot,) = session.from_task(datasets.append(session, shard, [(Slot("", 0, len(blob), 1, 0, None, 0), blob)]))
    return OnDisk(worker, slot)


async def assemble(
    session: Session,
    shard: str,
    span: range,
    staged: Sequence[tuple[str | None, Slot]],
    names: tuple[str, ...] | None,
    ids: Set[str],
    by_group: bool,
) -> list[Slot]:
    """Store the rows in `span` as one batch. They lie in `staged` slots, each on a peer or, for None, here.

    The batch has the columns `names`, but none of the text of `ids`, which no fit uses.
    """
    parts: list[Batch] = []

    def take(blob: Blob, merges: bool) -> None:
        part: Batch = unpack(blob)
        if names and part.names and part.names != names:  # files may have their columns in different orders
            part = part.with_columns(names, positions(names, part.names, "a partition"))
        special = {
            position: column for position, column in part.special.items() if not (names and names[position] in ids)
        }
        parts.append(replace(part, special=special))
        if merges:  # each part keeps its whole blob in memory, with its own copy of the categories' names
            parts[:] = [concat(parts)]

    held_bytes = 0
    for peer, slot in staged:
        blob = await datasets.read(session, peer, slot, range(span.start - slot.start, span.stop - slot.start))
        held_bytes += len(blob)
        await asyncio.to_thread(take, blob, merges := held_bytes > _MOST_HELD_BYTES)
        held_bytes *= not merges
    batches = await asyncio.to_thread(lambda: packed(concat(parts), span.start, by_group=by_group))
    parts.clear()
    await asyncio.to_thread(_return_memory)
    return await datasets.append(session, shard, batches)


def score(
    schema: Schema,
    output: Output,
    blank: Array,
    most_rows: int,
    open_source: Callable[..., Stream],
    session: Session,
    *parts: Any,
) -> Any:
    """Score a partition in this worker's rank, `most_rows` at a time. `blank` is the scores of no rows."""
    source, encoder, unseen = open_source(*parts), Encoder(schema), Counter[str]()
    table = ScoreTable(blank, partial(session.check_room, what="the scores of a partition"), (source.shape or (0,))[0])
    for batch in rebatch(source.pieces(encoder)):
        for part in slices(batch, most_rows):
            (scores,) = unpack(session.from_task(session.run(pack_call("dtrain.rank.score:score", part, [output]), [])))
            table.add(scores.values)
            unseen += scores.unseen
    _return_memory()
    if (notes := encoder.profile.reading_notes()) or unseen:
        session.findings.append((unseen, notes))
    index = next((gpu.on_host(part.index) for part in parts[1:2] if hasattr(part, "iloc")), None)
    return output.present(table.values, schema, index)


async def make_room(session: Session, size_bytes: int) -> None:
    """Fail the job unless the worker can take this much data from the client."""
    session.check_room(size_bytes, f"{format_bytes(size_bytes)} from the client")


def _return_memory() -> None:
    """Empty Arrow's pool. It would keep hundreds of MiB after long text, and that is taken from the rank's budget."""
    pa.default_memory_pool().release_unused()
