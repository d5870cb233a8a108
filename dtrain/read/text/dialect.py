"""Settling, from the top of a delimited file, its separator, its header and where its rows begin."""

from __future__ import annotations

import codecs
import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from dtrain.core.profile import check_width
from dtrain.errors import InputError
from dtrain.read.paths import File
from dtrain.read.text.cells import is_value
from dtrain.read.text.expected import Expected
from dtrain.read.text.quotes import RowShape, check_quotes

# In order of preference: a file that splits evenly on ";" and on "," has decimal commas.
_SEPARATORS = "\t;|,"
_SAMPLE_BYTES, _SAMPLE_ROWS = 1 << 20, 100


@dataclass(frozen=True)
class Line:
    """A row of the sample, which may span lines."""

    cells: list[str]
    lines_before: int
    last_line: int

    @cached_property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @cached_property
    def used(self) -> int:
        """How many cells it has, up to the last that isn't empty."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1]), 0)

    def padded(self, width: int) -> list[str]:
        return (self.cells + [""] * width)[:width]


@dataclass(frozen=True)
class Dialect:
    encoding: str
    separator: str
    header: bool
    titles: Sequence[str]  # each column's name, or "" if it has none
    lines_above: int  # the lines above the header, or above the first row if there is no header
    lines_to_skip: int
    width: int  # the number of cells in most rows
    least_width: int  # a row may lack the columns past this, if they are empty throughout
    sample: Sequence[Line]  # the first rows of data


def sniff(file: File, encoding: str, header: bool | None, expected: Expected) -> Dialect:
    """Settle a file's dialect. `header` is the caller's flag."""
    sample = file.head(_SAMPLE_BYTES)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(sample).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"--encoding {encoding} isn't an encoding that Python knows.") from None
    if "\0" in text:
        raise UnicodeError
    separator, lines = _split(text, expected, whole=len(sample) < _SAMPLE_BYTES)
    try:
        dialect = _dialect(file, encoding, separator, lines, header, expected)
    except InputError:
        check_quotes(file, encoding, separator)  # a stray quote would be the true cause
        raise
    for line in lines:  # the reader checks the rows, but never sees the header or what is above it
        if line.lines_before + 1 < line.last_line <= dialect.lines_to_skip:
            check_quotes(file, encoding, separator)
            row_shape(dialect).check(f"{file.name}, row {line.lines_before + 1}", line.cells)
    return dialect


def row_shape(dialect: Dialect) -> RowShape:
    """Describe the sample's rows."""
    rows = [line.padded(dialect.width) for line in dialect.sample]
    columns = [[cell for cell in column if cell] for column in zip(*rows, strict=True)]
    words = Counter((position, cell) for position, column in enumerate(columns) for cell in column)
    return RowShape(
        dialect.separator,
        range(dialect.least_width, max(dialect.width, len(dialect.titles)) + 1),
        frozenset(position for position, column in enumerate(columns) if _mostly_values(column)),
        frozenset(position for position, column in enumerate(columns) if sum(map(is_value, column)) == len(rows)),
        frozenset(word for word, count in words.items() if count > 1),
    )


def uneven(file: File, row: int, cells: int, width: int) -> InputError:
    """Make the error for a row of the wrong width."""
    return InputError(f"{file.name}, row {row} has {cells} cells, but other rows have {width}. Mend or remove it.")


def _dialect(
    file: File, encoding: str, separator: str, lines: list[Line], header: bool | None, expected: Expected
) -> Dialect:
    if not lines:
        raise InputError(f"{file.name} is empty, or its first line is over a megabyte long.")
    width = _usual_width(lines)
    check_width(width, sparse=False)
    top, body = _find_header(file, lines, width, header, expected)
    titles = top.padded(max(width, top.used)) if top else [""] * width
    # A separator at the end of every line makes columns with no name and no content.
    used = max((line.used for line in body if len(line.cells) == width), default=0)
    while top and len(titles) > used and not titles[-1]:
        titles.pop()
    above = (top or body[0]).lines_before
    skip = top.last_line if top else above
    return Dialect(encoding, separator, top is not None, titles, above, skip, width, used or width, body)


def _find_header(
    file: File, lines: list[Line], width: int, header: bool | None, expected: Expected
) -> tuple[Line | None, list[Line]]:
    """Tell titles, the header and the data apart. Return the header, if there is one, and the data."""
    usual = [line for line in lines if len(line.cells) == width]
    least = max(line.used for line in usual[1:] or usual)
    fullest = max(line.filled for line in usual)

    def is_even(line: Line) -> bool:
        """Whether it differs from the usual width only by empty cells, and isn't a few words of a title."""
        title = len(line.cells) < width and line.filled < max(fullest, 2) and not any(map(is_value, line.cells))
        return len(line.cells) >= least and line.used <= width and not title

    even = list(filter(is_even, lines))
    at = next(at for at, line in enumerate(lines) if line in even and line.filled > fullest / 2)
    before, first, after = lines[:at], lines[at], lines[at + 1 :]
    below = [line.padded(width) for line in even[even.index(first) + 1 :]]
    wide = [line for line in before if line.filled >= max(fullest - 1, 2)]
    if header is not False:
        above = before[-1] if before and before[-1] in wide else None
        too_wide = above is not None and above.used > width
        if above and too_wide and len(above.cells) == len(first.cells):
            if _evident_header(above.padded(width), below, expected) is False:
                raise uneven(file, above.last_line, above.used, width)
            return above, [first, *after]  # its last columns are empty, and most rows leave them off
        evident = _evident_header(first.padded(width), below, expected)
        if evident is None and above and expected.is_named(above.cells):
            evident = False
        if not evident and len(wide) > 1 and len(wide[-1].cells) == len(wide[-2].cells) != width:
            raise uneven(file, wide[-1].last_line, len(wide[-1].cells), width)  # these are rows, not titles
        if evident or (evident is None and not _recurs_below(first.padded(width), below)):
            return first, after
        if above and max(line.used for line in [above, *even]) <= min(len(above.cells), width):
            sparse_row = len(above.cells) == width and not header and _is_data(above, expected)
            if not sparse_row or _evident_header(above.cells, below, expected):
                return above, [first, *after]
        if header:
            if above and (too_wide or expected.is_named(above.cells)):
                raise uneven(file, above.last_line, len(above.cells), width)
            return first, after
    start = next((at for at, line in enumerate(before) if _is_data(line, expected)), len(before))
    for line in before[start:]:
        if line not in even:
            raise uneven(file, line.last_line, len(line.cells), width)
    return None, lines[start:]


def _is_data(line: Line, expected: Expected) -> bool:
    """Whether a sparse line at the top of a file with no header is a row, rather than a title."""
    if line.filled > 1 or any(map(is_value, line.cells)):
        return True
    counts = expected.misfits_and_fits(line.cells)
    return counts is not None and not counts[0] and (counts[1] > 0 or expected.cells.is_missing(line.cells[0]))


def _evident_header(cells: list[str], below: list[list[str]], expected: Expected) -> bool | None:
    """Whether a line is plainly a header or plainly data. Return None if it has only words above words."""
    if expected.is_named(cells):
        return True
    numbering = [str(position) for position in range(len(cells))]
    if len(cells) > 2 and cells in (numbering, ["", *numbering[:-1]]) and not expected.headerless:
        return True  # pandas' names for an array's columns
    counts = expected.misfits_and_fits(cells)
    if counts is not None and (any(counts) or expected.headerless or all(map(expected.cells.is_missing, cells))):
        return counts[0] > counts[1]
    if not expected.named_by_caller.isdisjoint(cell.casefold() for cell in cells):
        return True
    words = values = 0
    for position, cell in enumerate(cells):
        if expected.cells.is_missing(cell):
            continue
        column = [row[position] for row in below if not expected.cells.is_missing(row[position])]
        if _mostly_values(column):
            words += not is_value(cell)
            values += is_value(cell)
        elif not column:
            values += is_value(cell)
    return 2 * words > values if words or values else None  # a lone word among numbers is a stray cell


def _recurs_below(cells: list[str], below: list[list[str]]) -> bool:
    return any(cell and cell == other for row in below for cell, other in zip(cells, row, strict=True))


def _mostly_values(cells: Sequence[str]) -> bool:
    return sum(map(is_value, cells)) > len(cells) / 2


def _split(text: str, expected: Expected, *, whole: bool) -> tuple[str, list[Line]]:
    """Choose the separator that yields the expected columns or, failing that, the most rows of one width."""
    usual, start = expected.habits.separator, text[: 1 << 16]
    candidates = dict.fromkeys([s for s in _SEPARATORS if s in start or s == ","] + ([usual] if usual else []))
    splits = {separator: _lines(text, separator, whole=whole) for separator in candidates}
    if usual is not None or expected.schema is not None:
        for separator in sorted(splits, key=lambda separator: separator != usual):
            width = _usual_width(splits[separator])
            if any(len(line.cells) == width and expected.is_named(line.cells) for line in splits[separator][:10]):
                return separator, splits[separator]
    if usual is not None:
        counts = [expected.misfits_and_fits(line.cells) for line in splits[usual][:10]]
        if sum(count is not None and not count[0] for count in counts) > len(counts) / 2:
            return usual, splits[usual]
    best = max(splits, key=lambda separator: _evenness(splits[separator]))
    may_be_spaced = not _evenness(splits[best]) and not _is_column_of_times(splits[best])
    if may_be_spaced and _evenness(spaced := _lines(text, " ", whole=whole)) > 0.9:
        return " ", spaced
    return best, splits[best]


def _is_column_of_times(lines: list[Line]) -> bool:
    """Whether most lines are a date and a time, between which a space is no separator."""
    return sum(":" in line.cells[0] and is_value(line.cells[0]) for line in lines) > len(lines) / 2


def _evenness(lines: list[Line]) -> float:
    """Return the share of lines that have the usual width, or 0 if that is a single cell."""
    width = _usual_width(lines)
    return sum(len(line.cells) == width for line in lines) / len(lines) if width > 1 else 0


def _lines(text: str, separator: str, *, whole: bool) -> list[Line]:
    """Split the first rows that aren't blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    lines, done = [], 0
    try:
        for count, cells in enumerate(islice(reader, 10 * _SAMPLE_ROWS)):
            line = Line([cell.strip().strip('"') for cell in cells], done, reader.line_num)
            done = reader.line_num
            if line.filled:
                lines.append(line)
            if len(lines) > _SAMPLE_ROWS or (count > 10 and count * len(cells) > 20_000):
                break
    except csv.Error:  # a huge cell, often from a quote that only this separator leaves open
        return lines
    return lines if whole else lines[:-1]


def _usual_width(lines: list[Line]) -> int:
    widths = Counter(len(line.cells) for line in lines)
    return max(widths, key=lambda width: (widths[width], width), default=0)
