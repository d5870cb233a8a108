"""Predictions together with the labels and weights of the same rows, for an estimator's `score`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dask
import numpy as np

from dtrain.core.model import Model
from dtrain.core.output import Output, describe_unseen
from dtrain.job.call import Call, Cluster
from dtrain.job.predict import predict, score_from_client, score_on_workers
from dtrain.read.collections import Partitions, StreamedCollections, open_collections
from dtrain.read.graphs import Evaluation, joint_graph
from dtrain.read.tables import Tables, is_pandas
from dtrain.report.notebook import usual_display
from dtrain.report.recorder import Recorder
from dtrain.system import gpu

_VALUES = Output("value")


def predict_with_truth(
    cluster: Cluster | None, model: Model, features: Any, label: Any, weight: Any
) -> tuple[Any, Any, Any]:
    """Return the labels, predictions and weights in this process. Collections are computed once, together."""
    columns = {"label": label, "weight": weight}
    lazy = {role: column for role, column in columns.items() if dask.is_dask_collection(column)}
    if cluster is None or not dask.is_dask_collection(features):
        predicted = predict(cluster, model, _VALUES, features)
        columns |= {role: _joined(parts) for role, parts in _compute(cluster, lazy).items()}
        return columns["label"], predicted, columns["weight"]
    model.check(_VALUES)
    source = open_collections(features, {}, "X", alongside=lazy)
    recorder, unseen = Recorder(usual_display()), Counter[str]()
    with Call(cluster, recorder) as call:
        if isinstance(source, Partitions):
            work, futures, _ = score_on_workers(call, model, _VALUES, source, unseen)
            predicted = _joined(list(work.results(futures)))
            parts = {role: list(work.results(own)) for role, own in work.alongside.items()}
        else:
            predicted, parts = _score_in_step(call, model, source, list(lazy), unseen)
    for remark in describe_unseen(unseen):
        recorder.note(remark)
    computed = {role: _joined(own) for role, own in parts.items()}
    if is_pandas(predicted):
        Tables(predicted, computed)  # refuses columns whose index shows another number or order of rows
    columns |= computed
    return columns["label"], predicted, columns["weight"]


def _score_in_step(
    call: Call, model: Model, source: StreamedCollections, roles: Sequence[str], unseen: Counter[str]
) -> tuple[Any, dict[str, list[Any]]]:
    """Score the features, and read each role as far as they have got, so that no shared partition is held."""
    readers: dict[str, Iterator[Any]] = {}
    parts: dict[str, list[Any]] = {role: [] for role in roles}
    rows_behind, indexes = Counter[str](), []

    def catch_up(table: Any) -> None:
        indexes.append(table.index if is_pandas(table) else None)
        for role in roles:
            reader = readers.setdefault(role, source.evaluation.partitions(role))
            rows_behind[role] += table.shape[0]
            while rows_behind[role] > 0 and (part := next(reader, None)) is not None:
                parts[role].append(part.copy())  # a view would keep its whole partition
                rows_behind[role] -= len(part)

    source.on_part = catch_up
    values = score_from_client(call, model, _VALUES, source, unseen)
    for role, reader in readers.items():
        parts[role] += reader
    index = None if indexes[0] is None else indexes[0].append(indexes[1:])
    return _VALUES.present(values, model.schema, index), parts


def _compute(cluster: Cluster | None, collections: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return each collection's partitions, fetched without passing through the scheduler."""
    if not collections:
        return {}
    graph = joint_graph(collections)
    if graph.on_client or cluster is None:
        evaluation = Evaluation(graph)
        return {name: list(evaluation.partitions(name)) for name in collections}
    results = cluster.client.get(graph.tasks, list(graph.keys.values()), direct=True)
    return dict(zip(collections, results, strict=True))


def _joined(parts: Sequence[Any]) -> Any:
    parts = [gpu.on_host(part) for part in parts]
    if not is_pandas(parts[0]):
        return np.concatenate(parts)
    import pandas as pd

    return pd.concat(parts)
