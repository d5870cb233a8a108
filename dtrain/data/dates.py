"""Dates as people write them."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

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
_OVER_TWELVE = r"(1[3-9]|2\d|3[01])"


def plausible(cells: pa.Array) -> bool:
    """Whether most cells name a real day. 18.00.00 has the shape of a date, but is a time."""
    sample = cells[:200]
    return any(parse(sample, order).null_count <= len(sample) / 2 for order in ("dmy", "mdy"))


def shown_order(cells: pa.Array) -> Literal["dmy", "mdy"] | None:
    def found(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())

    if found(rf"^\d\d?[./-]{_OVER_TWELVE}[./-]"):
        return "mdy"
    # Nobody writes the month first with dots.
    return "dmy" if found(rf"^{_OVER_TWELVE}[/-]\d\d?[/-]|^\d\d?\.\d\d?\.") else None


def ambiguous(cells: pa.Array) -> pa.Array:
    return pc.match_substring_regex(cells, _YEAR_LAST)


def parse(cells: pa.Array, order: str) -> pa.Array:
    """Timestamps on the clock that was written, whatever its zone. What isn't a date becomes null."""
    cells = pc.if_else(pc.match_substring_regex(cells, DATE_LIKE), cells, None)
    for pattern, replacement in [
        (r"(\d:\d\d(:\d\d(\.\d+)?)?) ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$", r"\1"),
        (_YEAR_LAST, r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2"),
        (r"^([0-6]\d-\d)", r"20\1"),
        (r"^([7-9]\d-\d)", r"19\1"),
        (r"^(\d{4})[./](\d\d?)[./]", r"\1-\2-"),
    ]:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.timestamp("us"))
    import pandas as pd

    # pandas would quietly swap a day and a month that don't fit, and warn of zones that it ignores.
    cells = pc.if_else(pc.match_substring_regex(cells, r"^\d{4}-(1[3-9]|[2-9]\d|00?)-"), None, cells)
    with warnings.catch_warnings(action="ignore"):
        parsed = pd.to_datetime(cells.to_pandas(), format="mixed", errors="coerce", utc=True)
    return pa.array(parsed.dt.tz_localize(None)).cast(pa.timestamp("us"), safe=False)
