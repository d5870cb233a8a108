"""Reading a column of text cells in a given format. Nothing is guessed here: settle.py chooses the format."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrain.core.habits import ColumnFormat
from dtrain.core.schema import Categories
from dtrain.core.zones import Zoned
from dtrain.errors import InputError
from dtrain.read.columns import Dates, in_seconds
from dtrain.read.encode import Origin
from dtrain.read.text import dates, numerals

_MISSING_LABEL = {"", "na", "n/a", "n.a.", "<na>", "#n/a", "#na", "nan", "nat", "null", "\\n", "?"}
_MISSING = _MISSING_LABEL | {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}  # these could be classes
_VALUE = re.compile("|".join([numerals.NUMBER_LIKE, numerals.BOOLEAN, numerals.CLOCK, dates.DATE_LIKE]))
_KIND_NAMES = {"boolean": "true or false", "clock": "a time of day", "number": "a number", "date": "a date"}


def is_value(cell: str) -> bool:
    """Whether a cell is a number, a date or the like, rather than a word."""
    return _VALUE.match(cell) is not None


class CellReader:
    """Reads the cells of features or, with `role`, those of the label or another role."""

    def __init__(self, na: Iterable[str], *, role: str | None = None, for_model: bool = False) -> None:
        """`na` has more spellings of a missing value. `for_model` says that the columns' types can't be changed."""
        extra = {str(word).strip().lower() for word in na}
        self.role, self._for_model = role, for_model
        self._missing = extra | (_MISSING_LABEL if role else _MISSING)
        self._missing_array = pa.array(self._missing, pa.string())
        self._missing_numbers = pa.array([float(w) for w in extra if re.match(numerals.NUMBER, w)], pa.float64())

    def is_missing(self, cell: str) -> bool:
        return cell.lower() in self._missing

    def clean(self, cells: pa.Array) -> pa.Array:
        """Trim the cells, and make null those that spell a missing value."""
        cells = pc.utf8_trim_whitespace(cells)
        if pc.any(pc.starts_with(cells, '"')).as_py():  # a quote after a space isn't one to the parser
            cells = pc.replace_substring_regex(cells, '^"(.*)"$', r"\1")
        absent = pc.is_in(pc.utf8_lower(cells), self._missing_array)
        return pc.if_else(absent, None, cells) if pc.any(absent).as_py() else cells

    def read(self, name: str, cells: pa.Array, form: ColumnFormat, origin: Origin) -> pa.Array | Dates:
        """Return the column's values, or refuse the first cell that doesn't fit its format."""
        if cells.null_count == len(cells):
            return pa.nulls(len(cells))
        exact = self.role == "label"
        if form.kind == "number" and (plain := numerals.plain_numbers(cells, form.convention, exact=exact)):
            return self._finished(plain)
        cells = self.clean(cells)
        if cells.null_count == len(cells):
            return pa.nulls(len(cells))
        if form.kind == "text":
            return cells
        if form.kind == "date":
            coded = cells.dictionary_encode()
            times, offsets = dates.parse(coded.dictionary, form.convention or "dmy")
            times = self._checked(name, cells, times.take(coded.indices), form, origin)
            zoned = Zoned.at_offsets(np.append(offsets, np.nan)[coded.indices.fill_null(-1)])
            return Dates(in_seconds(times), zoned)
        if form.kind == "number":
            values = numerals.numbers(cells, form.convention, exact=exact)
        else:
            values = numerals.booleans(cells) if form.kind == "boolean" else numerals.clock_seconds(cells)
        return self._finished(self._checked(name, cells, values, form, origin))

    def read_categories(self, cells: pa.Array, known: Categories) -> pa.Array:
        """Spell the cells as a model spells this column's categories."""
        # Whatever was a category in training is one now, be it "NA" or " padded ".
        words = pc.if_else(pc.is_in(cells, known.array), cells, self.clean(cells))
        if known.dtype == "bool":
            return pc.utf8_lower(words)
        return words if known.dtype == "str" else pc.replace_substring_regex(words, r"^(-?)0*(\d+)(\.0+)?$", r"\1\2")

    def stray(self, name: str, form: ColumnFormat, where: str, value: str) -> InputError:
        """Make the error for a cell that doesn't fit its column's format."""
        start = f"{where}, column {name!r}: {value!r} isn't {_KIND_NAMES[form.kind or 'number']}"
        if form.kind == "number" and re.match(numerals.NUMBER_LIKE, value):
            return InputError(
                f"{start} with {form.convention or '.'!r} as the decimal mark, as the rows before it were read. "
                "If they have the other mark, pass --decimal; if not, write the whole column one way."
            )
        as_text = "" if self._for_model else f"; if the column is text, --categorical {name!r}"
        order = f" Its dates were read with --date-order {form.convention}." * (
            form.kind == "date" and form.convention is not None
        )
        return InputError(
            f"{start}, as the column's other values are.{order} If it means missing, pass --na {value!r}{as_text}."
        )

    def _checked(self, name: str, cells: pa.Array, values: pa.Array, form: ColumnFormat, origin: Origin) -> pa.Array:
        if values.null_count > cells.null_count:
            row = pc.index(pc.and_(values.is_null(), cells.is_valid()), True).as_py()
            raise self.stray(name, form, origin.row(row), cells[row].as_py())
        return values

    def _finished(self, values: pa.Array) -> pa.Array:
        """Blank the numbers that mean missing, and make a label of whole numbers one of integers."""
        if len(self._missing_numbers) and not pa.types.is_boolean(values.type):
            values = pc.if_else(pc.is_in(values.cast(pa.float64(), safe=False), self._missing_numbers), None, values)
        if self.role == "label" and pa.types.is_floating(values.type):
            with suppress(pa.ArrowInvalid):
                return values.cast(pa.int64())
        return values
