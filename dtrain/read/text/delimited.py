"""Streaming the cells of a delimited file as text. Every line becomes a row, is counted, or is refused."""

from __future__ import annotations

import csv
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from more_itertools import chunked

from dtrain.core.batch import Array
from dtrain.core.tally import BLANK_LINES, SHORT_ROWS, TITLE_LINES
from dtrain.errors import InputError
from dtrain.read.paths import LONGEST_ROW_BYTES, File
from dtrain.read.text.dialect import Dialect, row_shape, uneven
from dtrain.read.text.numerals import cell_bytes
from dtrain.read.text.quotes import RowShape, check_quotes

_MOST_PARTS = 4


class Delimited:
    """One pass over one file."""

    def __init__(self, file: File, dialect: Dialect) -> None:
        self._file, self.dialect, self.header = file, dialect, dialect.header
        self.names = [title or f"c{position}" for position, title in enumerate(dialect.titles)]
        self.index_names = self.names[:1] if dialect.header and not dialect.titles[0] else []
        self.tally = Counter({TITLE_LINES: dialect.lines_above})
        self._width = max(dialect.width, len(self.names))
        # The rows that Arrow has set aside for their width, by number. None stands for a blank line.
        self._set_aside: deque[tuple[int, list[str] | None]] = deque()
        self._refused: tuple[int, int, str] | None = None  # the number, width and text of a refused row
        self._shortest = (self._width, 0)  # the width and number of the shortest row so far
        self._used = dialect.least_width  # how many columns there are up to the last that has had a value
        self._shape: RowShape | None = None  # made once a cell has spanned lines

    def tables(self, wanted: Sequence[int]) -> Generator[tuple[list[pa.Array], Array, float]]:
        """Yield the wanted columns, their rows' numbers as in a spreadsheet, and the share of the file read."""
        next_row = self.dialect.lines_to_skip + 1
        for columns, share in self._blocks():
            columns, rows, next_row = self._with_rows_set_aside(columns, next_row)
            self._check_line_breaks(columns, rows)
            self._check_last_columns(columns, rows)
            columns, rows = self._without_blanks(columns, rows)
            if len(rows):
                yield [columns[position] for position in wanted], rows, share

    def _blocks(self) -> Iterator[tuple[list[pa.Array], float]]:
        """Yield the rows of the usual width, and then an empty block for any others to join."""
        dialect = self.dialect
        names = [str(position) for position in range(dialect.width)]
        # Wide rows need large blocks to be read quickly. Arrow reads 32 ahead, so it is given each in parts.
        part_bytes, parts = max(LONGEST_ROW_BYTES, 4096 * dialect.width), 1
        while part_bytes > LONGEST_ROW_BYTES:
            part_bytes, parts = part_bytes // 2, min(2 * parts, _MOST_PARTS)
        read = pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=dialect.lines_to_skip,
            encoding=dialect.encoding,
            block_size=part_bytes,
            use_threads=False,  # or uneven rows come without their numbers
        )
        parse = pyarrow.csv.ParseOptions(
            delimiter=dialect.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=self._on_uneven_row,
        )
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        with self._file.open() as (stream, share):
            try:
                for block in chunked(pyarrow.csv.open_csv(stream, read, parse, as_text), parts):
                    block[:] = [pa.concat_batches(block)] if len(block) > 1 else block
                    yield block[0].columns, share()
            except pa.ArrowInvalid as error:
                if self._refused is not None:
                    row, cells, text = self._refused
                    if "\n" in text or "\r" in text:
                        check_quotes(self._file, dialect.encoding, dialect.separator)
                    raise uneven(self._file, row, cells, dialect.width) from None
                if "straddl" in str(error):  # a row is longer than a block
                    check_quotes(self._file, dialect.encoding, dialect.separator, part_bytes // 8)
                    raise self._file.row_too_long() from None
                if dialect.sample or not any(words in str(error) for words in ("Empty CSV file", "Could not skip")):
                    raise  # those two errors mean a header with nothing under it
        if self._set_aside:
            yield [pa.array([], pa.string())] * dialect.width, 1.0

    def _on_uneven_row(self, row: Any) -> str:
        """Set a row aside if it is blank or differs only by empty cells at its end. Have Arrow stop at any other."""
        if not row.text.strip(self.dialect.separator + " \t\r\x1a"):
            self._set_aside.append((row.number, None))
            return "skip"
        if row.actual_columns >= self.dialect.least_width and len(row.text) < csv.field_size_limit():
            cells = next(csv.reader([row.text], delimiter=self.dialect.separator))
            if not "".join(cells[len(self.names) :]).strip():
                self._set_aside.append((row.number, cells))
                return "skip"
        self._refused = row.number, row.actual_columns, row.text
        return "error"

    def _with_rows_set_aside(self, columns: list[pa.Array], first_row: int) -> tuple[list[pa.Array], Array, int]:
        """Put the uneven rows back among a block's. Return the columns, the rows' numbers, and the next number."""
        count, aside = len(columns[0]), dict[int, list[str] | None]()
        while self._set_aside and self._set_aside[0][0] <= first_row + count + len(aside):
            aside.update([self._set_aside.popleft()])
        rows = np.arange(first_row, next_row := first_row + count + len(aside))
        columns = columns + [pa.nulls(count, pa.string())] * (self._width - len(columns))
        even = np.delete(rows, np.array(list(aside), int) - first_row) if aside else rows
        if self.dialect.width < len(self.names):
            self._count_short(self.dialect.width, even[~_blank_rows(columns)])
        if not aside:
            return columns, rows, next_row
        for row, cells in aside.items():
            if cells is not None and len(cells) < len(self.names):
                self._count_short(len(cells), [row])
        padded = [(cells or []) + [""] * (self._width - len(cells or [])) for cells in aside.values()]
        order = np.argsort(np.concatenate([even, list(aside)]))
        extra = (pa.array([cells[at] or None for cells in padded], pa.string()) for at in range(self._width))
        return [pa.concat_arrays(pair).take(order) for pair in zip(columns, extra, strict=True)], rows, next_row

    def _count_short(self, width: int, rows: Sequence[int] | Array) -> None:
        self.tally[SHORT_ROWS] += len(rows)
        if len(rows):
            self._shortest = min(self._shortest, (width, int(rows[0])))

    def _check_line_breaks(self, columns: list[pa.Array], rows: Array) -> None:
        """Refuse a cell that spans lines only because of a stray quote."""
        for column in columns:
            data = bytes(cell_bytes(column))
            if b"\n" not in data and b"\r" not in data:
                continue
            if self._shape is None:
                check_quotes(self._file, self.dialect.encoding, self.dialect.separator)
                self._shape = row_shape(self.dialect)
            for at in self._shape.suspects(column):
                self._shape.check(f"{self._file.name}, row {rows[at]}", [cells[at].as_py() or "" for cells in columns])

    def _check_last_columns(self, columns: list[pa.Array], rows: Array) -> None:
        """Refuse a value in a column that has no name, or that some row lacks: that row's cells may have shifted."""
        for position in range(min(self._used, len(self.names)), self._width):
            for at in np.flatnonzero(~_blank(columns[position]))[:1]:
                if position >= len(self.names):
                    raise InputError(f"{self._file.name}, row {rows[at]} has a cell beyond the last named column.")
                self._used = position + 1
        cells, row = self._shortest
        if cells < self._used:
            raise uneven(self._file, row, cells, len(self.names))

    def _without_blanks(self, columns: list[pa.Array], rows: Array) -> tuple[list[pa.Array], Array]:
        blank = _blank_rows(columns)
        if not blank.any():
            return columns, rows
        self.tally[BLANK_LINES] += int(blank.sum())
        return [column.filter(~blank) for column in columns], rows[~blank]


def _blank_rows(columns: Sequence[pa.Array]) -> Array:
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= _blank(column)
        if not blank.any():
            break
    return blank


def _blank(column: pa.Array) -> Array:
    blank: Array = pc.utf8_is_space(column).fill_null(True).to_numpy(zero_copy_only=False)
    return blank
