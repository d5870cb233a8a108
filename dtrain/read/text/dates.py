"""Dates as people write them."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrain.core.batch import Array

_TIME = r"([T ,]+\d\d?:\d\d.*)?$"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_YEAR_LAST = r"^(\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d)"
DATE_LIKE = "|".join(
    form + _TIME
    for form in (
        r"^\d{4}[./-]\d\d?[./-]\d\d?",
        r"^\d\d?[/-]\d\d?[/-](\d{4}|\d\d)",
        r"^(\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d)",  # but not a version, such as 1.2.10
        rf"^([A-Za-z]+,? )?(\d\d?\.?[ -]{_MONTH}[ ,-]+|{_MONTH} \d\d?(st|nd|rd|th)?,? )(\d{{4}}|\d\d)",
    )
)
_PLAIN_ISO = r"^\d{4}-\d\d-\d\d([T ][\d:.]+)?$"
_OVER_TWELVE = r"(1[3-9]|2\d|3[01])"
_SHOWS_ORDER = {"mdy": rf"^\d\d?[./-]{_OVER_TWELVE}[./-]", "dmy": rf"^{_OVER_TWELVE}[./-]\d\d?[./-]"}
_ZONE = r"(Z|UTC|GMT|(UTC|GMT)?[-+]([01]?\d|2[0-3])(:?[0-5]\d)?)"
_CLOCK_AND_ZONE = rf"(\d:\d\d(:\d\d(\.\d+)?)?) ?{_ZONE}$"


def plausible(cells: pa.Array) -> bool:
    """Return whether most cells name a real day. 18.00.00 has the shape of a date, but is a time."""
    sample = cells[:200]
    return any(parse(sample, order)[0].null_count <= len(sample) / 2 for order in ("dmy", "mdy"))


def shown_orders(cells: pa.Array) -> list[str]:
    """Return the orders, "mdy" or "dmy", for which some cell has a day that can't be a month."""
    return [order for order, pattern in _SHOWS_ORDER.items() if _matches(cells, pattern).true_count]


def dotted(cells: pa.Array) -> bool:
    """Whether any cell is written as 01.02.2024, which nearly always has the day first."""
    return bool(_matches(cells, r"^\d\d?\.\d\d?\.").true_count)


def needs_order(cells: pa.Array) -> pa.Array:
    """Mark the cells that begin with a day and a month as numbers, after any spaces or quote."""
    return pc.match_substring_regex(cells, r'^[\s\pZ"]*' + _YEAR_LAST[1:])


def parse(cells: pa.Array, order: str) -> tuple[pa.Array, Array]:
    """Return each cell's clock time, or null if it is no date, and that clock's seconds ahead of UTC, or NaN."""
    cells = pc.if_else(pc.match_substring_regex(cells, DATE_LIKE), cells, None)
    if _matches(cells[:8], _PLAIN_ISO).true_count == len(cells[:8]):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.timestamp("us")), np.full(len(cells), np.nan)
    clocks = pc.replace_substring_regex(cells, _CLOCK_AND_ZONE, r"\1")
    offsets = _offset_seconds(cells, clocks)
    for pattern, replacement in [
        (_YEAR_LAST, r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2"),
        (r"^([0-6]\d-\d)", r"20\1"),
        (r"^([7-9]\d-\d)", r"19\1"),
        (r"^(\d{4})[./](\d\d?)[./]", r"\1-\2-"),
    ]:
        clocks = pc.replace_substring_regex(clocks, pattern, replacement)
    with suppress(pa.ArrowInvalid):
        return clocks.cast(pa.timestamp("us")), offsets
    # pandas moves a time with any other spelling of a zone, such as "10:00 PM +02:00", to UTC.
    in_utc = _matches(clocks, r":\d\d.*(Z|UTC|GMT|[-+]\d)").to_numpy(zero_copy_only=False)
    return _parse_with_pandas(clocks), np.where(in_utc, 0, offsets)


def _parse_with_pandas(cells: pa.Array) -> pa.Array:
    import pandas as pd

    # pandas would swap a day and a month that don't fit, and ignore a zone such as EST with only a warning.
    misfit = _matches(cells, r"^\d{4}-(1[3-9]|[2-9]\d|00?)-")
    named_zone = pc.and_not(_matches(cells, r":\d\d(.*[ \d])?[A-Z]+$"), _matches(cells, r"[ \d]([AP]M?|Z|UTC|GMT)$"))
    cells = pc.if_else(pc.or_(misfit, named_zone), None, cells)
    # It reads GMT+2 as two hours behind, and one cell with nanoseconds narrows the range of years for all.
    for pattern in (r"(?:UTC|GMT)([-+]\d)", r"(:\d\d[.,]\d{6})\d+"):
        cells = pc.replace_substring_regex(cells, pattern, r"\1")
    parsed = pd.to_datetime(cells.to_pandas(), format="mixed", errors="coerce", utc=True)
    return pa.array(parsed.dt.tz_localize(None)).cast(pa.timestamp("us"), safe=False)


def _offset_seconds(cells: pa.Array, clocks: pa.Array) -> Array:
    """Read the zones that were cut from the ends of `cells` to leave `clocks`."""
    lengths = pc.subtract(pc.binary_length(cells), pc.binary_length(clocks)).fill_null(0).to_numpy()
    seconds = np.full(len(cells), np.nan)
    for length in np.flatnonzero(np.bincount(lengths)[1:]) + 1:
        rows = np.flatnonzero(lengths == length)
        zones = pc.utf8_slice_codeunits(cells.take(rows), -int(length)).dictionary_encode()
        seconds[rows] = np.array([_ahead_of_utc(zone) for zone in zones.dictionary.to_pylist()])[zones.indices]
    return seconds


def _ahead_of_utc(zone: str) -> int:
    digits = "".join(filter(str.isdigit, zone))
    hours, minutes = divmod(int(digits), 100) if len(digits) > 2 else (int(digits or 0), 0)
    return (hours * 3600 + minutes * 60) * (-1 if "-" in zone else 1)


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern).fill_null(False)
