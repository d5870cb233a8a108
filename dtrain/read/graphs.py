"""One graph of tasks for several Dask collections, and the means to run it in this process.

A row's features and its label must come from one run of any step that they share, since that step may be random.
Nothing here talks to a cluster.
"""

from __future__ import annotations

import re
import sys
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
from dask.core import flatten, get_deps, subs
from dask.optimization import cull
from dask.sizeof import sizeof
from dask.task_spec import Alias, DataNode, Task, TaskRef

from dtrain.core.batch import is_sparse
from dtrain.errors import InputError
from dtrain.read.tables import is_pandas
from dtrain.system import gpu

_CARRIED_BYTES = 1 << 16  # a task's argument of this size is data, not a parameter

# Dask's finished tasks say what they do only in their names.
_REORDERS = re.compile(r"shuffle|broadcastjoin")
_SORT_BOUNDS = re.compile(r"^_?set_?partitions_?pre")
_DISK_SHUFFLE = re.compile(r"^zpartd-")
_PEER_TO_PEER = re.compile(r"^shuffle-barrier-")


@dataclass(frozen=True)
class Graph:
    """Tasks, and the keys of each collection's partitions, by the name that the collection was given."""

    tasks: Mapping[Any, Any]
    keys: Mapping[str, Sequence[Any]]
    on_client: bool  # all its data is in this process, and no task needs a worker
    divisions: Sequence[Any] | None  # the bounds of the first collection's index, if it is a frame

    def check_runs_on_several_hosts(self) -> None:
        if _any_named(self.tasks, _DISK_SHUFFLE):
            raise InputError(
                "The input is shuffled through one machine's disk, so workers on other machines would miss rows. "
                "Dask does that to an array that is made from a frame while there is no default client.\n"
                'Pass frames instead of arrays, or shuffle with shuffle_method="tasks".'
            )

    def client_data(self) -> dict[Any, Any]:
        """Return the tables that lie in the graph itself, by key."""
        return {key: value for key, node in self.tasks.items() if _is_table(value := _literal(node))}

    def with_futures(self, futures: Mapping[Any, Any]) -> Graph:
        """Put futures in the place of some keys.

        The tasks that depend on them get new keys. Under the old ones, the scheduler would take them for the
        caller's own, which would then be lost along with these futures.
        """
        dependencies, dependents = get_deps(self.tasks)
        names, token = {key: future.key for key, future in futures.items()}, uuid.uuid4().hex
        stack = list(futures)
        while stack:
            for key in dependents[stack.pop()]:
                if key not in names and not _PEER_TO_PEER.search(_name(key)):  # Dask finds a barrier by its key
                    names[key] = (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"
                    stack.append(key)
        tasks = {future.key: future for future in futures.values()}
        for key in self.tasks.keys() - futures.keys():
            node, renamed = self.tasks[key], {old: names[old] for old in dependencies[key] if old in names}
            tasks[names.get(key, key)] = _renamed(node, names.get(key, key), renamed) if renamed else node
        keys = {name: [names.get(key, key) for key in own] for name, own in self.keys.items()}
        return replace(self, tasks=tasks, keys=keys, on_client=False)

    def cut_like(self, leader: str, followers: Sequence[str]) -> Graph:
        """Give each follower as many partitions as the leader. One that has to be cut again is first joined."""

        # These travel by value, since the scheduler loads the graph and may not have dtrain.
        def join(*parts: Any) -> Any:
            if not hasattr(parts[0], "iloc"):
                return np.concatenate(parts)
            from dask.dataframe.dispatch import concat

            return concat(list(parts))

        def next_rows(previous: slice, part: Any) -> slice:
            return slice(previous.stop, previous.stop + part.shape[0])

        def take(whole: Any, rows: slice, is_last: bool) -> Any:
            # The last takes the rest, so that a row too many is noticed.
            return getattr(whole, "iloc", whole)[rows.start : None if is_last else rows.stop]

        tasks, keys, token = dict(self.tasks), dict(self.keys), uuid.uuid4().hex
        count = len(keys[leader])
        for name in (name for name in followers if len(keys[name]) != count):
            whole = (f"dtrain-column-{token}", name)
            tasks[whole] = Task(whole, join, *map(TaskRef, keys[name]))
            keys[name] = [(f"dtrain-cut-{token}", name, number) for number in range(count)]
            previous: Any = slice(0, 0)
            for number, (key, part) in enumerate(zip(keys[name], keys[leader], strict=True)):
                rows = (f"dtrain-rows-{token}", number)
                tasks[rows] = Task(rows, next_rows, previous, TaskRef(part))
                tasks[key] = Task(key, take, TaskRef(whole), previous := TaskRef(rows), number == count - 1)
        return replace(self, tasks=tasks, keys=keys)


class Evaluation:
    """One run of a graph in this process. It keeps only the results that a later partition needs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._dependencies, dependents = get_deps(graph.tasks)
        self._uses_left = Counter(key for keys in graph.keys.values() for key in keys)
        self._uses_left.update({key: len(users) for key, users in dependents.items()})
        self._results: dict[Any, Any] = {}

    def partitions(self, name: str) -> Iterator[Any]:
        """Compute a collection's partitions in turn. Read the collections in step, or what they share piles up."""
        for target in self._graph.keys[name]:
            stack = [target]
            while stack:
                if stack[-1] in self._results:
                    stack.pop()
                elif missing := [key for key in self._dependencies[stack[-1]] if key not in self._results]:
                    stack += missing
                else:
                    self._execute(stack.pop())
            yield self._use(target)

    def _use(self, key: Any) -> Any:
        self._uses_left[key] -= 1
        return self._results[key] if self._uses_left[key] else self._results.pop(key)

    def _execute(self, key: Any) -> None:
        node, inputs = self._graph.tasks[key], {needed: self._use(needed) for needed in self._dependencies[key]}
        if callable(node):
            self._results[key] = node(inputs)
        elif not inputs and _is_table(node):
            self._results[key] = node
        else:
            given = {name: DataNode(name, value) for name, value in inputs.items()}
            self._results[key] = dask.get({key: node, **given}, [key])[0]


def is_frame(value: Any) -> bool:
    frames = sys.modules.get("dask.dataframe")
    return frames is not None and isinstance(value, frames.DataFrame | frames.Series)


def is_array(value: Any) -> bool:
    arrays = sys.modules.get("dask.array")
    return arrays is not None and isinstance(value, arrays.Array)


def joint_graph(collections: Mapping[str, Any]) -> Graph:
    """Merge frames, arrays and delayed objects into one graph, in which each step that they share occurs once."""
    from_client = [_is_from_client(collection) for collection in collections.values()]
    on_client = all(from_client)
    whole_rows = {n: c.rechunk({1: -1}) if is_array(c) and c.ndim == 2 else c for n, c in collections.items()}
    only_frames = all(map(is_frame, collections.values()))
    with _optimising(list(collections.values()), on_client):
        if only_frames:
            from dtrain.read.expressions import optimise_together

            optimised = optimise_together(list(collections.values()), on_client=on_client)
        else:
            # An array made from a frame was optimised then and there. A frame's steps have the same keys
            # as that array's only if it is optimised in the same way.
            optimised = [c.optimize() if is_frame(c) else c for c in whole_rows.values()]
        graphs = [dict(collection.__dask_graph__()) for collection in optimised]
        keys = {name: list(flatten(c.__dask_keys__())) for name, c in zip(collections, optimised, strict=True)}
        divisions = optimised[0].divisions if is_frame(next(iter(collections.values()))) else None
    if not only_frames and len(graphs) > 1:
        graphs = [_unfused(graph) for graph in graphs]
    tasks = cull({key: node for graph in graphs for key, node in graph.items()}, list(keys.values()))[0]
    if not only_frames:
        _refuse_separate_shuffles([cull(tasks, own)[0] for own in keys.values()], from_client)
    return Graph(tasks, keys, on_client and not _any_named(tasks, _PEER_TO_PEER), divisions)


def _optimising(collections: Sequence[Any], on_client: bool) -> AbstractContextManager[None]:
    if not on_client or not any(map(is_frame, collections)):
        return nullcontext()
    from dtrain.read.expressions import computing_on_client

    return computing_on_client()


def _unfused(graph: Mapping[Any, Any]) -> dict[Any, Any]:
    """Take apart the tasks into which Dask fused a frame's steps, so that each step has its own key again."""
    tasks, stack = {}, list(graph.items())
    while stack:
        key, node = stack.pop()
        if isinstance(node, Task) and node.has_subgraph():
            steps, last, inputs = node.args[:3]
            # An array's fused steps have names that are the same in every block, and must stay inside.
            if all(isinstance(step, tuple) for step in steps) and set(inputs) == node.dependencies:
                stack += steps.items()
                node = Alias(key, last)
        tasks[key] = node  # a step that has the key of its fused task comes later, and replaces the alias
    return tasks


def _refuse_separate_shuffles(graphs: Sequence[Mapping[Any, Any]], from_client: Sequence[bool]) -> None:
    """Raise if two collections each have their own copy of a shuffle, and the copies may order rows differently.

    An array no longer knows the frame that it came from, so the copies can't be made one, and it has no index
    that would show the harm.
    """
    for number, graph in enumerate(graphs[1:], 1):
        own = [graphs[0].keys() - graph.keys(), graph.keys() - graphs[0].keys()]
        sizes = [sorted(Counter(name for name in map(_name, keys) if _REORDERS.search(name)).values()) for keys in own]
        # Dask reads files in fewer partitions for fewer columns, and a single partition needs no shuffle.
        copied = all(sizes) or (any(sizes) and not from_client[0] and not from_client[number])
        differ = sizes[0] != sizes[1] or _sort_bounds(graphs[0], own[0]) != _sort_bounds(graph, own[1])
        # Only the shuffle on disk gives another order each time that it runs on the same partitions.
        if copied and (differ or _any_named(own[0] | own[1], _DISK_SHUFFLE)):
            raise InputError(
                "The features and the columns that go with them are each shuffled, sorted or joined on their own, so "
                "their rows can't be paired safely. That happens to arrays that are made from one Dask frame.\n"
                "Pass the frame's columns without making arrays of them, or persist the frame first."
            )


def _sort_bounds(tasks: Mapping[Any, Any], keys: Iterable[Any]) -> set[tuple[Any, ...]]:
    """Return where these tasks cut sorted rows into partitions. It's an estimate, and the order of ties follows it."""
    cutters = [tasks[key] for key in keys if _SORT_BOUNDS.search(_name(key)) and isinstance(tasks[key], Task)]
    return {tuple(bounds) for task in cutters for bounds in map(_literal, task.args) if is_pandas(bounds)}


def _name(key: Any) -> str:
    return str(key[0] if isinstance(key, tuple) else key)


def _any_named(keys: Iterable[Any], pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(name) for name in set(map(_name, keys)))


def _renamed(node: Any, key: Any, names: Mapping[Any, Any]) -> Any:
    """Return a task under this key, reading its inputs under their new names."""
    if callable(node):
        return node.substitute(names, key=key)
    for old, new in names.items():  # a task written as a tuple
        node = subs(node, old, new)
    return node


def _literal(node: Any) -> Any:
    return node.value if isinstance(node, DataNode) else node


def _is_table(value: Any) -> bool:
    return is_pandas(value) or isinstance(value, np.ndarray) or is_sparse(value) or gpu.is_on_device(value)


def _is_from_client(collection: Any) -> bool:
    """Return whether all of a collection's data comes from this process."""
    # A frame's leaves are enough, and building its whole graph could start a computation.
    origins = [e for e in collection.expr.walk() if not e.dependencies()] if is_frame(collection) else [collection]
    for origin in origins:
        graph = dict(origin.__dask_graph__())
        dependencies, _ = get_deps(graph)
        for key, node in graph.items():
            # A future depends on itself. A shuffle on disk begins with an empty store.
            if dependencies[key] <= {key} and not _carries_data(node) and not _DISK_SHUFFLE.search(_name(key)):
                return False
    return True


def _carries_data(node: Any) -> bool:
    if isinstance(node, Task) or (isinstance(node, tuple) and node and callable(node[0])):
        arguments = map(_literal, node.args if isinstance(node, Task) else node[1:])
        return any((is_pandas(a) and len(a)) or (_is_table(a) and sizeof(a) > _CARRIED_BYTES) for a in arguments)
    return _is_table(_literal(node)) or np.isscalar(_literal(node))
