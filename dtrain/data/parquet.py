"""Parquet files, a piece at a time."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import numpy as np
import pyarrow as pa

from dtrain.data.batch import Array
from dtrain.data.paths import File

_PIECE_CELLS, _PIECE_ROWS = 1 << 21, 1 << 16


class Parquet:
    header = True

    def __init__(self, file: File) -> None:
        import pyarrow.parquet as pq

        self._file = file
        with file.open() as (stream, _):
            self.names: list[str] = pq.read_schema(stream).names
        self.row_numbers = [
            position
            for position, name in enumerate(self.names)
            if name.startswith("__index_level_") or name == "__null_dask_index__"
        ]

    def tables(self, wanted: Sequence[int]) -> Generator[tuple[list[pa.Array], Array, float]]:
        """The wanted columns, their rows' numbers from 1, and the share of the file read."""
        import pyarrow.parquet as pq

        names = [self.names[position] for position in wanted]
        rows, done = min(_PIECE_CELLS // max(len(names), 1), _PIECE_ROWS), 0
        with self._file.open() as (stream, _):
            # Buffered reads, so that one huge row group needn't fit in memory.
            buffer_size = max(1 << 14, (1 << 24) // max(len(names), 16))
            reader = pq.ParquetFile(stream, buffer_size=buffer_size, pre_buffer=False)
            for piece in reader.iter_batches(rows, columns=names, use_threads=False):
                numbers = np.arange(done + 1, done + 1 + piece.num_rows)
                done += piece.num_rows
                yield [piece.column(name) for name in names], numbers, done / reader.metadata.num_rows
