"""What a model, or the first of several files, leads one to expect of a file's columns.

With this, a line's own cells show whether it is a header or data, however few rows the file has.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dtrain.core.habits import FileHabits
from dtrain.core.schema import Schema
from dtrain.read.text.cells import CellReader, is_value


@dataclass(frozen=True)
class Expected:
    schema: Schema | None
    habits: FileHabits  # the model's or, without a model, those of the files read so far
    first_columns: Sequence[str]  # the first file's columns; empty while that file is read
    named_by_caller: frozenset[str]  # the columns named in a flag or an argument, with letter case folded
    cells: CellReader

    @property
    def headerless(self) -> bool:
        """Whether the files before this one had no header."""
        return not self.habits.header

    def layout(self, width: int) -> list[str] | None:
        """Return the names for a file of this width that has none. The model's label may be absent."""
        layouts = [list(self.first_columns)]
        if self.schema is not None:
            trained = list(self.habits.columns or self.schema.columns)
            layouts += [trained, [name for name in trained if name != self.habits.label], list(self.schema.columns)]
        return next((layout for layout in layouts if len(layout) == width), None)

    def is_named(self, cells: Sequence[str]) -> bool:
        """Whether a line has the names that are expected. One cell that equals a column's name proves little."""
        folded = {cell.casefold() for cell in cells}
        if self._names:
            return 2 * len(self._names & folded) > min(len(self._names), max(len(folded), 2))
        return not self.named_by_caller.isdisjoint(folded)

    def misfits_and_fits(self, cells: Sequence[str]) -> tuple[int, int] | None:
        """Count a line's words in columns of values, and its cells that suit their column.

        Return None if no expected layout has the line's width.
        """
        if (layout := self.layout(len(cells))) is None:
            return None
        misfits = fits = 0
        for name, cell in zip(layout, cells, strict=True):
            if self.cells.is_missing(cell):
                continue
            if name in self._value_columns:
                fits, misfits = (fits + 1, misfits) if is_value(cell) else (fits, misfits + 1)
            elif self.schema is not None and name in self.schema.categories:
                fits += cell in self.schema.categories[name].lookup
            elif self.schema is not None and name == self.habits.label:
                fits += cell in self.schema.classes
        return misfits, fits

    @cached_property
    def characters(self) -> frozenset[str]:
        """The characters of the model's names, categories and classes."""
        if self.schema is None:
            return frozenset()
        words = [*self.habits.columns, *self.habits.na, *map(str, self.schema.classes)]
        return frozenset().union(*words, *("".join(known.names) for known in self.schema.categories.values()))

    @cached_property
    def _names(self) -> frozenset[str]:
        if self.headerless or (self.schema is not None and not self.schema.named):
            return frozenset()
        return frozenset(name.casefold() for name in (self.schema.columns if self.schema else self.first_columns))

    @cached_property
    def _value_columns(self) -> set[str]:
        """The columns that hold numbers, dates or the like."""
        of_model = set(self.schema.columns) - self.schema.categories.keys() if self.schema else set()
        return of_model | {name for name, form in self.habits.formats.items() if form.kind != "text"}
