"""Turns Dask frames into tasks, so that a step which several frames share is run once.

Dask's optimiser gives each frame its own copy of a shared step, with only the columns that the frame needs.
If the step is random, or leaves the order of rows open, the copies disagree. So each shared step is
optimised once here, and the frames are rebuilt on top of its finished tasks.

Dask offers this, and a choice of shuffle or scheduler for one call, only through process-wide settings or not
at all. That is why this file, and no other, uses the private names of Dask's expressions.
"""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import dask
from dask.core import flatten
from dask.dataframe.dask_expr._expr import DelayedsExpr, Partitions, Projection, _DelayedExpr, are_co_aligned
from dask.dataframe.dask_expr._merge import HashJoinP2P, Merge
from dask.dataframe.dask_expr._shuffle import DiskShuffle, P2PShuffle, TaskShuffle
from dask.dataframe.dask_expr.io import FromGraph, FromPandas
from dask.dataframe.utils import is_dataframe_like, is_series_like
from distributed.client import _current_client

_JOIN_PARAMETERS = ("how", "left_on", "right_on", "left_index", "right_index", "suffixes", "indicator", "_npartitions")


def optimise_together(frames: Sequence[Any], *, on_client: bool) -> list[Any]:
    """Return an expression for each frame, with its partitions as they are, ready to give its tasks and keys."""
    roots = [frame.expr for frame in frames]
    finished: set[str] = set()
    while shared := _shared_steps(roots, finished):
        # The lowest goes first, since the others are built on it.
        step = next(s for s in shared.values() if sum(below._name in shared for below in s.walk()) == 1)
        tasks = _as_tasks(_optimise(step, on_client))
        roots = [root.substitute(step, tasks) for root in roots]
        if len(shared) == 1:  # nothing else could be copied now, so each frame may say which columns it needs
            roots = [root.simplify() for root in roots]
        if (columns := _columns_used(tasks, roots)) is not None:
            whole, tasks = tasks, _as_tasks(_optimise(step[columns], on_client))
            roots = [root.substitute(whole, tasks) for root in roots]
        finished.add(tasks._name)
    return [_optimise(root, on_client) for root in roots]


def share_partitions(one: Any, other: Any) -> bool:
    """Whether two frames are made, partition by partition, from the same one."""
    return bool(are_co_aligned(one.expr, other.expr))


@contextmanager
def computing_on_client() -> Iterator[None]:
    """Keep in this thread what Dask computes while it optimises, such as the quantiles for a sort.

    The default client would send the rows through its scheduler. Other threads notice nothing.
    """

    def get(graph: Any, keys: Any, **_: Any) -> Any:
        if not hasattr(graph, "walk"):
            return dask.get(graph, keys)
        graph = _with_task_shuffles(graph, on_client=True)
        return dask.get(graph.__dask_graph__(), list(flatten(graph.__dask_keys__())))

    token = _current_client.set(SimpleNamespace(get=get, asynchronous=False))
    try:
        yield
    finally:
        _current_client.reset(token)


def _shared_steps(roots: Sequence[Any], finished: set[str]) -> dict[str, Any]:
    """Find, by name, the tables at which the frames part ways."""
    users: dict[str, set[int]] = defaultdict(set)
    steps = {}
    for number, root in enumerate(roots):
        for step in root.walk():
            users[step._name].add(number)
            steps[step._name] = step
    last_shared = [*roots]
    for step in steps.values():
        last_shared += [
            below for below in step.dependencies() if users[below._name] != users[step._name] or not _is_table(step)
        ]
    return {s._name: s for s in last_shared if len(users[s._name]) > 1 and s._name not in finished and _is_table(s)}


def _is_table(step: Any) -> bool:
    if isinstance(step, DelayedsExpr | _DelayedExpr):  # these have no example of their result
        return False
    return bool(is_dataframe_like(step._meta) or is_series_like(step._meta))


def _columns_used(table: Any, roots: Sequence[Any]) -> list[Any] | None:
    """Return the columns of a table that the frames read, or None if they may read all."""
    readers = [s for root in roots for s in root.walk() if any(d._name == table._name for d in s.dependencies())]
    if table.ndim < 2 or any(root._name == table._name for root in roots):
        return None
    if not readers or not all(isinstance(reader, Projection) for reader in readers):
        return None
    used = {column for reader in readers for column in reader.columns}
    return [column for column in table.columns if column in used] if used < set(table.columns) else None


def _as_tasks(step: Any) -> Any:
    """Wrap a step's tasks in an expression that the optimiser can't look into, under a name never used before."""
    tasks, keys = step.__dask_graph__(), step.__dask_keys__()
    # With a token of its own, Dask doesn't hash the rows in the tasks.
    return FromGraph(tasks, step._meta, step.divisions, keys, "dtrain-table", _determ_token=uuid.uuid4().hex)


def _optimise(root: Any, on_client: bool) -> Any:
    """Optimise as Dask's `optimize` does, but skip tuning, which merges partitions by the columns that are read."""
    root = root.simplify()
    if not on_client:
        # These rows will be scattered, and the caller's own tasks must not come to depend on that copy.
        root = _replace(root, lambda step: _as_tasks(step) if isinstance(step, FromPandas) else None)
    return _with_task_shuffles(root.lower_completely(), on_client).simplify().fuse()


def _with_task_shuffles(root: Any, on_client: bool) -> Any:
    """Use task shuffles in place of those on disk, which need one machine, and, on the client, of peer-to-peer ones."""

    def replacement(step: Any) -> Any:
        if isinstance(step, DiskShuffle) or (on_client and isinstance(step, P2PShuffle)):
            return TaskShuffle(*step.operands)
        if on_client and isinstance(step, HashJoinP2P):
            parameters = {name: step.operand(name) for name in _JOIN_PARAMETERS}
            join = Merge(step.left, step.right, shuffle_method="tasks", broadcast=False, **parameters)
            return (Partitions(join, step._partitions) if step._filtered else join).lower_completely()
        return None

    return _replace(root, replacement)


def _replace(root: Any, replacement: Callable[[Any], Any]) -> Any:
    """Substitute steps until `replacement` returns None for every one."""
    while found := next(((step, new) for step in root.walk() if (new := replacement(step)) is not None), None):
        root = root.substitute(*found)
    return root
