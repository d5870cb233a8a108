"""Turns a stored batch into the features and labels of one model."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from dtrain.core.batch import Array, Batch, Coded, Column, Matrix, is_sparse, widen
from dtrain.core.schema import DATE_PARTS, Categories, Schema
from dtrain.errors import InputError

_DAY_SECONDS = 86_400


def features(batch: Batch, schema: Schema, unseen: Counter[str] | None = None) -> Matrix:
    """Order the columns, code the categories and spell out the dates.

    A category that the model doesn't know becomes missing, and is counted in `unseen`.
    """
    if is_sparse(batch.x):
        if schema.categories or schema.dates:
            raise InputError("The model takes text or dates, which a sparse matrix can't hold.")
        x = widen(batch.x, len(schema.columns))
        return type(x)((_missing_as_nan(x.data, schema.missing), x.indices, x.indptr), shape=x.shape)
    order = schema.positions(batch.names, batch.x.shape[1])
    plain = not (batch.special or schema.categories or schema.dates)
    if plain and list(order) == list(range(batch.x.shape[1])):
        return _missing_as_nan(batch.x, schema.missing)
    x = np.empty((len(order) + len(DATE_PARTS) * len(schema.dates), batch.rows), np.float32)
    x[: len(order)] = _missing_as_nan(batch.x.T[order], schema.missing)
    parts_at = len(order)
    for row, (name, position) in enumerate(zip(schema.columns, order, strict=True)):
        column = batch.special.get(position)
        wanted = "text" if name in schema.categories else "dates" if name in schema.dates else "numbers"
        if (held := _kind(column, x[row])) not in (wanted, None):
            raise InputError(f"Column {name!r} holds {held}, but the model was trained on {wanted} there.")
        if wanted == "dates":
            seconds = column if isinstance(column, np.ndarray) else np.full(batch.rows, np.nan)
            if name in schema.zones and position in batch.zoned:
                seconds = batch.zoned[position].on_clock_of(schema.zones[name], seconds)
            x[row] = seconds / _DAY_SECONDS
            x[parts_at : parts_at + len(DATE_PARTS)] = _date_parts(seconds)
            parts_at += len(DATE_PARTS)
        elif wanted == "text" and isinstance(column, Coded):
            codes = category_codes(column, name, schema)
            x[row] = np.where(codes < 0, np.nan, codes)
            if unseen is not None and (count := int(np.count_nonzero(codes == -2))):
                unseen[name] += count
    return x.T


def category_codes(column: Coded, name: str, schema: Schema) -> Array:
    """Return each row's code among the model's categories: -1 if it is missing, -2 if the model lacks it."""
    import pyarrow.compute as pc

    known = schema.categories[name].array
    codes = column.positions_in(known)
    if name in schema.file.formats and (codes == -2).any():  # training trimmed the cells, which pandas doesn't
        trimmed = replace(column, names=pc.utf8_trim_whitespace(column.names))
        return np.where(codes == -2, trimmed.positions_in(known), codes)
    return codes


def labels(column: Column, schema: Schema) -> Array:
    if isinstance(column, Coded):
        column = column.positions_in(Categories(list(map(str, schema.classes))).array)
    elif schema.classes:
        column = np.searchsorted(schema.class_array, column)
    return column.astype(np.float32)


def _kind(special: Column | None, numbers: Array) -> str | None:
    """Return "text", "dates" or "numbers", or None for an empty column, which fits any type."""
    if isinstance(special, Coded):
        return "text" if (special.codes >= 0).any() else None
    if np.isnan(numbers if special is None else special).all():
        return None
    return "numbers" if special is None else "dates"


def _missing_as_nan(values: Array, missing: float | None) -> Array:
    return values if missing is None else np.where(values == np.float32(missing), np.nan, values)


def _date_parts(seconds: Array) -> Array:
    known = ~np.isnan(seconds)
    days, rest = np.divmod(np.where(known, seconds, 0), _DAY_SECONDS)
    dates = days.astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    weekdays = (days + 3) % 7  # Monday is 0; 1970 began on a Thursday
    parts = [months.astype(int) % 12 + 1, (dates - months).astype(int) + 1, weekdays, rest / 3600]
    return np.where(known, np.array(parts), np.nan)
