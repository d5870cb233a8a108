"""Predictions as Dask collections, which own their keys and are gathered straight from the workers."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
from dask.task_spec import Alias

from dtrain.core.batch import Array
from dtrain.core.output import Output
from dtrain.core.schema import Schema
from dtrain.system import gpu


def _gather(futures: Sequence[distributed.Future]) -> list[Any]:
    parts: list[Any] = futures[0].client.gather(list(futures), direct=True)
    return parts


class _Direct:
    """Dask would gather through the scheduler. That still goes for a collection changed in place."""

    made_of: tuple[str, Sequence[distributed.Future]] = ("", ())


class PredictedArray(_Direct, da.Array):  # type: ignore[misc]
    def compute(self, **kwargs: Any) -> Any:
        name, futures = self.made_of
        return np.concatenate(_gather(futures)) if name == self.name else super().compute(**kwargs)


class PredictedSeries(_Direct, dd.Series):  # type: ignore[misc]
    def compute(self, **kwargs: Any) -> Any:
        name, futures = self.made_of
        return pd.concat(_gather(futures)) if name == self.__dask_keys__()[0][0] else super().compute(**kwargs)


def collection(
    futures: Sequence[distributed.Future],
    lengths: Sequence[int],
    divisions: Sequence[Any] | None,
    like: Any,
    output: Output,
    schema: Schema,
    blank: Array,
) -> Any:
    """As in xgboost.dask: one column for a frame is a series with its index, and all else is an array."""
    is_frame = isinstance(like, dd.DataFrame | dd.Series)
    meta = output.present(blank, schema, gpu.on_host(dd.utils.make_meta(like)).index if is_frame else None)
    graph: dict[Any, Any] = {future.key: future for future in futures}
    if isinstance(meta, pd.Series):
        series = PredictedSeries(dd.from_graph(graph, meta, divisions, list(graph), "prediction").expr)
        series.made_of = series.__dask_keys__()[0][0], futures
        return series
    name = f"prediction-{uuid.uuid4().hex}"
    for number, future in enumerate(futures):
        key = (name, number, *[0] * (meta.ndim - 1))
        graph[key] = Alias(key, future.key)
    array = PredictedArray(graph, name, (tuple(lengths), *((size,) for size in meta.shape[1:])), meta=meta)
    array.made_of = name, futures
    return array
