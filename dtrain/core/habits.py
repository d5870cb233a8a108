"""How a set of files is written. A model saves this, so that later files are read as its training files were."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from dtrain.errors import InputError

Kind: TypeAlias = Literal["number", "boolean", "clock", "date", "text"]


@dataclass(frozen=True)
class ColumnFormat:
    """How one column of text is read."""

    kind: Kind | None = None  # None until the column has had a value
    # The decimal mark of numbers, "." or ",", or the order of dates, "dmy" or "mdy". While it is None,
    # a point is a decimal one, and any other cell that depends on it is refused.
    convention: str | None = None
    assumed: bool = False  # cells have depended on the convention, though their own file didn't show it
    dotted: bool = False  # its dates are written as 01.02.2024


@dataclass(frozen=True)
class FileHabits:
    """What the training files showed, so that prediction needn't guess. None means that they didn't show it."""

    columns: Sequence[str] = ()
    header: bool = True
    label: str | None = None
    na: Sequence[str] = ()
    date_order: str | None = None  # for a column that has none of its own
    decimal: str | None = None  # also for a column that has none of its own
    encoding: str | None = None
    separator: str | None = None
    formats: Mapping[str, ColumnFormat] = field(default_factory=dict)  # by column

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give defaults to the fields that a pickle of model format 1 lacks."""
        vars(self).update({"formats": {}, **state})

    def convention(self, name: str, kind: Kind | None) -> str | None:
        """Return the decimal mark or date order that a column of this kind is expected to have."""
        own = self.formats.get(name, ColumnFormat())
        return (own.convention if own.kind == kind else None) or (self.date_order if kind == "date" else self.decimal)

    def followed_by(self, later: FileHabits, where: str) -> FileHabits:
        """Add what later files show. Refuse them if they prove that an assumption about any cells was unsafe."""
        if not (self.columns and later.columns):
            return self if self.columns else later
        formats = dict(self.formats)
        for name, form in later.formats.items():
            formats[name] = _agreed(name, formats[name], form, where) if name in formats else form
        joined = replace(self.filled_from(later), formats=formats)
        for name, form in formats.items():
            if form.assumed and form.convention is None and joined.decimal == ",":
                raise unsafe_assumption(name, form, where)
        return joined

    def filled_from(self, later: FileHabits) -> FileHabits:
        """Take from later files their spellings of a missing value, and whatever these habits leave open."""
        return replace(
            self,
            na=tuple(dict.fromkeys([*self.na, *later.na])),
            date_order=self.date_order or later.date_order,
            decimal=self.decimal or later.decimal,
            encoding=self.encoding or later.encoding,
            separator=self.separator or later.separator,
        )


def unsafe_assumption(name: str, form: ColumnFormat, where: str) -> InputError:
    """Make the error for cells that were read one way, before or after other cells showed the other way."""
    if form.kind == "date":
        cells, flags = "dates such as 01/02/2024", "--date-order dmy or --date-order mdy"
    else:
        cells, flags = "numbers such as 1.200", "--decimal . or --decimal ,"
    return InputError(
        f"Column {name!r} has {cells}, which can be read two ways, and {where} doesn't agree with the rows "
        f"before it about which. Pass {flags} to say which."
    )


def _agreed(name: str, first: ColumnFormat, later: ColumnFormat, where: str) -> ColumnFormat:
    if first.kind != later.kind:
        if {first.kind, later.kind} != {"number", "boolean"}:
            raise InputError(
                f"Column {name!r} changes from {first.kind} to {later.kind} values in {where}. "
                "Give it one type throughout, or read it as text (--categorical)."
            )
        return first if first.kind == "number" else later
    ways = {form.convention or "." for form in (first, later) if form.convention or form.assumed}
    if len(ways) > 1 and (first.assumed or later.assumed):
        raise unsafe_assumption(name, first, where)
    return first if first.convention or not (later.convention or later.assumed) else later
