"""Parquet files, a piece at a time, with the columns that pandas reads from them."""

from __future__ import annotations

import ast
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from more_itertools import chunked, consume, peekable

from dtrain.core.batch import Array
from dtrain.read.columns import column_name, is_text
from dtrain.read.paths import File

_PIECE_CELLS, _PIECE_ROWS = 1 << 21, 1 << 16
_PIECE_TEXT_BYTES, _SHORT_CELL_BYTES = 1 << 24, 32  # a piece may have this much text besides short cells
_STEP_BYTES, _CAUTIOUS_ROWS = 1 << 22, 1024  # how much long text is decoded at once, and how many rows of unknown size
_MOST_COLUMNS, _PAGE_BYTES = 64, 1 << 20  # Arrow holds a few pages for each column that it is decoding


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
        names = [self._fields[position] for position in wanted]
        done = 0
        with self._file.open() as (stream, _):
            for piece, total in _pieces(stream, names):
                numbers = np.arange(done + 1, done + 1 + piece.num_rows)
                done += piece.num_rows
                yield [self._in_zone(name, piece.column(name)) for name in names], numbers, done / total

    def _in_zone(self, name: str, column: pa.Array) -> pa.Array:
        if name in self._zones and pa.types.is_timestamp(column.type):
            return column.cast(pa.timestamp(column.type.unit, self._zones[name]))
        return column


def _pieces(stream: IO[bytes], names: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Return the named columns in pieces of bounded size, each with the number of rows in the file."""
    import pyarrow.parquet as pq

    rows = min(_PIECE_CELLS // max(len(names), 1), _PIECE_ROWS)
    # Buffered reads, so that one huge row group needn't fit in memory.
    buffer_size = max(1 << 14, (1 << 24) // max(len(names), 16))
    open_reader = partial(pq.ParquetFile, stream, buffer_size=buffer_size, pre_buffer=False)
    reader = open_reader()
    groups = [reader.metadata.row_group(number) for number in range(reader.num_row_groups)]
    schema = reader.schema_arrow
    kinds = {name: schema.field(name).type for name in names}
    text = [name for name, kind in kinds.items() if is_text(kind)]
    lists = [name for name, kind in kinds.items() if pa.types.is_nested(kind)]
    step = _safe_rows(open_reader(metadata=reader.metadata, read_dictionary=text), groups, text, rows)
    step = min(step, _CAUTIOUS_ROWS) if lists else step
    wide = len(names) > _MOST_COLUMNS and any(g.total_byte_size > _MOST_COLUMNS * _PAGE_BYTES for g in groups)
    decode = partial(reader.iter_batches, step, use_threads=False)
    pieces = _through_disk(decode, len(groups), names) if wide else decode(columns=names)
    if wide or step < rows:
        pieces = _gathered(pieces, text + lists, _piece_ends(groups, kinds.values(), rows))
    return ((piece, reader.metadata.num_rows) for piece in pieces)


def _safe_rows(reader: Any, groups: Sequence[Any], text: Sequence[str], most: int) -> int:
    """Return how many rows can be decoded at once. `reader` gives the `text` columns as dictionaries."""
    places = [place for place, column in enumerate(reader.schema) if column.path in text]
    rows, short_bytes = most, _SHORT_CELL_BYTES * len(text)
    longest: dict[tuple[str, int], int] = {}  # keyed by column and KiB stored, so like groups are read only once
    for number, group in enumerate(groups if text else ()):
        if not group.num_rows:
            continue
        stored = referred = 0
        for chunk in map(group.column, places):
            stored += chunk.total_uncompressed_size
            # The size stored says little of cells that refer to the cell before them, or to a dictionary.
            if "DELTA_BYTE_ARRAY" in chunk.encodings:
                rows = min(rows, _CAUTIOUS_ROWS)
            elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
                if (key := (chunk.path_in_schema, chunk.total_uncompressed_size >> 10)) not in longest:
                    first = next(reader.iter_batches(1, [number], key[:1], use_threads=False))
                    longest[key] = pc.max(pc.binary_length(first.column(0).dictionary)).as_py() or 0
                referred += longest[key]
        row_bytes = stored // group.num_rows + referred
        if (row_bytes - short_bytes) * most > _PIECE_TEXT_BYTES:
            rows = min(rows, _STEP_BYTES // row_bytes)
        if stored - short_bytes * group.num_rows > 4 * _PIECE_TEXT_BYTES:  # it may all lie in a few of the rows
            rows = min(rows, _CAUTIOUS_ROWS)
    return max(rows, 1)


def _through_disk(decode: Callable[..., Any], groups: int, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Decode each row group a few columns at a time into a temporary file, and read whole rows back from that."""
    for number in range(groups):
        with TemporaryFile() as spool:
            bounds = [0]
            for some in chunked(names, _MOST_COLUMNS // 4):
                steps = peekable(decode([number], some))
                if steps:
                    with pa.ipc.new_stream(spool, steps.peek().schema) as writer:
                        consume(map(writer.write_batch, steps))
                    bounds.append(spool.tell())
            whole = pa.PythonFile(spool, "r")
            streams = [pa.ipc.open_stream(whole.get_stream(start, end - start)) for start, end in pairwise(bounds)]
            for parts in zip(*streams, strict=True):
                yield pa.record_batch(dict(pair for p in parts for pair in zip(p.column_names, p.columns, strict=True)))


def _piece_ends(groups: Sequence[Any], kinds: Iterable[pa.DataType], rows: int) -> list[int]:
    """Return where Arrow ends pieces of this many rows. The digests in checkpoints depend on it."""
    ends = list(accumulate((group.num_rows for group in groups), initial=0))
    by_group = any(map(pa.types.is_dictionary, kinds))  # each row group has its own dictionary
    return sorted({*range(rows, ends[-1], rows), *(ends if by_group else ends[-1:])})


def _gathered(steps: Iterable[pa.RecordBatch], long: Sequence[str], ends: Sequence[int]) -> Iterator[pa.RecordBatch]:
    """Join a few rows at a time into the usual pieces, or into small ones once the `long` columns have filled one."""
    held: list[pa.RecordBatch] = []
    done, size, most_bytes = 0, 0, _PIECE_TEXT_BYTES
    for step in steps:
        while len(step):
            end = ends[bisect_right(ends, done)]
            held.append(part := step[: end - done])
            step, done = step[len(part) :], done + len(part)
            size += part.select(long).nbytes - _SHORT_CELL_BYTES * len(long) * len(part)
            if size > most_bytes:
                most_bytes = _STEP_BYTES // 2
            if done == end or size > most_bytes:
                piece, held, size = pa.concat_batches(held) if held[1:] else part, [], 0
                yield piece
    yield from held  # only if the metadata counts more rows than there are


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
