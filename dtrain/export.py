"""A model's features, SHAP values and booster in the forms that plain XGBoost, pandas and shap take."""

from __future__ import annotations

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pandas as pd
import xgboost
from dask.core import flatten
from dask.task_spec import Task, TaskRef

from dtrain.core import prepare
from dtrain.core.batch import Array, is_sparse, stack
from dtrain.core.model import Model
from dtrain.core.output import describe_unseen
from dtrain.core.schema import Categories, Schema
from dtrain.errors import InputError
from dtrain.job.dataset import Dataset
from dtrain.read.encode import Encoder
from dtrain.read.source import OnWorkers, open_source
from dtrain.read.tables import is_pandas
from dtrain.report.recorder import logger

_PLAIN_CLASSES = {"classify": xgboost.XGBClassifier, "regress": xgboost.XGBRegressor, "rank": xgboost.XGBRanker}


def feature_names(schema: Schema) -> list[str]:
    return schema.xgboost_names or list(schema.features)


def feature_frame(schema: Schema, features: Any) -> Any:
    """Return the booster's features as a frame: lazily for a Dask frame, and as a sparse matrix for sparse rows."""
    empty = np.empty((0, len(schema.features)), np.float32)
    if dask.is_dask_collection(features) and hasattr(features, "columns"):
        return features.map_partitions(partial(feature_frame, schema), meta=_named(schema, empty, None))
    is_remote = isinstance(features, Dataset) or dask.is_dask_collection(features)
    if is_remote or isinstance(source := open_source(features, {}), OnWorkers):
        raise InputError("transform takes a table in memory, files that this process reads, or a Dask frame.")
    unseen = Counter[str]()
    x = stack([prepare.features(batch, schema, unseen) for batch in source.pieces(Encoder(schema))] or [empty])
    for remark in describe_unseen(unseen):
        logger.warning("%s", remark)
    return x if is_sparse(x) else _named(schema, x, features.index if is_pandas(features) else None)


def _named(schema: Schema, x: Array, index: Any) -> pd.DataFrame:
    frame = pd.DataFrame(x, index, feature_names(schema))
    for position, column in enumerate(schema.columns):
        if column in schema.categories:
            codes = np.nan_to_num(x[:, position], nan=-1).astype(np.int32)
            frame.isetitem(position, pd.Categorical.from_codes(codes, _as_in_booster(schema.categories[column])))
    return frame


def _as_in_booster(categories: Categories) -> pd.Index:
    """XGBoost knows categories that are integers or text, so floats and booleans stay text."""
    return pd.Index(np.array(categories.names, categories.dtype) if "int" in categories.dtype else categories.names)


def shap_frame(model: Model, values: Any, features: Any) -> Any:
    """Name the columns of SHAP values. A model with several outputs gets two levels: the output, then the feature."""
    columns = pd.Index([*feature_names(model.schema), "(bias)"])
    if values.ndim == 3:
        has_classes = model.schema.classes and not model.schema.multilabel
        columns = pd.MultiIndex.from_product([model.schema.classes if has_classes else range(values.shape[1]), columns])

    def named(part: Array, index: Any = None) -> pd.DataFrame:
        return pd.DataFrame(part.reshape(len(part), len(columns)), index, columns)

    if not dask.is_dask_collection(values):
        return named(values, features.index if is_pandas(features) else None)
    from dask.dataframe import from_graph

    parts = enumerate(flatten(values.__dask_keys__()))
    tasks = [Task((f"named-{values.name}", number), named, TaskRef(key)) for number, key in parts]
    graph, meta = {**values.dask, **{task.key: task for task in tasks}}, named(np.empty(0, values.dtype))
    return from_graph(graph, meta, (None,) * (len(tasks) + 1), [task.key for task in tasks], "shap")


def plain_estimator(model: Model) -> xgboost.XGBModel:
    """Return an estimator of XGBoost's own with a copy of the booster, cut at the best round."""
    schema = model.schema
    # XGBoost would also take a category's code or a date's part for missing, if it equalled that value.
    missing = np.nan if schema.missing is None or schema.categories or schema.dates else schema.missing
    plain: xgboost.XGBModel = _PLAIN_CLASSES[schema.task](n_estimators=model.best_rounds, missing=missing)
    with tempfile.TemporaryDirectory(prefix="dtrain-") as folder:
        model.save(path := Path(folder, "model.ubj"))
        plain.load_model(path)
    plain.get_booster().set_attr(dtrain=schema.to_json())  # with the estimator's own `missing`
    if schema.classes:
        plain.__dict__["labels_"] = schema.class_array.copy()  # XGBoost's `classes_` is always 0, 1, 2 and so on
    return plain
