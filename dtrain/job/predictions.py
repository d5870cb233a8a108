"""Predictions as Dask collections, whose `compute` doesn't pass through the scheduler.

As in xgboost.dask, one column for a frame is a series with its index, several are a frame if `predict` or
`inplace_predict` asked, and all else is an array.
"""

from __future__ import annotations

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
from dask.task_spec import Alias

from dtrain.core.scorer import Scorer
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
    meta, graph = _meta(like, scorer), {future.key: future for future in futures}
    if not isinstance(meta, np.ndarray):
        return _direct(dd.from_graph(graph, meta, divisions, list(graph), "prediction"), lambda: parts)
    name = f"prediction-{uuid.uuid4().hex}"
    for number, future in enumerate(futures):
        key = (name, number, *[0] * (meta.ndim - 1))
        graph[key] = Alias(key, future.key)
    chunks = tuple(map(len, parts)), *((size,) for size in meta.shape[1:])
    return _direct(da.Array(graph, name, chunks, meta=meta), lambda: parts)


def can_be_lazy(features: Any, margin: Any) -> bool:
    """Whether each partition of the features has its own of the margin."""
    if margin is None or isinstance(features, da.Array):
        return margin is None or (isinstance(margin, da.Array) and margin.chunks[0] == features.chunks[0])
    return isinstance(margin, dd.Series | dd.DataFrame) and margin.divisions == features.divisions


def lazy(score: distributed.Future, features: Any, margin: Any, scorer: Scorer) -> Any:
    """Return the collection whose tasks call the function that is in `score` on each partition."""
    meta, margins = _meta(features, scorer), [] if margin is None else [margin]
    if isinstance(features, da.Array):
        axes = "ijkl"[: meta.ndim]
        inputs = [features.rechunk({1: -1}), "ix", *(part for m in margins for part in (m, "im"[: m.ndim]))]
        options = {"new_axes": dict(zip(axes[1:], meta.shape[1:], strict=True)), "concatenate": True}
        made = da.blockwise(operator.call, axes, score, None, *inputs, meta=meta, token="prediction", **options)
    else:
        made = dd.map_partitions(operator.call, score, features, *margins, meta=meta, enforce_metadata=False)

    def fetch_parts() -> Sequence[Any]:
        parts = made.to_delayed()
        return tuple(dask.compute(*getattr(parts, "flat", parts), scheduler=score.client.get, direct=True))

    return _direct(made, fetch_parts)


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
