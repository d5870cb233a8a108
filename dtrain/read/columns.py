"""One column of any type, as numbers, dates or coded text."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from dtrain.core.batch import Array, Coded
from dtrain.core.zones import Zoned
from dtrain.errors import InputError

_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


@dataclass(frozen=True)
class Dates:
    seconds: Array  # since 1970, on the column's own clock
    zoned: Zoned | None = None


def convert(values: Any, what: str, *, categorical: bool = False) -> Array | Coded | Dates:
    """Convert a NumPy, pandas or Arrow column. `what` names it in errors."""
    if isinstance(values, Dates):
        return values
    if not categorical and isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "biuf":
        return np.asarray(values)
    try:
        array = _arrow(values)
        if types.is_dictionary(array.type):
            return _coded(array)
        if types.is_null(array.type):
            return np.full(len(array), np.nan)
        if is_text(array.type):
            coded = array.dictionary_encode()
            return Coded(_codes(coded), coded.dictionary.cast(pa.string()), categorical)
        if categorical:
            return _coded(array.dictionary_encode())
        return _numbers_or_dates(array)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"{what} can't be used ({error}). It must hold numbers, dates or text, and only one of these. "
            "Convert it, or leave it out (--drop)."
        ) from None


def column_name(label: object) -> str:
    """Return the name for a pandas column label, which may have several levels."""
    return " ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def as_integer_categories(column: Coded) -> Coded:
    """Spell whole floats as integers. A gap turns pandas' integers into floats, which Arrow spells as 1e+10."""
    if column.dtype not in ("float", "double"):
        return column
    numbers = column.names.cast(pa.float64()).to_pylist()
    names = [str(int(number) if number.is_integer() else number) for number in numbers]
    return replace(column, names=pa.array(names, pa.string()))


def plain(column: Coded) -> Array | Coded:
    """Undo the coding of numbers and booleans, for a column that isn't a feature."""
    if column.dtype == "str":
        return column
    values = column.names.cast(column.dtype).take(pa.array(column.codes, mask=column.codes < 0))
    return _numbers(values)


def _arrow(values: Any) -> pa.Array:
    if hasattr(values, "cat") and values.cat.categories.dtype.kind not in "biuf":
        values = values.cat.rename_categories(values.cat.categories.astype(str))
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def is_text(kind: pa.DataType) -> bool:
    # Older Parquet writers store text as bytes; bytes that aren't text fail when they are cast.
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def _codes(array: pa.DictionaryArray) -> Array:
    codes: Array = array.indices.cast(pa.int32()).fill_null(-1).to_numpy()
    return codes


def _coded(array: pa.DictionaryArray) -> Coded:
    """Convert categories that the caller declared, whose names may be numbers, missing or repeated."""
    kind = array.dictionary.type
    is_number = types.is_integer(kind) or types.is_boolean(kind) or types.is_floating(kind)
    names = array.dictionary.cast(pa.string())
    coded = Coded(_codes(array), names, declared=True)
    usable = pc.and_(names.is_valid(), pc.invert(array.dictionary.is_null(nan_is_null=True)))
    distinct = names.filter(usable).unique()
    if len(distinct) < len(names):
        coded = replace(coded, codes=np.maximum(coded.positions_in(distinct), -1))
    return replace(coded, names=distinct, dtype=str(kind) if is_number else "str")


def _numbers(array: pa.Array) -> Array:
    if array.null_count or types.is_decimal(array.type):
        array = array.cast(pa.float64(), safe=False)
    numbers: Array = array.to_numpy(zero_copy_only=False)
    return numbers


def _numbers_or_dates(array: pa.Array) -> Array | Dates:
    kind = array.type
    if types.is_date(kind):
        return Dates(in_seconds(array.cast(pa.timestamp("ms"))))
    if types.is_timestamp(kind):
        if not kind.tz or array.null_count == len(array):
            return Dates(in_seconds(array))
        local = in_seconds(pc.local_timestamp(array))
        return Dates(local, Zoned.in_zone(kind.tz, np.round(local - in_seconds(array))))
    if types.is_time(kind):
        return in_seconds(array.cast(pa.time64("ns")))
    if types.is_duration(kind):
        return in_seconds(array)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_decimal(kind):
        return _numbers(array)
    raise pa.ArrowTypeError(f"its type is {kind}")


def in_seconds(array: pa.Array) -> Array:
    """Convert timestamps, times or durations to seconds, with NaN for a missing one."""
    return _numbers(array.cast(pa.int64())) / _TICKS_A_SECOND[array.type.unit]


def missing_rows(column: Array | Coded | Dates) -> Array:
    if isinstance(column, Coded):
        return column.codes < 0
    return np.isnan(column.seconds if isinstance(column, Dates) else column)
