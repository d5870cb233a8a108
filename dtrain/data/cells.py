"""Text cells as numbers, dates or categories. A column's type is settled once, and then held to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from dtrain.data import dates
from dtrain.data.encode import Origin
from dtrain.data.schema import Schema
from dtrain.errors import InputError

if TYPE_CHECKING:
    from dtrain.data.files import Files

_MISSING_LABEL = {"", "na", "n/a", "n.a.", "<na>", "#n/a", "#na", "nan", "nat", "null", "\\n", "?"}
_MISSING = _MISSING_LABEL | {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}  # these could be classes
_GAP = "' \N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_CURRENCY = "$€£¥"
_ORNAMENTS = f"[{_CURRENCY}{_GAP}%]"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$|^[-+]?(?i:inf|infinity)$"
_NUMBER_LIKE = (
    f"{_NUMBER}|^[-+(\N{MINUS SIGN}]?([{_CURRENCY}] ?-?)?"
    rf"(\d{{1,3}}(,\d{{3}})+(\.\d+)?|\d{{1,3}}(\.\d{{3}})+(,\d+)?|\d{{1,3}}([{_GAP}]\d{{3}})+([.,]\d+)?|\d*[.,]?\d+)"
    rf"([eE][-+]?\d+)?([{_GAP}]?[{_CURRENCY}%])?\)?$"
)
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+(\{1}\d*)?$"
_CLOCK = r"^(?P<h>\d\d?)(?::(?P<m>\d\d)(?::(?P<s>\d\d(?:\.\d+)?))?|\.(?P<dm>\d\d)\.(?P<ds>\d\d))$"
_BOOLEAN = r"^(?i:true|false)$"
_VALUE = re.compile("|".join([_NUMBER_LIKE, _BOOLEAN, _CLOCK, dates.DATE_LIKE]))
_SETTLED_CELLS = 100


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_value(cell: str) -> bool:
    """Whether a cell is a number, a date or the like, rather than a word."""
    return _VALUE.match(cell) is not None


@dataclass
class _Column:
    kind: str | None = None  # "number", "date" or "text"
    tidy: bool = True  # Arrow has read every cell so far as it stood
    decimal: str | None = None
    cells: int = 0  # seen before the kind is settled
    first: tuple[str, str] | None = None  # the place and text of the first of them


class Cells:
    """Reads the columns of a set of files. With a schema, their types are the model's."""

    def __init__(self, options: Files, schema: Schema | None) -> None:
        self._schema, self._stated_decimal = schema, options.decimal
        self._decimal: str | None = options.decimal  # as any column has shown it
        self._columns: dict[str, _Column] = {}
        self.date_order = options.date_order
        self._usual_order = schema.file.date_order if schema else None
        extra = [*options.na, *(schema.file.na if schema else ())]
        self._na = {str(word).strip().lower() for word in extra}
        self._na_numbers = pa.array([float(word) for word in self._na if re.match(_NUMBER, word)], pa.float64())

    def begin_file(self, columns: Sequence[pa.Array]) -> None:
        """Look at the first rows together, since 1.200 is 1200 where the other columns have decimal commas."""
        heads = pa.chunked_array([column[:100] for column in columns], pa.string())
        bare = pc.replace_substring_regex(heads.combine_chunks(), rf"{_ORNAMENTS}|[()]", "")
        self._decimal = self._stated_decimal or _shown_decimal(bare)
        for column in self._columns.values():
            column.decimal = None

    def feature(self, name: str, cells: pa.Array, origin: Origin, *, text: bool) -> pa.Array:
        schema = self._schema
        if name not in self._columns:
            kind = "text" if text else None
            if schema is not None:
                kind = "text" if name in schema.categories else "date" if name in schema.dates else "number"
            self._columns[name] = _Column(kind, cells=_SETTLED_CELLS if kind else 0)
        if schema is None or name not in schema.categories:
            return self._read(name, cells, origin, _MISSING)
        known = schema.categories[name]
        # Whatever was a category in training is one now, be it "NA" or " padded ".
        words = pc.if_else(pc.is_in(cells, known.array), cells, self._clean(cells, _MISSING))
        if known.dtype == "bool":
            return pc.utf8_lower(words)
        return words if known.dtype == "str" else pc.replace_substring_regex(words, r"^(-?\d+)\.0+$", r"\1")

    def role(self, role: str, name: str, cells: pa.Array, origin: Origin, *, text: bool) -> pa.Array:
        if name not in self._columns:
            kind = "text" if role == "group" or text else None if role == "label" else "number"
            if role == "label" and self._schema is not None:
                kind = "text" if self._schema.classes_dtype == "object" else "number"
            self._columns[name] = _Column(kind, cells=_SETTLED_CELLS if kind else 0)
        values = self._read(name, cells, origin, _MISSING_LABEL, label=role == "label")
        if role == "label" and pa.types.is_floating(values.type):
            with suppress(pa.ArrowInvalid):
                return values.cast(pa.int64())
        return values

    def _read(self, name: str, cells: pa.Array, origin: Origin, missing: set[str], label: bool = False) -> pa.Array:
        column = self._columns[name]
        if cells.null_count == len(cells):
            return pa.nulls(len(cells))
        plain = column.tidy and (column.decimal or self._decimal) != ","
        if plain and (column.kind == "number" or (column.kind is None and _is_number(cells.drop_null()[0]))):
            try:
                numbers = _exact_integers(cells) if label else None
                numbers = cells.cast(pa.float64()) if numbers is None else numbers
                column.kind, column.cells = "number", _SETTLED_CELLS
                return self._without_na(numbers)
            except pa.ArrowInvalid:
                column.tidy = False
        cells = self._clean(cells, missing)
        if cells.null_count == len(cells):
            return pa.nulls(len(cells))
        if column.cells < _SETTLED_CELLS:
            self._settle(name, cells, origin, label)
        if column.kind == "text":
            return cells
        values = self._numbers(name, cells, origin) if column.kind == "number" else self._dates(name, cells, origin)
        if values.null_count > cells.null_count:
            row = pc.index(pc.and_(values.is_null(), cells.is_valid()), True).as_py()
            raise self._stray(name, column.kind, origin.row(row), cells[row].as_py())
        return self._without_na(values) if pa.types.is_floating(values.type) else values

    def _settle(self, name: str, cells: pa.Array, origin: Origin, label: bool) -> None:
        """Go by most cells, or by nearly all distinct ones: one word for "unknown" may outnumber the rest."""
        column, known = self._columns[name], cells.drop_null()
        distinct = known.unique()

        def mostly(pattern: str) -> bool:
            return _share(known, pattern) > 0.5 or (len(distinct) >= 10 and _share(distinct, pattern) >= 0.9)

        kind = "text"
        if not label and mostly(dates.DATE_LIKE) and dates.plausible(distinct):
            kind = "date"
        elif mostly(_NUMBER_LIKE) or _share(distinct, _BOOLEAN) == 1 or _share(distinct, _CLOCK) == 1:
            kind = "number"
        if column.first is not None and kind != "text" and len(known) > column.cells:
            raise self._stray(name, kind, *column.first)
        column.kind = column.kind or kind
        # A few words at the top of a column aren't yet proof that it is text.
        column.cells += len(known) if column.kind == "text" else _SETTLED_CELLS
        column.first = column.first or (origin.row(pc.index(cells.is_valid(), True).as_py()), known[0].as_py())

    def _stray(self, name: str, kind: str | None, where: str, value: str) -> InputError:
        as_text = "" if self._schema else f"; if the column is text, --categorical {name!r}"
        return InputError(
            f"{where}, column {name!r}: {value!r} isn't a {kind}, as the column's other values are. "
            f"If it means missing, pass --na {value!r}{as_text}."
        )

    def _clean(self, cells: pa.Array, missing: set[str]) -> pa.Array:
        cells = pc.utf8_trim_whitespace(cells)
        if pc.any(pc.starts_with(cells, '"')).as_py():  # a quote after a space isn't one to the parser
            cells = pc.replace_substring_regex(cells, '^"(.*)"$', r"\1")
        absent = pc.is_in(pc.utf8_lower(cells), pa.array(missing | self._na, pa.string()))
        return pc.if_else(absent, None, cells) if pc.any(absent).as_py() else cells

    def _without_na(self, numbers: pa.Array) -> pa.Array:
        if not len(self._na_numbers):
            return numbers
        return pc.if_else(pc.is_in(numbers.cast(pa.float64(), safe=False), self._na_numbers), None, numbers)

    def _numbers(self, name: str, cells: pa.Array, origin: Origin) -> pa.Array:
        """Numbers as people write them. What can't be read becomes null."""
        column, sample = self._columns[name], cells.drop_null()
        if (column.decimal or self._decimal) != "," and _is_number(sample[0]):
            with suppress(pa.ArrowInvalid):
                return cells.cast(pa.float64())
        if _share(sample[:1], _BOOLEAN) and _share(sample, _BOOLEAN) == 1:
            return pc.equal(pc.utf8_lower(cells), "true")
        if _share(sample[:1], _CLOCK) and _share(sample, _CLOCK) == 1:
            parts = pc.extract_regex(cells, _CLOCK).flatten()
            h, m, s, dm, ds = (pc.utf8_lpad(p, 1, "0").cast(pa.float64()).to_numpy(False) for p in parts)
            return pa.array(h * 3600 + (m + dm) * 60 + s + ds, from_pandas=True)
        bare = pc.if_else(pc.match_substring_regex(cells, _NUMBER_LIKE), cells, None)
        for pattern, replacement in [(_ORNAMENTS, ""), ("^\N{MINUS SIGN}", "-"), (r"^\((.*)\)$", r"-\1")]:
            bare = pc.replace_substring_regex(bare, pattern, replacement)
        decimal = self._decimal_mark(name, bare, origin)
        thousands = "." if decimal == "," else ","
        grouped = pc.match_substring_regex(bare, _GROUPED.format(thousands, decimal))
        bare = pc.if_else(grouped, pc.replace_substring(bare, thousands, ""), bare)
        bare = pc.replace_substring(pc.replace_substring(bare, thousands, "?"), decimal, ".")
        numbers = pc.if_else(pc.match_substring_regex(bare, _NUMBER), bare, None).cast(pa.float64())
        return pc.if_else(pc.ends_with(cells, "%"), pc.divide(numbers, 100), numbers)

    def _decimal_mark(self, name: str, cells: pa.Array, origin: Origin) -> str:
        """The column's own mark or, where its numbers could be read either way, the file's."""
        column = self._columns[name]
        column.decimal = column.decimal or self._stated_decimal
        column.decimal = column.decimal or _shown_decimal(cells)
        self._decimal = self._decimal or column.decimal
        comma = pc.index(pc.match_substring(cells, ","), True).as_py()
        if comma >= 0 and not (column.decimal or self._decimal):
            raise InputError(
                f"{origin.row(comma)}, column {name!r}: the comma in {cells[comma].as_py()!r} could mark "
                "thousands or decimals. Pass --decimal . or --decimal , to say which."
            )
        return column.decimal or self._decimal or "."

    def _dates(self, name: str, cells: pa.Array, origin: Origin) -> pa.Array:
        coded = cells.dictionary_encode()
        self.date_order = self.date_order or dates.shown_order(coded.dictionary)
        order = self.date_order or self._usual_order
        if order is None and (row := pc.index(dates.ambiguous(cells), True).as_py()) >= 0:
            raise InputError(
                f"{origin.row(row)}, column {name!r}: {cells[row].as_py()!r} could have the day or the month "
                "first. Pass --date-order dmy or --date-order mdy to say which."
            )
        return dates.parse(coded.dictionary, order or "dmy").take(coded.indices)


def _shown_decimal(cells: pa.Array) -> str | None:
    """A mark that can't be grouping thousands shows which is the decimal one."""
    votes = {}
    for mark, other in [(".", ","), (",", ".")]:
        last = pc.match_substring_regex(cells, rf"^[-+]?[\d\{other}]*\{mark}\d+([eE].*)?$")
        votes[mark] = _mean(pc.and_not(last, pc.match_substring_regex(cells, _GROUPED.format(mark, other))))
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def _is_number(cell: pa.Scalar) -> bool:
    """A cheap look at one cell, since a cast that fails on every cell is slow."""
    return re.match(_NUMBER, cell.as_py()) is not None


def _exact_integers(cells: pa.Array) -> pa.Array | None:
    """Long integers, which float64 would merge."""
    if pc.max(pc.binary_length(cells)).as_py() > 15 and _share(cells, r"^-?\d{1,18}$") == 1:
        return cells.cast(pa.int64())
    return None


def _mean(flags: pa.Array) -> float:
    return float(pc.mean(flags).as_py() or 0)


def _share(cells: pa.Array, pattern: str) -> float:
    return _mean(pc.match_substring_regex(cells, pattern))
