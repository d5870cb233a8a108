"""Predictions as Dask collections, whose `compute` doesn't pass through the scheduler.

As in xgboost.dask, one column for a frame is a series with its index, several are a frame if `predict` or
`inplace_predict` asked, and all else is an array.
"""

from __future__ import annotations

import copy
import operator
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
from dask.task_spec import Alias, Task, TaskRef

from dtrain.core.scorer import Scorer
from dtrain.read.collections import FEATURES, Partitions
from dtrain.read.expressions import share_partitions
from dtrain.system import gpu


class _Direct:
    """Dask would gather through the scheduler. That still goes for a collection that is changed or derived."""

    made_as: object = None  # its first key
    fetch_parts: Callable[[], Sequence[Any]]

    def compute(self: Any, **options: Any) -> Any:
        if options or self.made_as != _first_key(self):
            return super().compute(**options)  # type: ignore[misc]
        parts = self.fetch_parts()
        return np.concatenate(parts) if isinstance(self, da.Array) else pd.concat(parts)


class PredictedArray(_Direct, da.Array):  # type: ignore[misc]
    pass


class PredictedSeries(_Direct, dd.Series):  # type: ignore[misc]
    pass


class PredictedFrame(_Direct, dd.DataFrame):  # type: ignore[misc]
    pass


def finished(
    parts: Sequence[Any], futures: Sequence[distributed.Future], divisions: Any, like: Any, scorer: Scorer
) -> Any:
    """Return the collection of scores that this process has as `parts`, and the workers as `futures`."""
    # As a task's argument, a future lasts as long as any graph that is made from this one.
    name = f"dtrain-prediction-{uuid.uuid4().hex}"
    graph = {(name, number): Task((name, number), copy.copy, future) for number, future in enumerate(futures)}
    rows = tuple(map(len, parts)) if like is None else _rows(like, len(parts))
    return _direct(_from_keys(graph, list(graph), rows, divisions, like, scorer), lambda: parts)


def must_be_mapped(parts: Sequence[Any], features: Any, margin: Any) -> bool:
    """Whether Dask would mishandle these scores beside their frame, unless it sees one made of the other.

    Without divisions it pairs unrelated frames by shuffling them. That reorders rows, and multiplies those whose
    labels repeat in the index.
    """
    is_table = len(parts) > 1 and not isinstance(parts[0], np.ndarray)
    return is_table and _can_map(features, margin) and not features.known_divisions


def mapped_with_parts(
    score: distributed.Future, features: Any, margin: Any, scorer: Scorer, parts: Sequence[Any]
) -> Any:
    """Return the collection of scores that this process has as `parts`. One that is derived from it scores again."""
    return _direct(_mapped(score, features, margin, scorer), lambda: parts)


def lazy(score: distributed.Future, features: Any, margin: Any, source: Partitions, scorer: Scorer) -> Any:
    """Return the collection whose tasks call the function that is in `score` on each partition."""
    if _can_map(features, margin):
        made = _mapped(score, features, margin, scorer)
    else:  # from the source's own graph, which keeps each row with its margin
        graph, name = source.graph, f"dtrain-prediction-{uuid.uuid4().hex}"
        inputs = zip(*(graph.keys[each] for each in [FEATURES, *source.columns]), strict=True)
        own = [Task((name, n), operator.call, *map(TaskRef, [score.key, *keys])) for n, keys in enumerate(inputs)]
        tasks = {**graph.tasks, score.key: score, **{task.key: task for task in own}}
        made = _from_keys(
            tasks, [task.key for task in own], _rows(features, len(own)), graph.divisions, features, scorer
        )

    def fetch_parts() -> Sequence[Any]:
        parts = made.to_delayed()
        return tuple(dask.compute(*getattr(parts, "flat", parts), scheduler=score.client.get, direct=True))

    return _direct(made, fetch_parts)


def _rows(features: Any, count: int) -> Sequence[float]:
    """Return the chunks as the features know them. Dask won't combine an array of known size with one of unknown."""
    return tuple(features.chunks[0]) if isinstance(features, da.Array) else (np.nan,) * count


def _can_map(features: Any, margin: Any) -> bool:
    """Whether the features are a frame, and Dask knows each of its partitions to have its own of the margin."""
    if isinstance(margin, dd.Series | dd.DataFrame):
        return isinstance(features, dd.DataFrame) and share_partitions(features, margin)
    return isinstance(features, dd.DataFrame) and isinstance(margin, str | None)


def _mapped(score: distributed.Future, features: Any, margin: Any, scorer: Scorer) -> Any:
    """Score a frame in such a way that Dask knows the result to have the frame's partitions."""
    frames = [features] if isinstance(margin, str | None) else [features, margin]
    return dd.map_partitions(operator.call, score, *frames, meta=_meta(features, scorer), enforce_metadata=False)


def _from_keys(graph: Any, keys: list[Any], rows: Sequence[float], divisions: Any, like: Any, scorer: Scorer) -> Any:
    if not isinstance(meta := _meta(like, scorer), np.ndarray):
        return dd.from_graph(graph, meta, divisions, keys, "prediction")
    name = f"prediction-{uuid.uuid4().hex}"
    blocks = [Alias((name, number, *[0] * (meta.ndim - 1)), key) for number, key in enumerate(keys)]
    chunks = tuple(rows), *((size,) for size in meta.shape[1:])
    return da.Array(graph | {block.key: block for block in blocks}, name, chunks, meta=meta)


def _meta(like: Any, scorer: Scorer) -> Any:
    index = gpu.on_host(dd.utils.make_meta(like)).index if isinstance(like, dd.DataFrame | dd.Series) else None
    return scorer.outputs[0].present(scorer.blank[0], scorer.model.schema, index)


def _direct(made: Any, fetch_parts: Callable[[], Sequence[Any]]) -> Any:
    direct: Any
    if isinstance(made, da.Array):
        direct = PredictedArray(made.dask, made.name, made.chunks, meta=da.utils.meta_from_array(made))
    else:
        direct = (PredictedSeries if isinstance(made, dd.Series) else PredictedFrame)(made.expr)
    # Past a frame's own `__setattr__`, which takes names for columns.
    vars(direct).update(made_as=_first_key(direct), fetch_parts=fetch_parts)
    return direct


def _first_key(collection: Any) -> Any:
    return collection.name if isinstance(collection, da.Array) else collection.__dask_keys__()[0]
