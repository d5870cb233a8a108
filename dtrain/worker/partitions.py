"""What dtrain's Dask tasks do with a partition or a file that a worker holds or reads itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dtrain.data.batch import Array, rebatch
from dtrain.data.encode import Encoder, Source
from dtrain.data.files import Files, FileSource
from dtrain.data.memory import Tables, is_pandas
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
    slots = [
        replace(slot, shard=shard, offset=session.from_task(session.append(shard, blob)))
        for slot, blob in cut(open_source(*parts).pieces(encoder), may_stay_whole=False)
    ]
    return Staged(shard, slots, encoder.profile)


def predict(
    open_source: Callable[..., Source], schema: Schema, output: Output, blank: Array, session: Session, *parts: Any
) -> tuple[Any, tuple[int, Counter[str]]]:
    """Score a partition in this worker's rank. Returns the result, and what the client needs to know of it."""
    values, unseen = [blank], Counter[str]()
    for batch in rebatch(open_source(*parts).pieces(Encoder(schema))):
        job = pack(("dtrain.rank.score:score", (batch, [output])))  # by name, to keep XGBoost out of the worker
        scores: Scores = unpack(session.from_task(session.run(job, [])))[0]
        values.append(scores.values)
        unseen += scores.unseen
    result = output.present(np.concatenate(values), schema, next((p.index for p in parts[1:2] if is_pandas(p)), None))
    return result, (len(result), unseen)
