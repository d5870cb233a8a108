"""Telling cells that truly span lines from stray quotes, which swallow the rows after them.

All of this runs only once a cell has been seen to hold a line break.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dtrain.errors import InputError
from dtrain.read.paths import LONGEST_ROW_BYTES, File
from dtrain.read.text.cells import is_value

_CHUNK_BYTES = 1 << 18
_QUOTED = '(?:[^"]|"")*'
_ADVICE = "Close the quote or remove it. A quote that belongs to the text must be doubled, inside a quoted cell."
_LINES_THAT_PROVE_ROWS = 5


def check_quotes(file: File, encoding: str, separator: str, longest_cell: int | None = None) -> None:
    """Refuse a quote that is open at the end of a line, unless it closes at the end of a cell."""
    ends = re.escape(separator) + r"\r\n"
    cell = f'(?:"{_QUOTED}" *|(?:"(?:[^"\\r\\n]|"")*")?[^"{ends}][^{ends}]*|)[{ends}]'
    line = 1
    opening = (1, "")  # the first line's number and the text of the chunk in which the open quote began
    open_length = 0  # if it isn't 0, a quote is open
    for chunk in _whole_lines(file, encoding):
        if open_length and _matches(chunk, _QUOTED):
            open_length += len(chunk)
            if longest_cell is not None and open_length > longest_cell:
                raise _unclosed(file, cell, *opening)
        elif open_length or '"' in chunk:
            if open_length and not _matches(chunk, f'{_QUOTED}" *[{ends}](?s:.*)'):
                raise _unclosed(file, cell, *opening)
            text = '"' * bool(open_length) + chunk
            opening, open_length = (line, text), int(not _matches(text, f"(?:{cell})*"))
            if open_length and not _matches(text, f'(?:{cell})*"{_QUOTED}'):
                raise _unclosed(file, cell, *opening)
        line += _line_breaks(chunk)
    if open_length:
        raise _unclosed(file, cell, *opening)


def _whole_lines(file: File, encoding: str) -> Iterator[str]:
    """Yield the file's text in chunks that each end in a line break."""
    decoder, rest, start = codecs.getincrementaldecoder(encoding)(), "", "\ufeff"
    with file.open() as (stream, _):
        while data := stream.read(_CHUNK_BYTES):
            text, start = rest + decoder.decode(data).removeprefix(start), ""
            cut = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
            if len(rest := text[cut:]) > 2 * LONGEST_ROW_BYTES:
                raise file.row_too_long()
            yield text[:cut]
    yield rest.rstrip("\x1a") + "\n"


def _matches(text: str, pattern: str) -> bool:
    """Match the whole text with Arrow's engine, which takes linear time and holds no GIL."""
    return bool(pc.match_substring_regex(pa.scalar(text), f"^(?:{pattern})$").as_py())


def _line_breaks(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _unclosed(file: File, cell: str, line: int, text: str) -> InputError:
    sound = pc.extract_regex(pa.scalar(text), f"^(?P<sound>(?:{cell})*)").as_py()["sound"]
    return InputError(
        f"{file.name}, row {line + _line_breaks(sound)} opens a quote that isn't closed at the end of a cell, "
        f"so it would swallow the rows after it. {_ADVICE}"
    )


@dataclass(frozen=True)
class RowShape:
    """What a file's rows look like. It exposes two stray quotes that happen to close each other."""

    separator: str
    widths: range
    value_columns: frozenset[int]  # those that hold numbers, dates or the like
    full_value_columns: frozenset[int]  # those that hold such a value in every row
    repeated_words: frozenset[tuple[int, str]]  # the column and text of each cell that occurs more than once

    def check(self, where: str, cells: Sequence[str]) -> None:
        """Refuse a row that spans lines if, were its quotes ordinary characters, each line would be a row."""
        lines = [line for line in re.split(r"[\r\n]+", self.separator.join(cells)) if line.strip()]
        rows = [[cell.strip() for cell in line.split(self.separator)] for line in lines]
        even = [row for row in rows if len(row) in self.widths]
        if len(rows) < 2 or len(even) < 0.9 * len(rows):
            return
        if self.full_value_columns and sum(map(self._has_value, even)) <= len(even) / 2:
            return
        many = len(even) >= _LINES_THAT_PROVE_ROWS and self.widths.start > 1
        if many or sum(map(self._is_familiar, even)) >= max(len(even) * 0.9, 2):
            raise InputError(
                f"{where} opens a quote that closes {len(rows) - 1:,} lines later, and those lines look like rows "
                f"of their own, which it would swallow. {_ADVICE}"
            )

    def suspects(self, column: pa.Array) -> list[int]:
        """Return the positions of the cells with line breaks and separators enough to hold whole rows."""
        separators = pc.count_substring(column, self.separator)
        candidates = pc.indices_nonzero(pc.greater_equal(separators, self.widths.start - 1))
        breaks = pc.count_substring_regex(column.take(candidates), r"[\r\n]\s*")
        least = pc.multiply(breaks, 0.9 * (self.widths.start - 1))
        enough = pc.and_(pc.greater(breaks, 0), pc.greater_equal(separators.take(candidates), least))
        positions: list[int] = candidates.filter(enough).to_pylist()
        return positions

    def _has_value(self, row: Sequence[str]) -> bool:
        return any(is_value(cell) for position, cell in enumerate(row) if position in self.full_value_columns)

    def _is_familiar(self, row: Sequence[str]) -> bool:
        return any(
            is_value(cell) if position in self.value_columns else (position, cell) in self.repeated_words
            for position, cell in enumerate(row)
        )
