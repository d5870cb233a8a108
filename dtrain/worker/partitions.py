"""What dtrain's Dask tasks do with a partition or a file that a worker holds or reads itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dtrain import gpu
from dtrain.data.batch import Array, rebatch
from dtrain.data.encode import Encoder, Source
from dtrain.data.files import Files, FileSource
from dtrain.data.memory import Tables
from dtrain.data.output import Output, Scores
from dtrain.data.paths import File
from dtrain.data.profile import Profile
from dtrain.data.schema import Schema
from dtrain.data.split import cut
from dtrain.messages import Slot
from dtrain.wire import Blob, pack, unpack
from dtrain.worker.session import Session


@dataclass(frozen=True)
class Staged:
    shard: str
    slots: list[Slot]  # counting rows from the partition's first
    profile: Profile


def tables(roles: Sequence[str], named: Mapping[str, str], number: int, features: Any, *columns: Any) -> Source:
    given = {**named, **dict(zip(roles, columns, strict=True))}
    return Tables(features, given, f"partition {number} of X", strict_index=True)


def find_files(options: Files, session: Session) -> tuple[list[File], list[str]]:
    return options.find()


def one_file(options: Files, roles: Mapping[str, Any], file: Blob) -> Source:
    return FileSource(options, roles, [unpack(file)])


def stage(
    open_source: Callable[..., Source], schema: Schema | None, shard: str, session: Session, *parts: Any
) -> Staged:
    """Append a partition to this worker's shard. The client evens the shards out afterwards."""
    encoder = Encoder(schema)
    slots = []
    for items in cut(open_source(*parts).pieces(encoder), may_stay_whole=False):
        offset = session.from_task(session.append(shard, *(blob for _, blob in items)))
        for slot, _ in items:
            slots.append(replace(slot, shard=shard, offset=offset))
            offset += slot.size
    return Staged(shard, slots, encoder.profile)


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
