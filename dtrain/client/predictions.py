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

from dtrain.data.batch import Array
from dtrain.data.output import Output
from dtrain.data.schema import Schema


def _gather(collection: Any) -> list[Any]:
    futures = sorted(distributed.futures_of(collection), key=lambda future: future.key[-1])
    parts: list[Any] = futures[0].client.gather(futures, direct=True)
    return parts


class PredictedArray(da.Array):
    def compute(self, **kwargs: Any) -> Any:
        if len(self.dask.layers) > 1:  # it has been changed in place
            return super().compute(**kwargs)
        return np.concatenate(_gather(self))


class PredictedSeries(dd.Series):  # type: ignore[misc]
    _made_as: str | None = None

    def compute(self, **kwargs: Any) -> Any:
        if self._made_as != self._name:
            return super().compute(**kwargs)
        return pd.concat(_gather(self))


def collection(
    futures: Sequence[distributed.Future],
    lengths: Sequence[int],
    like: Any,
    output: Output,
    schema: Schema,
    blank: Array,
) -> Any:
    """As in xgboost.dask: one column for a frame is a series with its index, and all else is an array."""
    is_frame = isinstance(like, dd.DataFrame | dd.Series)
    meta = output.present(blank, schema, dd.utils.make_meta(like).index if is_frame else None)
    if isinstance(meta, pd.Series):
        divisions = like.divisions if len(futures) == like.npartitions else None
        series = PredictedSeries(dd.from_delayed(list(futures), meta, divisions, verify_meta=False).expr)
        series._made_as = series._name
        return series
    name = f"prediction-{uuid.uuid4().hex}"
    graph: dict[Any, Any] = {future.key: future for future in futures}
    for number, future in enumerate(futures):
        key = (name, number, *[0] * (meta.ndim - 1))
        graph[key] = Alias(key, future.key)
    return PredictedArray(graph, name, (tuple(lengths), *((size,) for size in meta.shape[1:])), meta=meta)
