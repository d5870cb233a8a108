"""Dask collections as input.

Those whose graph carries the client's own data are computed here, a partition at a time, so that their
rows can go straight to the workers. Any others are computed by the workers, and stay on them.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.task_spec import DataNode

from dtrain.core.batch import Batch
from dtrain.errors import InputError
from dtrain.read.encode import Encoder
from dtrain.read.graphs import Evaluation, Graph, is_array, joint_graph
from dtrain.read.tables import Parts, Tables, is_pandas

FEATURES = "features"  # the name of the features in a graph, beside those of the roles


@dataclass
class Partitions:
    """Collections for the workers to compute, cut at the same rows."""

    graph: Graph
    columns: Sequence[str]  # the roles that are collections in the graph
    named: Mapping[str, str]  # the roles that are columns of the features
    missing: float | None = None  # a value that is to be stored as NaN


class StreamedCollections(Tables):
    """Collections that this process computes. Each pass over them is one run of their graph."""

    def __init__(self, graph: Graph, features: Any, roles: Mapping[str, Any], name: str) -> None:
        self.graph = graph
        self.evaluation: Evaluation  # the latest pass's run of the graph
        parts = {key: Parts(partial(self._partitions, key)) for key in graph.keys}
        super().__init__(parts.get(FEATURES, features), {r: parts.get(r, c) for r, c in roles.items()}, name)

    def _partitions(self, name: str) -> Iterator[Any]:
        return self.evaluation.partitions(name)

    def pieces(self, encoder: Encoder) -> Iterator[Batch]:
        self.evaluation = Evaluation(self.graph)
        yield from super().pieces(encoder)


def open_collections(
    features: Any, roles: Mapping[str, Any], name: str, alongside: Mapping[str, Any] | None = None
) -> StreamedCollections | Partitions:
    """Open features and roles of which some are collections.

    The collections in `alongside` join the same graph, for the caller to read, and are not part of the input.
    """
    if is_array(features) and features.ndim != 2:
        raise InputError(f"{name} must be a table of rows and columns, but it has the shape {features.shape}.")
    named = {role: value for role, value in roles.items() if isinstance(value, str)}
    columns = {role: _chunked_like(features, value) for role, value in roles.items() if role not in named}
    given = {FEATURES: features, **columns, **(alongside or {})}
    graph = joint_graph({key: value for key, value in given.items() if dask.is_dask_collection(value)})
    if graph.on_client:
        return StreamedCollections(graph, features, roles, name)
    if FEATURES not in graph.keys:
        raise InputError(
            f"{name} is in this process, but its labels or weights are on the workers. Compute them first."
        )
    in_memory = {role: column for role, column in columns.items() if role not in graph.keys}
    return Partitions(_with_columns(graph, in_memory).cut_like(FEATURES, list(columns)), list(columns), named)


def _chunked_like(features: Any, column: Any) -> Any:
    """Cut an array at the rows of the features, where the sizes of both are known."""
    if is_array(features) and is_array(column) and column.shape[:1] == features.shape[:1]:
        return column if np.isnan(column.shape[0]) else column.rechunk({0: features.chunks[0]})
    return column


def _with_columns(graph: Graph, columns: Mapping[str, Any]) -> Graph:
    """Add columns that are in this process to a graph, each as one partition."""
    tasks, keys = dict(graph.tasks), dict(graph.keys)
    for role, column in columns.items():
        keys[role] = [key := f"dtrain-{role}-{uuid.uuid4().hex}"]
        tasks[key] = DataNode(key, column if is_pandas(column) or hasattr(column, "device") else np.asarray(column))
    return replace(graph, tasks=tasks, keys=keys)
