"""Predictions together with the labels and weights of the same rows, for an estimator's `score`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dask
import numpy as np

from dtrain.core.model import Model
from dtrain.core.output import Output, describe_unseen
from dtrain.core.scorer import Scorer
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.job.predict import predict, score_stream
from dtrain.job.reading import read_ahead
from dtrain.job.score import score_in_tasks
from dtrain.read.collections import StreamedCollections, open_collections
from dtrain.read.encode import Encoder
from dtrain.read.graphs import Evaluation, joint_graph
from dtrain.read.tables import Tables, is_pandas
from dtrain.report.notebook import usual_display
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
    source, scorer = open_collections(features, {}, "X", alongside=lazy), Scorer(model, [_VALUES])

    async def score(driver: Driver) -> tuple[Any, dict[str, list[Any]]]:
        if isinstance(source, StreamedCollections):
            return await _score_in_step(driver, scorer, source, list(lazy))
        tasks, futures, _ = await score_in_tasks(driver, scorer, source)
        return _joined(await tasks.gather(futures)), {
            role: await tasks.gather(own) for role, own in tasks.others.items()
        }

    predicted, parts = drive(cluster, score, "predict", display := usual_display())
    for remark in describe_unseen(scorer.unseen):
        display.note(remark)
    computed = {role: _joined(own) for role, own in parts.items()}
    if is_pandas(predicted):
        Tables(predicted, computed)  # refuses columns whose index shows another number or order of rows
    columns |= computed
    return columns["label"], predicted, columns["weight"]


async def _score_in_step(
    driver: Driver, scorer: Scorer, source: StreamedCollections, roles: Sequence[str]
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
    values = await score_stream(driver, scorer, source, Encoder(scorer.model.schema))
    for role, reader in readers.items():
        parts[role] += [part async for part in read_ahead(driver, reader)]
    index = None if indexes[0] is None else indexes[0].append(indexes[1:])
    return _VALUES.present(values, scorer.model.schema, index), parts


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
