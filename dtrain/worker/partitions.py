"""What dtrain's Dask tasks do with a partition or a file that a worker holds or reads itself."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from dtrain.core.batch import Array, Batch, concat, rebatch
from dtrain.core.output import Output, Scores
from dtrain.core.profile import Profile
from dtrain.core.schema import Schema, positions
from dtrain.core.slots import Slot, cut, packed
from dtrain.core.wire import Blob, pack, unpack
from dtrain.read.encode import Encoder, Source
from dtrain.read.files import Files, FileSource
from dtrain.read.paths import File
from dtrain.read.tables import Tables
from dtrain.system import gpu
from dtrain.worker.session import Session


@dataclass(frozen=True)
class Staged:
    shard: str
    slots: list[Slot]  # counting rows from the partition's first
    profile: Profile


def tables(roles: Sequence[str], named: Mapping[str, str], number: int, features: Any, *columns: Any) -> Source:
    given = {**named, **dict(zip(roles, columns, strict=True))}
    return Tables(features, given, f"partition {number} of X", strict_index=True)


def find_files(options: Files, session: Session) -> tuple[list[tuple[File, File | None]], list[str]]:
    """List the files, and pair each later one with the first, which sets how it is read. Also return any notes."""
    (first, *others), notes = options.find()
    return [(first, None), *((file, first) for file in others)], notes


def one_file(options: Files, roles: Mapping[str, Any], pair: Blob) -> Source:
    file, first = unpack(pair)
    return FileSource(options, roles, [file], first=first)


def stage(
    open_source: Callable[..., Source], schema: Schema | None, shard: str, session: Session, *parts: Any
) -> Staged:
    """Append a partition to this worker's shard, from which `assemble` later takes its rows."""
    encoder = Encoder(schema)
    slots = []
    for items in cut(open_source(*parts).pieces(encoder), by_group=False):
        slots += session.from_task(_store(session, shard, items))
    return Staged(shard, slots, encoder.profile)


async def assemble(
    session: Session,
    shard: str,
    span: range,
    staged: Sequence[tuple[str | None, Slot]],
    names: tuple[str, ...] | None,
    by_group: bool,
) -> list[Slot]:
    """Store the rows in `span` as one batch. They lie in `staged` slots, each on a peer or, for None, here."""
    blobs = [
        await session.read(peer, slot, range(span.start - slot.start, span.stop - slot.start)) for peer, slot in staged
    ]

    def join() -> list[tuple[Slot, Blob]]:
        parts: list[Batch] = [unpack(blob) for blob in blobs]
        for number, part in enumerate(parts):
            if names and part.names and part.names != names:  # files may have their columns in different orders
                parts[number] = part.with_columns(names, positions(names, part.names, "a partition"))
        return packed(concat(parts), span.start, by_group=by_group)

    return await _store(session, shard, await asyncio.to_thread(join))


async def _store(session: Session, shard: str, items: Sequence[tuple[Slot, Blob]]) -> list[Slot]:
    first = await session.append(shard, *(blob for _, blob in items))
    offsets = accumulate((slot.size for slot, _ in items), initial=first)
    return [replace(slot, shard=shard, offset=offset) for (slot, _), offset in zip(items, offsets, strict=False)]


def predict(
    open_source: Callable[..., Source], schema: Schema, output: Output, blank: Array, session: Session, *parts: Any
) -> tuple[Any, tuple[int, Counter[str]]]:
    """Score a partition in this worker's rank. Returns the result, and what the client needs to know of it."""
    scored = [Scores(blank, Counter())]
    for batch in rebatch(open_source(*parts).pieces(Encoder(schema))):
        # By name, to keep XGBoost out of the worker.
        job = pack(("dtrain.rank.score:score", (batch, [output])))
        scored += unpack(session.from_task(session.run(job, [])))
    scores = Scores.joined(scored)
    index = next((gpu.on_host(part.index) for part in parts[1:2] if hasattr(part, "iloc")), None)
    result = output.present(scores.values, schema, index)
    return result, (len(result), scores.unseen)
