"""Delimited text: finds the separator and the header, and streams the cells as text."""

from __future__ import annotations

import codecs
import csv
import io
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dtrain.data.batch import Array
from dtrain.data.cells import is_missing, is_value
from dtrain.data.paths import File
from dtrain.data.profile import check_width
from dtrain.errors import InputError

# In order of preference: a file that splits evenly on ";" and on "," has decimal commas.
_SEPARATORS = "\t;|,"
_SAMPLE_BYTES, _SAMPLE_ROWS = 1 << 20, 100


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    lines_before: int
    last_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class Delimited:
    def __init__(self, file: File, encoding: str, header: bool | None, known: set[str]) -> None:
        """`known` holds names that the header is expected to have, if there is one."""
        self._file, self._encoding = file, encoding
        sample = file.head(_SAMPLE_BYTES)
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(sample).removeprefix("\ufeff")
        except LookupError:
            raise InputError(f"--encoding {encoding} isn't an encoding that Python knows.") from None
        if "\0" in text:
            raise UnicodeError
        self.separator, rows = _split(text, whole=len(sample) < _SAMPLE_BYTES)
        if not rows:
            raise InputError(f"{file.name} is empty, or its first line is over a megabyte long.")
        self._width = _usual_width(rows)
        check_width(self._width, sparse=False)
        self._block_bytes = max(1 << 21, 4096 * self._width)
        top, body = self._find_header(rows, header, {name.casefold() for name in known})
        self.header = top is not None
        self._skip = top.last_line if top else body[0].lines_before
        titles = (top.cells + [""] * self._width)[: self._width] if top else [""] * self._width
        # A separator at the end of every line makes columns with no name and no content.
        while top and not titles[-1] and not any(row.cells[len(titles) - 1] for row in body):
            titles.pop()
        self.names = [title or f"c{position}" for position, title in enumerate(titles)]
        self.row_numbers = [0] if top and not titles[0] else []

    def _find_header(self, rows: list[_Row], header: bool | None, known: set[str]) -> tuple[_Row | None, list[_Row]]:
        """Tell titles, the header and the data apart."""
        even = [row for row in rows if len(row.cells) == self._width]
        fullest = max(row.filled for row in even)
        first = next(row for row in even if row.filled > fullest / 2)
        before, body = rows[: rows.index(first)], even[even.index(first) + 1 :]
        if header is not False and _is_header(first, body, known):
            return first, body
        if before and header is not False and before[-1].filled >= max(fullest - 1, 2):
            top = before[-1]  # a header of another width: fine if the difference is only empty cells
            if not any(any(row.cells[min(len(top.cells), self._width) :]) for row in [top, first, *body]):
                return top, [first, *body]
        if header:
            return first, body
        data = [row for row in before if row.filled > 1 or any(map(is_value, row.cells))]
        if ragged := [row for row in data if len(row.cells) != self._width]:
            raise self._ragged(ragged[0].last_line, len(ragged[0].cells))
        return None, [*data, first, *body]

    def _ragged(self, line: int, cells: int) -> InputError:
        return InputError(
            f"{self._file.name}, row {line} has {cells} cells, but the other rows have {self._width}. "
            "Mend or remove it."
        )

    def tables(self, wanted: Sequence[int]) -> Generator[tuple[list[pa.Array], Array, float]]:
        """The wanted columns, their rows' numbers as in a spreadsheet, and the share of the file read."""
        skipped: list[int] = []
        errors: list[InputError] = []

        def on_ragged(row: Any) -> str:
            if row.text.strip(self.separator + " \t\r\x1a"):
                errors.append(self._ragged(row.number, row.actual_columns))
                return "error"
            skipped.append(row.number)
            return "skip"

        names = [str(position) for position in range(self._width)]
        read = pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=self._skip,
            encoding=self._encoding,
            block_size=self._block_bytes,
            use_threads=False,  # or ragged rows come without their numbers
        )
        parse = pyarrow.csv.ParseOptions(
            delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_ragged
        )
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        line = self._skip + 1
        with self._file.open() as (stream, share):
            try:
                for piece in pyarrow.csv.open_csv(stream, read, parse, as_text):
                    rows = np.arange(line, line + piece.num_rows + len(skipped))
                    rows = rows[~np.isin(rows, skipped)][: piece.num_rows]
                    line = int(rows[-1]) + 1 if len(rows) else line
                    skipped[:] = [number for number in skipped if number >= line]
                    piece, rows = self._without_blanks(piece, rows)
                    yield [piece.column(position) for position in wanted], rows, share()
            except pa.ArrowInvalid as error:
                if errors:
                    raise errors[0] from None
                if "Empty CSV file" not in str(error) and "Could not skip" not in str(error):
                    raise  # those two mean a header with nothing under it

    def _without_blanks(self, piece: pa.RecordBatch, rows: Array) -> tuple[pa.RecordBatch, Array]:
        for position in range(len(self.names), self._width):
            for row in np.flatnonzero(~_blank(piece.column(position)))[:1]:
                raise InputError(f"{self._file.name}, row {rows[row]} has a cell beyond the last named column.")
        blank = np.ones(len(rows), bool)
        for column in piece.columns:
            blank &= _blank(column)
            if not blank.any():
                return piece, rows
        return piece.filter(~blank), rows[~blank]


def _blank(column: pa.Array) -> Array:
    blank: Array = pc.utf8_is_space(column).fill_null(True).to_numpy(zero_copy_only=False)
    return blank


def _split(text: str, *, whole: bool) -> tuple[str, list[_Row]]:
    """Choose the separator that gives the most rows the same width."""

    def evenness(rows: list[_Row]) -> float:
        width = _usual_width(rows) if rows else 0
        return sum(len(row.cells) == width for row in rows) / len(rows) if width > 1 else 0

    start = text[: 1 << 16]
    splits = {s: _rows(text, s, whole=whole) for s in _SEPARATORS if s in start or s == ","}
    best = max(splits, key=lambda separator: evenness(splits[separator]))
    if not evenness(splits[best]) and evenness(spaced := _rows(text, " ", whole=whole)) > 0.9:
        return " ", spaced
    return best, splits[best]


def _rows(text: str, separator: str, *, whole: bool) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    rows, line = [], 0
    try:
        for count, cells in enumerate(islice(reader, 10 * _SAMPLE_ROWS)):
            row = _Row([cell.strip().strip('"') for cell in cells], line, reader.line_num)
            line = reader.line_num
            if row.filled:
                rows.append(row)
            if len(rows) > _SAMPLE_ROWS or (count > 10 and count * len(cells) > 20_000):
                break
    except csv.Error:  # a huge cell, often from a quote that only this separator leaves open
        return rows
    return rows if whole else rows[:-1]


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _is_header(first: _Row, body: list[_Row], known: set[str]) -> bool:
    if known.intersection(cell.casefold() for cell in first.cells):
        return True
    numbering = [str(position) for position in range(len(first.cells))]
    if len(first.cells) > 2 and first.cells in (numbering, ["", *numbering[:-1]]):
        return True  # pandas' names for an array's columns
    words = values = repeats = 0
    for position, cell in enumerate(first.cells):
        below = [row.cells[position] for row in body if not is_missing(row.cells[position])]
        if is_missing(cell):
            continue
        if below and sum(map(is_value, below)) > len(below) / 2:
            values += is_value(cell)
            words += not is_value(cell)
        else:
            repeats += cell in below
            values += is_value(cell) and not below
    if values or words:
        return 2 * words > values  # a lone word among numbers is a stray cell, not a header
    return not repeats
