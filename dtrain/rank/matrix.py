"""Calls that turn a rank's rows into XGBoost's matrices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import psutil
import xgboost
from more_itertools import constrained_batches
from scipy import sparse

from dtrain.core import bins
from dtrain.core.batch import Array, Matrix, is_sparse, stack
from dtrain.core.schema import Schema
from dtrain.rank.state import Block, Cached, Census, Rank, View, return_memory
from dtrain.system import gpu

_FIELDS = {
    "label": "label",
    "weight": "weight",
    "margin": "base_margin",
    "lower": "label_lower_bound",
    "upper": "label_upper_bound",
}


def begin(
    rank: Rank, keys: Sequence[str], view: View, spare_bytes: int, config: Mapping[str, Any]
) -> tuple[dict[str, Counter[str]], Census]:
    """Return the unseen categories of each matrix already built, and a census of the training rows, `keys[0]`.

    Other fits' matrices stay only if the whole rank is smaller than `spare_bytes`. XGBoost's global `config`
    holds until the turn ends.
    """
    xgboost.set_config(**config)
    if psutil.Process().memory_info().rss > spare_bytes and not rank.matrices.keys() <= set(keys):
        rank.matrices = {key: cached for key, cached in rank.matrices.items() if key in keys}
        return_memory()
    if keys[0] not in rank.censuses:
        rank.censuses[keys[0]] = _census(rank, view)
    return {key: rank.matrices[key].unseen for key in keys if key in rank.matrices}, rank.censuses[keys[0]]


def _census(rank: Rank, view: View) -> Census:
    rows = blocks = 0
    totals = np.zeros((2, len(view.schema.features)))
    unseen = Counter[str]()
    for block in rank.blocks(view, unseen):
        rows, blocks = rows + block.x.shape[0], blocks + 1
        totals += bins.totals(block.x, block.roles.get("weight"))
    return Census(rows, blocks, totals, unseen)


def summarise(rank: Rank, view: View, steps: Array, max_bin: int) -> bins.Summary:
    parts: list[bins.Summary] = []
    for block in rank.blocks(view):
        parts.append(bins.Summary.of(block.x, block.roles.get("weight"), steps, max_bin, block.seed))
        if len(parts) == 32:
            parts = [bins.Summary.merge(parts, max_bin)]
    return bins.Summary.merge(parts, max_bin)


def build_binned(
    rank: Rank, key: str, view: View, cuts: Matrix, max_bin: int, threads: int, page_cells: int, on_gpu: bool
) -> None:
    """Bin the rows against the common cuts: in memory or, given a size for its pages, on disk.

    No communicator is open, so no rank waits for another.
    """
    schema = view.schema
    common: dict[str, Any] = {"max_bin": max_bin, "nthread": threads, "enable_categorical": True}
    reference = xgboost.QuantileDMatrix(cuts, feature_types=schema.xgboost_types, **common)
    if page_cells:
        feeder = _Feeder(lambda: _pages(rank.blocks(view), page_cells), schema, rank.cache_prefix(key), on_gpu)
    else:
        feeder = _Feeder(lambda: rank.blocks(view), schema, None, on_gpu)
    kind = xgboost.ExtMemQuantileDMatrix if page_cells else xgboost.QuantileDMatrix
    matrix = kind(feeder, ref=reference, **common)
    _full_indices.cache_clear()
    _keep(rank, key, view, matrix, feeder.take_roles(), Counter())
    return_memory()  # the batches' buffers, before boosting takes its own


def _pages(blocks: Iterator[Block], cells: int) -> Iterator[Block]:
    """Join blocks into few, large pages: for each page, XGBoost keeps 32 KiB for each node of a tree's widest level."""
    for parts in constrained_batches(blocks, cells, get_len=lambda block: block.x.size, strict=False):
        yield Block(0, stack([part.x for part in parts]), _joined([part.roles for part in parts]))


def build_raw(rank: Rank, key: str, view: View, like: Mapping[str, int], named: bool, threads: int) -> Counter[str]:
    """Build a matrix of unbinned values, for evaluation, which bins would falsify, and for other tree methods.

    `like` gives the width of each role, for a rank that must make up a row. Returns how many cells of each
    column hold a category that the model doesn't know.
    """
    schema, unseen = view.schema, Counter[str]()
    blocks = list(rank.blocks(view, unseen)) or [_padding(schema, like)]
    roles = _joined([block.roles for block in blocks])
    x = stack([block.x for block in blocks])
    del blocks
    data = _with_category_names(x, schema) if named and schema.categories else x
    matrix = xgboost.DMatrix(data, feature_types=schema.xgboost_types, nthread=threads, enable_categorical=True)
    _keep(rank, key, view, matrix, roles, unseen)
    return unseen


def _padding(schema: Schema, like: Mapping[str, int]) -> Block:
    """Make one row of weight zero, since XGBoost's metrics need a row on every rank."""
    roles = {role: np.ones((1, width) if width > 1 else 1, np.float32) for role, width in like.items()}
    roles["weight"] = np.zeros(1, np.float32)
    return Block(0, np.full((1, len(schema.features)), np.nan, np.float32), roles)


def _keep(
    rank: Rank, key: str, view: View, matrix: xgboost.DMatrix, roles: dict[str, Array], unseen: Counter[str]
) -> None:
    if view.schema.task == "rank":
        groups = roles["group"]
        firsts = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1]]))
        matrix.set_info(group=np.diff(firsts, append=len(groups)))
        if "weight" in roles:
            roles["weight"] = roles["weight"][firsts]  # XGBoost weighs whole groups
    fields: dict[str, Any] = {field: roles[role] for role, field in _FIELDS.items() if role in roles}
    matrix.set_info(**fields)
    matrix.feature_names = view.schema.xgboost_names
    matrix.feature_types = view.schema.xgboost_types
    rank.matrices[key] = Cached(view.dataset, matrix, unseen)


def _joined(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {role: np.concatenate([part[role] for part in parts]) for role in parts[0]}


class _Feeder(xgboost.DataIter):
    """Feeds blocks to XGBoost, which goes through them three times. The first pass collects their roles."""

    def __init__(
        self, blocks: Callable[[], Iterator[Block]], schema: Schema, cache_prefix: str | None, on_gpu: bool
    ) -> None:
        super().__init__(cache_prefix, release_data=True, on_host=False)
        self._blocks, self._schema, self._types = blocks, schema, schema.xgboost_types
        self._pass: Iterator[Block] | None = None
        self._roles: list[dict[str, Array]] = []
        self._first_pass, self._on_gpu = True, on_gpu

    def reset(self) -> None:
        self._pass = None
        if self._first_pass:
            self._roles.clear()

    def next(self, input_data: Callable[..., None]) -> bool:
        self._pass = self._pass or self._blocks()
        if (block := next(self._pass, None)) is None:
            self._first_pass = False
            return False
        if self._first_pass:
            # Copy the roles, or each would keep its whole batch in memory.
            self._roles.append({role: column.copy() for role, column in block.roles.items()})
        # What CuPy can't hold (names of categories, sparse rows) is binned here, and XGBoost moves the bins.
        x = block.x
        if self._schema.categories:
            x = _with_category_names(x, self._schema)
        elif not is_sparse(x):
            x = gpu.to_device(x) if self._on_gpu else _as_full_csr(x)
        input_data(data=x, feature_types=self._types)
        return True

    def take_roles(self) -> dict[str, Array]:
        parts, self._roles = self._roles, []
        return _joined(parts)


def _as_full_csr(x: Matrix) -> Matrix:
    """Convert to a full CSR matrix, which XGBoost bins a third quicker than an array and a sixth quicker than Arrow."""
    return sparse.csr_matrix((x.ravel("C"), *_full_indices(*x.shape)), shape=x.shape)


@lru_cache(1)
def _full_indices(rows: int, width: int) -> tuple[Array, Array]:
    return np.tile(np.arange(width, dtype=np.int32), rows), np.arange(rows + 1, dtype=np.int32) * width


def _with_category_names(x: Array, schema: Schema) -> Any:
    """Return a table with the categories' names, which XGBoost stores in the model and uses to recode any frame."""
    import pyarrow as pa

    columns = {}
    as_pandas = any("int" in known.dtype for known in schema.categories.values())
    for position, (name, values) in enumerate(zip(schema.features, x.T, strict=True)):
        known = schema.categories.get(name)
        if known is None:
            buffer = pa.py_buffer(np.ascontiguousarray(values))
            column = values if as_pandas else pa.Array.from_buffers(pa.float32(), len(values), [None, buffer])
        else:
            codes = np.nan_to_num(values, nan=-1).astype(np.int32)
            if as_pandas:  # XGBoost takes integer names only from pandas
                import pandas as pd

                names = known.array.cast(known.dtype) if "int" in known.dtype else known.array
                column = pd.Categorical.from_codes(codes, names.to_numpy(zero_copy_only=False))
            else:
                column = pa.DictionaryArray.from_arrays(codes, known.array, mask=codes < 0, safe=False)
        columns[f"f{position}"] = column
    if as_pandas:
        return pd.DataFrame(columns, copy=False)
    return pa.Table.from_arrays(list(columns.values()), list(columns))
