"""Checks a source's raw pieces and turns them into batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import xxhash

from dtrain.core.batch import Array, Batch, Coded, Column, Matrix, widen
from dtrain.core.prepare import category_codes
from dtrain.core.profile import Profile, check_width, same_columns
from dtrain.core.schema import Schema, positional_names
from dtrain.core.zones import Zoned
from dtrain.errors import InputError, listing
from dtrain.read.columns import Dates, as_integer_categories, convert, missing_rows, plain

_ROLE_NAMES = {"margin": "base margin", "lower": "lower bound", "upper": "upper bound"}


class Stream(Protocol):
    """Rows that this process can read, from the start, any number of times."""

    missing: float | None  # a value that is to be stored as NaN
    shape: tuple[int, int] | None  # if it is known before reading
    progress: float | None  # the share read so far

    def pieces(self, encoder: Encoder) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class Origin:
    """Where a piece came from, for messages."""

    name: str
    rows: Sequence[int] | Array

    def row(self, index: int) -> str:
        return f"{self.name}, row {self.rows[index]}"


class Encoder:
    """Encodes the pieces of one dataset, and profiles them as they pass.

    With a schema, only the model's columns are kept, and they are read as the model's types.
    Cells that equal `missing` become NaN. So do infinite ones, if that is the model's missing value.
    """

    def __init__(self, schema: Schema | None = None, missing: float | None = None) -> None:
        self.schema = schema
        self._missing = (
            schema.missing if missing is None and schema and schema.missing in (np.inf, -np.inf) else missing
        )
        self.profile = Profile()

    def select(self, names: Sequence[str] | None, width: int, where: str) -> Sequence[int]:
        """Return the positions of the columns to keep, in the order to keep them in."""
        if names is not None and len(set(names)) < len(names):
            twice = [name for name, count in Counter(names).items() if count > 1]
            raise InputError(f"More than one column of {where} is named {listing(twice)}.")
        self.profile.offered = self.profile.offered or tuple(names or positional_names(width))
        if self.schema is not None:
            return self.schema.positions(names, width, where)
        check_width(width, sparse=False)
        if not self.profile.rows:
            return range(width)
        return same_columns(self.profile.columns, names or positional_names(width), where)

    def kept_names(self, names: Sequence[str] | None) -> tuple[str, ...] | None:
        """Return the names that the selected columns go by."""
        if self.schema is not None:
            return tuple(self.schema.columns)
        if self.profile.rows:
            return self.profile.names
        return None if names is None else tuple(names)

    def dense(
        self, names: tuple[str, ...] | None, columns: Sequence[Any] | Array, roles: Mapping[str, Any], origin: Origin
    ) -> Batch:
        """Encode the selected columns, given as a sequence or as an array of numbers whose rows are the columns."""
        titles = names or positional_names(len(columns))
        special: dict[int, Column] = {}
        zoned: dict[int, Zoned] = {}
        categorical = self.schema.categories if self.schema else {}
        with np.errstate(over="ignore"):
            if isinstance(columns, np.ndarray) and not categorical:
                x, exact = columns.astype(np.float32, order="C"), dict(enumerate(columns))
            else:
                x, exact = np.empty((len(columns), len(origin.rows)), np.float32), {}
                for position, name in enumerate(titles):
                    if name in self.profile.ids:
                        x[position] = np.nan
                        continue
                    what = f"Column {name!r} of {origin.name}"
                    column = convert(columns[position], what, categorical=name in categorical)
                    if isinstance(column, np.ndarray):
                        x[position] = exact[position] = column
                    elif isinstance(column, Dates):
                        x[position], special[position] = np.nan, column.seconds
                        if column.zoned is not None:
                            zoned[position] = column.zoned
                    else:
                        x[position], special[position] = np.nan, _for_model(column, name, self.schema)
        self._blank_missing(x)
        present = np.full(len(x), x.shape[1])
        low, high = x.min(axis=1), x.max(axis=1)
        if len(gaps := np.flatnonzero(np.isnan(low))):
            holed = x[gaps]
            present[gaps] -= np.count_nonzero(np.isnan(holed), axis=1)
            low[gaps], high[gaps] = np.fmin.reduce(holed, axis=1), np.fmax.reduce(holed, axis=1)
        for position in np.flatnonzero(np.isinf(low) | np.isinf(high)).tolist():
            row = int(np.isinf(x[position]).argmax())
            raise _not_finite(origin.row(row), titles[position], exact[position][row])
        batch = Batch(names, x.T, special, _roles(roles, origin), zoned)
        profile = Profile.of(batch, present, self.profile)
        if self.schema is None:
            # Only a column that spans few float32 steps can lose many of its values.
            narrow = high - low.astype(np.float64) < 4 * x.shape[1] * np.spacing(np.fmax(high, -low))
            profile.blurred = {
                titles[position]
                for position in np.flatnonzero(narrow).tolist()
                if titles[position] not in self.profile.blurred and _float32_merges_values(exact[position], x[position])
            }
        else:
            profile.text = {}  # the model has its own vocabulary
        self.profile.add(profile, origin.name)
        return batch

    def sparse(self, x: Matrix, roles: Mapping[str, Any], origin: Origin, *, ragged: bool = False) -> Batch:
        """Encode a CSR matrix. A ragged one may stop short of the model's columns, or go past them."""
        check_width(x.shape[1], sparse=True)
        with np.errstate(over="ignore"):
            single = x.astype(np.float32)
        single.sum_duplicates()
        self._blank_missing(single.data)
        for entry in np.flatnonzero(np.isinf(single.data))[:1]:
            row = int(np.searchsorted(single.indptr, entry, side="right")) - 1
            raise _not_finite(origin.row(row), f"f{single.indices[entry]}", x[row, single.indices[entry]])
        if self.schema is not None:
            if not ragged:
                self.schema.positions(None, x.shape[1], origin.name)
            single = widen(single, len(self.schema.columns))
        batch = Batch(None, single, {}, _roles(roles, origin))
        self.profile.add(Profile.of(batch, None, self.profile), origin.name)
        return batch

    def _blank_missing(self, values: Array) -> None:
        if self._missing is not None:
            values[values == np.float32(self._missing)] = np.nan


def _for_model(column: Coded, name: str, schema: Schema | None) -> Coded:
    """Spell categories as the model does. Of long names that it doesn't know, one is kept to stand for all."""
    if schema is None or name not in schema.categories:
        return column
    if "int" in schema.categories[name].dtype:
        return as_integer_categories(column)
    if not column.is_long:
        return column
    unknown = category_codes(replace(column, codes=np.arange(len(column.names))), name, schema) < 0
    kept, places = np.unique(np.where(unknown, unknown.argmax(), np.arange(len(unknown))), return_inverse=True)
    return replace(column, codes=np.append(places, -1).astype(np.int32)[column.codes], names=column.names.take(kept))


def _not_finite(where: str, column: str, value: object) -> InputError:
    return InputError(
        f"{where}, column {column!r} holds {value}, but XGBoost takes only finite float32 values. "
        "Replace it with a number, or mark it as missing (NaN, or --na)."
    )


def _float32_merges_values(exact: Array, single: Array) -> bool:
    return len(np.unique(single)) <= 0.75 * len(np.unique(exact))


def role_column(role: str, values: Any) -> Column:
    """Convert a label, weight or the like, which may have several columns."""
    what = f"The {_ROLE_NAMES.get(role, role)}"
    if isinstance(values, Coded):
        return values
    if len(getattr(values, "shape", ())) == 2:
        table = np.asarray(values)
        if table.shape[1] == 1:
            return role_column(role, table[:, 0])
        if role not in ("label", "margin") or table.dtype.kind not in "biuf":
            raise InputError(f"{what} has {table.shape[1]} columns of {table.dtype}; it must be one column.")
        return np.ascontiguousarray(table)
    column = convert(values, what)
    if isinstance(column, Dates):
        if role != "group":
            raise InputError(f"{what} holds dates. Convert them to numbers or text.")
        return column.seconds
    return plain(column) if isinstance(column, Coded) else column


def _roles(roles: Mapping[str, Any], origin: Origin) -> dict[str, Column]:
    return {role: _checked(role, role_column(role, values), origin) for role, values in roles.items()}


def _checked(role: str, column: Column, origin: Origin) -> Column:
    name = _ROLE_NAMES.get(role, role)

    def refuse(bad: Array, problem: str) -> None:
        if bad.any():
            raise InputError(f"{origin.row(int(np.nonzero(bad)[0][0]))}: the {name} {problem}")

    advice = " Fill it in, or leave such rows out (--drop-unlabeled)." if role == "label" else ""
    refuse(missing_rows(column), f"is missing.{advice}")
    if role == "group":
        return _group_ids(column)
    if isinstance(column, Coded):
        if role != "label":
            raise InputError(f"The {name} in {origin.name} holds text; it must be a number.")
        return column
    if column.dtype.kind == "f" and role not in ("lower", "upper"):
        refuse(np.abs(column) > np.finfo(np.float32).max, "is infinite, or too large for float32.")
    if role == "weight":
        refuse(column < 0, "is negative.")
    return column if role == "label" else column.astype(np.float32)


def _group_ids(column: Column) -> Array:
    """Return a 64-bit id for each row's group. XGBoost's own query ids have only 32 bits, and a float32 has 24."""
    if isinstance(column, Coded):
        hashes = [xxhash.xxh3_64_intdigest(name.encode()) for name in column.names.to_pylist()]
        ids: Array = np.array(hashes, np.uint64).view(np.int64)[column.codes]
        return ids
    if column.dtype.kind == "f":
        whole = (column == np.floor(column)) & (np.abs(column) < 2.0**63)
        bits = column.astype(np.float64).view(np.int64)
        return np.where(whole, np.where(whole, column, 0).astype(np.int64), bits)
    return column.astype(np.int64)
