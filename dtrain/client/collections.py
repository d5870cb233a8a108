"""Dask collections as input.

One whose graph carries the client's own data is computed here, a partition at a time, so that its
rows can go straight to the workers. Any other is computed by the workers, and stays on them.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import distributed
import numpy as np
from dask.core import flatten, get_deps
from dask.optimization import cull
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task

from dtrain import gpu
from dtrain.client.call import Call
from dtrain.data.batch import is_sparse
from dtrain.data.memory import ARGUMENTS, Parts, Tables, is_pandas
from dtrain.errors import InputError

_CARRIED_BYTES = 1 << 16  # a task's argument of this size is data, not a parameter


@dataclass(frozen=True)
class Partitions:
    """Collections for the workers to compute, cut at the same rows."""

    features: Any
    columns: Mapping[str, Any]  # by role
    named: Mapping[str, str]  # roles that are columns of the features

    def graph(self, call: Call) -> tuple[dict[Any, Any], list[tuple[Any, ...]]]:
        """The tasks, and for each partition the keys of its features and columns."""
        graph: dict[Any, Any] = {}
        keys = []
        for collection in [self.features, *self.columns.values()]:
            tasks, own_keys = _tasks(collection)
            graph |= tasks
            keys.append(own_keys)
        # Whatever data of the client's is mixed in must not travel inside the graph.
        carried = {key: value for key, node in graph.items() if _is_table(value := _literal(node))}
        for key, future in zip(carried, scatter(call, list(carried.values()), "dtrain-input"), strict=True):
            graph[key] = future
        return graph, list(zip(*keys, strict=True))


def open_collections(features: Any, roles: Mapping[str, Any], name: str) -> Tables | Partitions:
    features = _whole_rows(features)
    if dask.is_dask_collection(features) and features.ndim != 2 and not _is_frame(features):
        raise InputError(f"{name} must be a table of rows and columns, but it has the shape {features.shape}.")
    named = {role: value for role, value in roles.items() if isinstance(value, str)}
    columns = {role: _whole_rows(value) for role, value in roles.items() if role not in named}
    if all(is_local(value) for value in [features, *columns.values()]):
        return Tables(_as_parts(features), named | {role: _as_parts(c) for role, c in columns.items()}, name)
    if not dask.is_dask_collection(features):
        raise InputError(
            f"{name} is in this process, but its labels or weights are on the workers. Compute them first."
        )
    return Partitions(features, {role: _cut_like(features, c, role, name) for role, c in columns.items()}, named)


def _cut_like(features: Any, column: Any, role: str, name: str) -> Any:
    import dask.array as da

    if not _is_frame(features) and not np.isnan(features.shape[0]) and not _is_frame(column):
        column = da.asarray(column)
        if column.shape[0] == features.shape[0]:
            return _whole_rows(column.rechunk({0: features.chunks[0]}))
    if not dask.is_dask_collection(column) or column.npartitions != features.npartitions:
        raise InputError(
            f"{name} is on the workers, so {ARGUMENTS[role]} must be a Dask collection with the same partitions. "
            "Take both from one frame, or name the column instead of passing it."
        )
    return column


def _is_frame(collection: Any) -> bool:
    return hasattr(collection, "divisions")


def _whole_rows(value: Any) -> Any:
    if dask.is_dask_collection(value) and not _is_frame(value) and value.ndim == 2 and value.numblocks[1] > 1:
        return value.rechunk({1: -1})
    return value


def _literal(node: Any) -> Any:
    return node.value if isinstance(node, DataNode) else node


def _is_table(value: Any) -> bool:
    return is_pandas(value) or isinstance(value, np.ndarray) or is_sparse(value) or gpu.is_on_device(value)


def is_local(value: Any) -> bool:
    """Whether all of a collection's data comes from this process."""
    if not dask.is_dask_collection(value):
        return True
    # A frame's leaves are enough, and building its whole graph could start a computation.
    origins = [e for e in value.expr.walk() if not e.dependencies()] if _is_frame(value) else [value]
    for origin in origins:
        graph = dict(origin.__dask_graph__())
        dependencies, _ = get_deps(graph)
        for key, node in graph.items():
            if dependencies[key] <= {key} and not _carries(node):  # a future depends on itself
                return False
    return True


def _carries(node: Any) -> bool:
    if isinstance(node, Task) or (isinstance(node, tuple) and node and callable(node[0])):
        arguments = map(_literal, node.args if isinstance(node, Task) else node[1:])
        return any((is_pandas(a) and len(a)) or (_is_table(a) and sizeof(a) > _CARRIED_BYTES) for a in arguments)
    return _is_table(_literal(node)) or np.isscalar(_literal(node))


def _tasks(collection: Any) -> tuple[dict[Any, Any], list[Any]]:
    if _is_frame(collection):
        # Tuning merges partitions, differently for the features and the label.
        with dask.config.set({"optimization.tune.active": False}):
            collection = collection.optimize()
    keys = list(flatten(collection.__dask_keys__()))
    return cull(dict(collection.__dask_graph__()), keys)[0], keys


def _as_parts(value: Any) -> Any:
    if not dask.is_dask_collection(value):
        return value
    with dask.config.set({"scheduler": "sync", "dataframe.shuffle.method": "tasks"}):
        graph, keys = _tasks(value)
    return Parts(partial(_compute_in_order, graph, keys))


def _compute_in_order(graph: Mapping[Any, Any], keys: Sequence[Any]) -> Iterator[Any]:
    """Compute each key in turn, keeping only the results that a later one needs."""
    dependencies, dependents = get_deps(graph)
    wanted = Counter(keys) + Counter({key: len(users) for key, users in dependents.items()})
    results: dict[Any, Any] = {}

    def use(key: Any) -> Any:
        wanted[key] -= 1
        return results[key] if wanted[key] else results.pop(key)

    for target in keys:
        stack = [target]
        while stack:
            if stack[-1] in results:
                stack.pop()
            elif missing := [key for key in dependencies[stack[-1]] if key not in results]:
                stack += missing
            else:
                key = stack.pop()
                inputs = {needed: use(needed) for needed in dependencies[key]}
                results[key] = _execute(key, graph[key], inputs)
        yield use(target)


def _execute(key: Any, node: Any, inputs: dict[Any, Any]) -> Any:
    if callable(node):
        return node(inputs)
    if not inputs and _is_table(node):
        return node
    return dask.get({key: node, **{name: DataNode(name, value) for name, value in inputs.items()}}, [key])[0]


def scatter(call: Call, values: Sequence[Any], prefix: str) -> list[distributed.Future]:
    """Send values straight to the call's workers. The call cancels the futures unless they are taken out."""
    name, links = f"{prefix}-{uuid.uuid4().hex}", call.links
    keys = [(name, number) for number in range(len(values))]
    client = call.cluster.client
    futures: dict[Any, distributed.Future] = {}
    shares = [dict(zip(keys[at :: len(links)], values[at :: len(links)], strict=True)) for at in range(len(links))]
    for sending in [
        call.dask(partial(client.scatter, share, workers=[link.address], direct=True, asynchronous=True))
        for link, share in zip(links, shares, strict=True)
        if share
    ]:
        futures |= call.dask_result(sending)
    call.futures += futures.values()
    return [futures[key] for key in keys]


def gather(client: distributed.Client, value: Any) -> Any:
    """A column or small table as a NumPy array, fetched without passing through the scheduler."""
    if not dask.is_dask_collection(value):
        return value
    if is_local(value):
        parts = _as_parts(_whole_rows(value)).read()
    else:
        parts = client.get(*_tasks(_whole_rows(value)), direct=True)
    return np.concatenate([np.asarray(gpu.on_host(part)) for part in parts])
