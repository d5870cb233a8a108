"""Choosing the format in which each column of text is read. cells.py applies it.

A fact is settled by the first block of rows that depends on it, and then holds for the rest of the file. A flag
comes first, then what the file plainly shows, and then the habits of the model's files, or of the files before.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from dtrain.core.habits import ColumnFormat, FileHabits, Kind, unsafe_assumption
from dtrain.core.schema import Schema
from dtrain.errors import InputError
from dtrain.read.encode import Origin
from dtrain.read.text import dates, numerals
from dtrain.read.text.cells import CellReader

_WORDS_THAT_PROVE_TEXT = 100
_UNSETTLED = ColumnFormat()


@dataclass(frozen=True)
class TextColumn:
    """One block of a column."""

    cells: pa.Array
    reader: CellReader
    categorical: bool  # the caller asked for it to be read as text


@dataclass(frozen=True)
class _FewWords:
    """The words at the top of a column, while they are too few to prove that it is text."""

    count: int
    first_place: str
    first: str


class Settler:
    """Settles the formats of the columns of a series of files."""

    def __init__(self, schema: Schema | None, decimal: str | None, date_order: str | None) -> None:
        """`decimal` and `date_order` are the caller's flags."""
        self._schema, self._stated = schema, {"number": decimal, "date": date_order}
        self._few_words: dict[str, _FewWords] = {}
        self.begin_file(FileHabits())

    def begin_file(self, usual: FileHabits) -> None:
        self._usual = usual
        self.formats: dict[str, ColumnFormat] = {}
        # Columns that are usually written alike vouch for each other. This has what each such family has shown.
        self._shown: dict[tuple[str, str | None], str] = {}

    def file_convention(self, kind: Kind) -> str | None:
        """Return the decimal mark or date order that most columns of this file have."""
        found = Counter(form.convention for form in self.formats.values() if form.kind == kind and form.convention)
        return self._stated[kind] or max(found, key=found.__getitem__, default=None)

    def departures(self) -> dict[str, str]:
        """Return the columns that this file writes in another convention than the usual one, with that convention."""
        return {
            name: form.convention
            for name, form in self.formats.items()
            if form.convention and self._usual.convention(name, form.kind) not in (None, form.convention)
            if not self._stated.get(form.kind or "")
        }

    def settle(self, columns: Mapping[str, TextColumn], origin: Origin) -> Mapping[str, ColumnFormat]:
        """Fill in whatever this block of rows depends on, and return every column's format."""
        shown: dict[str, str | None] = {}
        for name, column in columns.items():
            form = self.formats.get(name, _UNSETTLED)
            if form.kind is None or name in self._few_words:
                if (kind := self._kind(name, column, origin)) is None:
                    continue
                dotted = kind == "date" and dates.dotted(column.reader.clean(column.cells))
                form = self.formats[name] = ColumnFormat(kind, self._stated.get(kind), dotted=dotted)
            if form.convention is None and form.kind == "number":
                shown |= _decimal_evidence(name, column, form)
            elif form.convention is None and form.kind == "date":
                shown |= self._order_evidence(name, column)
        self._learn(shown, origin)
        for name, own in shown.items():
            form = self.formats[name]
            evident = own or self._shown.get(self._family(name))
            convention = evident or self._usual.convention(name, form.kind)
            if convention is None:
                _refuse_ambiguous(name, columns[name], form, origin)
            self.formats[name] = ColumnFormat(form.kind, convention, evident is None, form.dotted)
        return self.formats

    def _kind(self, name: str, column: TextColumn, origin: Origin) -> Kind | None:
        usual = self._usual.formats.get(name, _UNSETTLED).kind
        demanded = self._demanded_kind(name, column)
        if name in self._few_words and demanded is None:
            return self._watch_words(name, column, origin)
        if (kind := demanded or usual) in ("text", "date"):
            return kind
        if usual == "clock":
            return usual
        if _starts_with_number(column.cells) and numerals.plain_numbers(column.cells, None):
            return "number"
        known = column.reader.clean(column.cells).drop_null()
        if not len(known):
            return None
        if kind is None:
            found = _evident_kind(known, may_be_date=column.reader.role is None)
            return self._watch_words(name, column, origin) if found == "text" else found
        if numerals.share(known, numerals.BOOLEAN) and not numerals.booleans(known).null_count:
            return "boolean"
        return "clock" if usual is None and numerals.share(known, numerals.CLOCK) > 0.5 else "number"

    def _demanded_kind(self, name: str, column: TextColumn) -> Kind | None:
        """Return the kind that the model, the column's role or a flag calls for. "number" covers its relatives."""
        schema, role = self._schema, column.reader.role
        if schema is not None and role is None:
            return "text" if name in schema.categories else "date" if name in schema.dates else "number"
        if schema is not None and role == "label":
            return "text" if schema.classes_dtype == "object" else "number"
        if column.categorical or role == "group":
            return "text"
        return None if role in (None, "label") else "number"

    def _watch_words(self, name: str, column: TextColumn, origin: Origin) -> Kind:
        """Take a column for text, but refuse its first word if numbers or dates soon outnumber the words."""
        cells = column.reader.clean(column.cells)
        known, earlier = cells.drop_null(), self._few_words.pop(name, None)
        if earlier is None:
            earlier = _FewWords(0, origin.row(pc.index(cells.is_valid(), True).as_py()), known[0].as_py())
        elif len(known) > earlier.count:
            kind = _evident_kind(known, may_be_date=column.reader.role is None)
            if kind != "text":
                raise column.reader.stray(name, ColumnFormat(kind), earlier.first_place, earlier.first)
        if earlier.count + len(known) < _WORDS_THAT_PROVE_TEXT:
            self._few_words[name] = replace(earlier, count=earlier.count + len(known))
        return "text"

    def _order_evidence(self, name: str, column: TextColumn) -> dict[str, str | None]:
        """Map the name to the order that its dates show, or to None. Return nothing if none depends on an order."""
        cells = column.reader.clean(column.cells.filter(dates.needs_order(column.cells)).unique())
        if cells.null_count == len(cells):
            return {}
        orders = dates.shown_orders(cells)
        if (usual := self._usual.convention(name, "date")) in orders:
            return {name: usual}
        newly_dotted = dates.dotted(cells) and not self._usual.formats.get(name, _UNSETTLED).dotted
        return {name: orders[0] if orders else "dmy" if newly_dotted else None}

    def _family(self, name: str) -> tuple[str, str | None]:
        kind = self.formats[name].kind
        assert kind is not None
        return kind, self._usual.convention(name, kind) or ("." if kind == "number" else None)

    def _learn(self, shown: Mapping[str, str | None], origin: Origin) -> None:
        """Record what most columns of each family show, and refuse it if earlier rows were read the other way."""
        votes: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
        for name, convention in shown.items():
            if convention is not None:
                votes[self._family(name)][convention] += 1
        for family in votes.keys() - self._shown.keys():
            usual = family[1]
            self._shown[family] = max((count, way == usual, way) for way, count in votes[family].items())[2]
            for name, form in self.formats.items() if self._shown[family] != usual else ():
                if form.assumed and self._family(name) == family:
                    raise unsafe_assumption(name, form, f"{origin.name} from row {origin.rows[0]} on")


def _starts_with_number(cells: pa.Array) -> bool:
    """Return whether the cells don't begin with NaN, which Arrow reads as a number but which shows no kind."""
    return bytes(numerals.cell_bytes(cells)[:1]) not in b"nN"


def _evident_kind(known: pa.Array, *, may_be_date: bool) -> Kind:
    """Return the kind of most cells, or of nearly all distinct ones: one word for "unknown" may outnumber the rest."""
    distinct = known.unique()

    def mostly(pattern: str) -> bool:
        nearly_all_distinct = len(distinct) >= 10 and numerals.share(distinct, pattern) >= 0.9
        return nearly_all_distinct or numerals.share(known, pattern) > 0.5

    if may_be_date and mostly(dates.DATE_LIKE) and dates.plausible(distinct):
        return "date"
    if mostly(numerals.NUMBER_LIKE):
        return "number"
    if numerals.share(distinct, numerals.BOOLEAN) == 1:
        return "boolean"
    return "clock" if numerals.share(distinct, numerals.CLOCK) == 1 else "text"


def _decimal_evidence(name: str, column: TextColumn, form: ColumnFormat) -> dict[str, str | None]:
    """Map the name to the decimal mark that its numbers show, or to None. Return nothing if none has a mark."""
    data = bytes(numerals.cell_bytes(column.cells))
    if b"," not in data:
        if b"." not in data:
            return {}
        if numerals.begins_with_points(column.cells):
            return {name: "."}
        if form.assumed:
            return {name: None}
    for cells in (column.cells[:200], column.cells):
        bare = numerals.without_ornaments(column.reader.clean(cells))
        if mark := numerals.shown_decimal(bare):
            return {name: mark}
    return {name: None} if numerals.share(bare, "[.,]") else {}


def _refuse_ambiguous(name: str, column: TextColumn, form: ColumnFormat, origin: Origin) -> None:
    """Refuse the first cell that can't be read without a convention. A point alone is taken for a decimal one."""
    if form.kind == "number" and b"," not in bytes(numerals.cell_bytes(column.cells)):
        return
    cells = column.reader.clean(column.cells)
    if form.kind == "date":
        row = pc.index(dates.needs_order(cells), True).as_py()
        raise InputError(
            f"{origin.row(row)}, column {name!r}: {cells[row].as_py()!r} could have the day or the month "
            "first. Pass --date-order dmy or --date-order mdy to say which."
        )
    if (row := pc.index(pc.match_substring(numerals.without_ornaments(cells), ","), True).as_py()) >= 0:
        raise InputError(
            f"{origin.row(row)}, column {name!r}: the comma in {cells[row].as_py()!r} could mark "
            "thousands or decimals. Pass --decimal . or --decimal , to say which."
        )
