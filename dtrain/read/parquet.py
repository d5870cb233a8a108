"""Parquet files, a piece at a time, with the columns that pandas reads from them."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from dtrain.core.batch import Array
from dtrain.read.columns import column_name
from dtrain.read.paths import File

_PIECE_CELLS, _PIECE_ROWS = 1 << 21, 1 << 16


class Parquet:
    header = True

    def __init__(self, file: File, model_columns: Collection[str] = ()) -> None:
        """A field that is among `model_columns` keeps its name, even if pandas would give it another."""
        import pyarrow.parquet as pq

        self._file = file
        with file.open() as (stream, _):
            schema = pq.read_schema(stream)
        pandas = _pandas_metadata(schema)
        index = [name for name in pandas.get("index_columns", ()) if isinstance(name, str)]
        index += [name for name in schema.names if name.startswith("__index_level_") or name == "__null_dask_index__"]
        self.index_names = list(dict.fromkeys(index))
        self._fields: list[str] = sorted(schema.names, key=index.__contains__)
        self.names = self._fields
        if len(pandas.get("column_indexes", ())) > 1:
            self.names = [name if name in model_columns else _levels_joined(name) for name in self._fields]
        # Some writers store every time in UTC, and its zone only here.
        self._zones = {
            column.get("field_name"): zone
            for column in pandas.get("columns", ())
            if (zone := (column.get("metadata") or {}).get("timezone"))
        }
        self.tally = Counter[str]()  # no row of Parquet is ever passed over

    def tables(self, wanted: Sequence[int]) -> Generator[tuple[list[pa.Array], Array, float]]:
        """Yield the wanted columns, their rows' numbers from 1, and the share of the file read."""
        import pyarrow.parquet as pq

        names = [self._fields[position] for position in wanted]
        rows, done = min(_PIECE_CELLS // max(len(names), 1), _PIECE_ROWS), 0
        with self._file.open() as (stream, _):
            # Buffered reads, so that one huge row group needn't fit in memory.
            buffer_size = max(1 << 14, (1 << 24) // max(len(names), 16))
            reader = pq.ParquetFile(stream, buffer_size=buffer_size, pre_buffer=False)
            for piece in reader.iter_batches(rows, columns=names, use_threads=False):
                numbers = np.arange(done + 1, done + 1 + piece.num_rows)
                done += piece.num_rows
                yield (
                    [self._in_zone(name, piece.column(name)) for name in names],
                    numbers,
                    done / reader.metadata.num_rows,
                )

    def _in_zone(self, name: str, column: pa.Array) -> pa.Array:
        if name in self._zones and pa.types.is_timestamp(column.type):
            return column.cast(pa.timestamp(column.type.unit, self._zones[name]))
        return column


def _pandas_metadata(schema: pa.Schema) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(schema.pandas_metadata or {})
    return {}


def _levels_joined(field: str) -> str:
    """Name a column of several levels, which is stored as "('a', 'b')", as the same column of a frame is named."""
    with suppress(ValueError, SyntaxError):
        if isinstance(levels := ast.literal_eval(field), tuple):
            return column_name(levels)
    return field
