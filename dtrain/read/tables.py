"""Tables that are in the caller's memory, or arrive there piece by piece."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dtrain.core.batch import Batch, Column, batch_rows, is_sparse, join
from dtrain.core.schema import positions
from dtrain.errors import InputError
from dtrain.read.columns import column_name
from dtrain.read.encode import Encoder, Origin, role_column
from dtrain.system import gpu

_DEVICE_ROWS = 1 << 18  # copied from a GPU at a time
ARGUMENTS = {
    "label": "y",
    "weight": "sample_weight",
    "margin": "base_margin",
    "group": "qid",
    "lower": "y",
    "upper": "y",
}


@dataclass(frozen=True)
class Parts:
    """An input that comes in consecutive parts."""

    read: Callable[[], Iterable[Any]]


class Tables:
    """Features, with roles that are columns of their own or names of the features' columns."""

    def __init__(self, features: Any, roles: Mapping[str, Any], name: str = "X", *, strict_index: bool = False) -> None:
        """With `strict_index`, pandas indexes must be equal, as for `Parts`, since only part of the data is in view."""
        self.name, self._strict_index = name, strict_index
        self.on_part: Callable[[Any], None] = lambda table: None
        self.progress: float | None = None
        self.missing: float | None = None
        self.shape: tuple[int, int] | None = None
        self._named = {role: value for role, value in roles.items() if isinstance(value, str)}
        self._roles = {
            role: value if isinstance(value, Parts) else _column(value, role)
            for role, value in roles.items()
            if role not in self._named
        }
        if gpu.is_on_device(features) and features.shape[0] > _DEVICE_ROWS:
            features = Parts(partial(_pieces_of, features))
        self._features = features if isinstance(features, Parts) else _table(features)
        if isinstance(self._features, Parts):
            return
        rows, width = self._features.shape
        self.shape = None if is_sparse(self._features) else (rows, width - len(self._named))
        for role, column in self._roles.items():
            if not isinstance(column, Parts):
                if len(column) != rows:
                    raise InputError(f"{name} has {rows:,} rows, but {ARGUMENTS[role]} has {len(column):,}.")
                if _same_index_reordered(self._features, column):
                    raise _misaligned(name, role)

    def count_rows_and_cells(self) -> tuple[int, int] | None:
        """Return the features' size, or None if they come in parts. A sparse table's empty cells don't count."""
        if isinstance(features := self._features, Parts):
            return None
        return features.shape[0], features.nnz if is_sparse(features) else features.shape[0] * features.shape[1]

    def pieces(self, encoder: Encoder) -> Iterator[Batch]:
        streamed = isinstance(self._features, Parts)
        cursors = {role: _Cursor(role, column) for role, column in self._roles.items()}
        done = boundary = 0
        tables: Iterable[Any] = map(_table, self._features.read()) if streamed else [self._features]
        for table in tables:
            self.on_part(table)
            at = 0
            while at < table.shape[0]:
                if done == boundary:  # cutting where `rebatch` will saves it a copy
                    boundary += batch_rows(done, table)
                piece = _slice(table, at, at + boundary - done)
                rows = piece.shape[0]
                roles = {
                    role: cursor.take(piece, self.name, streamed or self._strict_index)
                    for role, cursor in cursors.items()
                }
                yield self._encode(piece, roles, encoder, Origin(self.name, range(done, done + rows)))
                at, done = at + rows, done + rows
                self.progress = None if streamed else at / table.shape[0]
        for role, cursor in cursors.items():
            if cursor.has_more():
                raise InputError(f"{self.name} has {done:,} rows, but {ARGUMENTS[role]} has more.")

    def _encode(self, piece: Any, roles: dict[str, Any], encoder: Encoder, origin: Origin) -> Batch:
        names = _names(piece)
        if self._named and names is None:
            raise InputError(f"{self.name} has no column names, so a column of it can't be named.")
        if is_sparse(piece):
            return encoder.sparse(piece, roles, origin)
        features = list(range(piece.shape[1]))
        if names is not None and self._named:
            taken = positions(list(self._named.values()), names, self.name)
            roles |= {role: _column_at(piece, position) for role, position in zip(self._named, taken, strict=True)}
            features = [position for position in features if position not in taken]
            names = [names[position] for position in features]
        kept = [features[position] for position in encoder.select(names, len(features), self.name)]
        return encoder.dense(encoder.kept_names(names), _columns(piece, kept), roles, origin)


class _Cursor:
    """Hands out a role's rows in step with the features, however the two are cut."""

    def __init__(self, role: str, column: Any) -> None:
        self._role, self._streamed = role, isinstance(column, Parts)
        self._parts = (_column(part, role) for part in (column.read() if self._streamed else [column]))
        self._part: Any = ()
        self._at = 0

    def has_more(self) -> bool:
        while self._part is not None and self._at == len(self._part):
            self._part, self._at = next(self._parts, None), 0
        return self._part is not None

    def take(self, piece: Any, name: str, strict_index: bool) -> Column:
        parts, done = [], 0
        while done < piece.shape[0]:
            if not self.has_more():
                raise InputError(f"{name} has more rows than {ARGUMENTS[self._role]}.")
            part = _slice(self._part, self._at, self._at + piece.shape[0] - done)
            indexed = (strict_index or self._streamed) and is_pandas(piece) and is_pandas(part)
            if indexed and not part.index.equals(piece.index[done : done + len(part)]):
                raise _misaligned(name, self._role)
            parts.append(role_column(self._role, part))
            self._at, done = self._at + len(part), done + len(part)
        return join(parts)


def is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _same_index_reordered(table: Any, column: Any) -> bool:
    """Whether two pandas objects have one index in two orders, so that either pairing could be meant."""
    if not (is_pandas(table) and is_pandas(column)) or table.index.equals(column.index):
        return False
    return bool(table.index.isin(column.index).all() and column.index.isin(table.index).all())


def _misaligned(name: str, role: str) -> InputError:
    other = ARGUMENTS[role]
    return InputError(
        f"The index of {other} isn't in the same order as that of {name}, so their rows can't be paired "
        f"safely. Pass {other}.loc[X.index] to pair them by index, or {other}.values to pair by position."
    )


def _table(features: Any) -> Any:
    """Reduce a table to a pandas frame, an Arrow table, a NumPy array or a CSR matrix, or parts of those."""
    if is_pandas(features := gpu.on_host(features)):
        return features.to_frame() if features.ndim == 1 else features
    if is_sparse(features):
        return features.tocsr()
    if isinstance(features, pa.RecordBatchReader):
        return Parts(_once(features))
    if hasattr(features, "collect_batches"):  # a Polars LazyFrame
        return Parts(features.collect_batches)
    if hasattr(features, "to_batches") and not isinstance(features, pa.Table):  # an Arrow dataset
        return Parts(features.to_batches)
    if hasattr(features, "__arrow_c_stream__"):
        return pa.table(features)
    try:
        array = np.asarray(features, dtype=None if hasattr(features, "dtype") else object)
    except (ValueError, TypeError) as error:
        raise InputError(f"The features, a {type(features).__name__}, can't be read as a table: {error}") from None
    if array.ndim != 2:
        raise InputError(f"The features must be a table of rows and columns, but they have the shape {array.shape}.")
    return array


def _pieces_of(table: Any) -> Iterator[Any]:
    return (_slice(table, at, at + _DEVICE_ROWS) for at in range(0, table.shape[0], _DEVICE_ROWS))


def _once(reader: pa.RecordBatchReader) -> Callable[[], Iterable[Any]]:
    readers = [reader]

    def read() -> Iterable[Any]:
        if not readers:
            raise InputError("An Arrow reader can be read only once. Pass a table, a dataset or files.")
        return readers.pop()  # type: ignore[no-any-return]

    return read


def _column(values: Any, role: str) -> Any:
    if is_pandas(values := gpu.on_host(values)) or isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow") and len(values.shape) == 1:  # a Polars series
        return values.to_arrow()
    # As objects, so that NumPy doesn't turn a list's stray NaN or number into text.
    column = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if column.ndim == 2 and column.dtype == object:
        column = np.array(column.tolist())
    if column.ndim not in (1, 2):
        raise InputError(f"{ARGUMENTS[role]} must have a value for each row, but it has the shape {column.shape}.")
    return column


def _slice(rows: Any, start: int, stop: int) -> Any:
    return getattr(rows, "iloc", rows)[start:stop]


def _names(table: Any) -> list[str] | None:
    if is_pandas(table):
        return [column_name(label) for label in table.columns.tolist()]
    return table.column_names if isinstance(table, pa.Table) else None


def _column_at(table: Any, position: int) -> Any:
    return table.column(position) if isinstance(table, pa.Table) else table.iloc[:, position]


def _columns(table: Any, kept: list[int]) -> Any:
    """Return the kept columns, as one array if all are plain numbers, which is much quicker for wide tables."""
    if isinstance(table, pa.Table):
        return [table.column(position) for position in kept]
    if kept != list(range(table.shape[1])):
        table = table.iloc[:, kept] if is_pandas(table) else table[:, kept]
    dtypes = set(table.dtypes) if is_pandas(table) else {table.dtype}
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return np.asarray(table, dtype=np.result_type(np.float32, *dtypes)).T
    return [column for _, column in table.items()] if is_pandas(table) else list(table.T)
