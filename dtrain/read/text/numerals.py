"""Numbers, booleans and clock times as people write them."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_GAP = "' \N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_CURRENCY = "$€£¥"
_ORNAMENTS = f"[{_CURRENCY}{_GAP}%]"
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$|^[-+]?(?i:inf|infinity)$"
NUMBER_LIKE = (
    f"{NUMBER}|^[-+(\N{MINUS SIGN}]?([{_CURRENCY}] ?-?)?"
    rf"(\d{{1,3}}(,\d{{3}})+(\.\d+)?|\d{{1,3}}(\.\d{{3}})+(,\d+)?|\d{{1,3}}([{_GAP}]\d{{3}})+([.,]\d+)?|\d*[.,]?\d+)"
    rf"([eE][-+]?\d+)?([{_GAP}]?[{_CURRENCY}%])?\)?$"
)
CLOCK = r"^(?P<h>\d\d?)(?::(?P<m>\d\d)(?::(?P<s>\d\d(?:\.\d+)?))?|\.(?P<dm>\d\d)\.(?P<ds>\d\d))$"
BOOLEAN = r"^(?i:true|false)$"
_TRUTH = pa.array(["false", "true", "0", "1", "0.0", "1.0"])
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+(\{1}\d*)?$"
_PLAINLY_A_POINT = re.compile(r"-?(\d+\.(\d\d?|\d{4,})|0\.\d+)")


def cell_bytes(cells: pa.Array) -> memoryview:
    """Return the bytes of all the cells end to end, in which a search is far quicker than one cell by cell."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32)
    return memoryview(data or b"")[bounds[cells.offset] : bounds[cells.offset + len(cells)]]


def plain_numbers(cells: pa.Array, decimal: str | None, *, exact: bool = False) -> pa.Array | None:
    """Read cells that Arrow understands as they stand, or return None. `exact` keeps long integers apart."""
    # A cast that fails is slow, so look at the first cells before trying.
    start = bytes(cell_bytes(cells)[:1024]).replace(b"NaN", b"").replace(b"nan", b"")
    return None if start.translate(None, b"0123456789.-+eE") else _cast(cells, decimal, exact)


def _cast(cells: pa.Array, decimal: str | None, exact: bool) -> pa.Array | None:
    if decimal == "," and any(map(bytes(cell_bytes(cells)).__contains__, b".,")):
        return None
    with suppress(pa.ArrowInvalid):
        long = exact and pc.max(pc.binary_length(cells)).as_py() > 15 and share(cells, r"^-?\d{1,18}$") == 1
        return cells.cast(pa.int64() if long else pa.float64())
    return None


def numbers(cells: pa.Array, decimal: str | None, *, exact: bool = False) -> pa.Array:
    """Read trimmed cells; what is no number becomes null. With no `decimal`, that includes any with a comma."""
    if share(cells.drop_null()[:8], NUMBER) == 1 and (plain := _cast(cells, decimal, exact)) is not None:
        return plain
    bare, thousands = without_ornaments(cells), "." if decimal == "," else ","
    if decimal:
        grouped = pc.match_substring_regex(bare, _GROUPED.format(thousands, decimal))
        bare = pc.if_else(grouped, pc.replace_substring(bare, thousands, ""), bare)
    bare = pc.replace_substring(pc.replace_substring(bare, thousands, "?"), ",", ".")
    values = pc.if_else(pc.match_substring_regex(bare, NUMBER), bare, None).cast(pa.float64())
    return pc.if_else(pc.ends_with(cells, "%"), pc.divide(values, 100), values)


def without_ornaments(cells: pa.Array) -> pa.Array:
    """Reduce numbers to a sign, digits and marks, and all other cells to null."""
    bare = pc.if_else(pc.match_substring_regex(cells, NUMBER_LIKE), cells, None)
    for pattern, replacement in [(_ORNAMENTS, ""), ("^\N{MINUS SIGN}", "-"), (r"^\((.*)\)$", r"-\1")]:
        bare = pc.replace_substring_regex(bare, pattern, replacement)
    return bare


def booleans(cells: pa.Array) -> pa.Array:
    """Read true and false in any letter case, or 1 and 0; anything else becomes null."""
    return pc.equal(pc.bit_wise_and(pc.index_in(pc.utf8_lower(cells), _TRUTH), 1), 1)


def clock_seconds(cells: pa.Array) -> pa.Array:
    """Read times of day as seconds since midnight; anything else becomes null."""
    parts = pc.extract_regex(cells, CLOCK).flatten()
    h, m, s, dm, ds = (pc.utf8_lpad(part, 1, "0").cast(pa.float64()).to_numpy(False) for part in parts)
    return pa.array(h * 3600 + (m + dm) * 60 + s + ds, from_pandas=True)


def begins_with_points(cells: pa.Array) -> bool:
    """Whether one of the first cells plainly has a decimal point. It is a cheap test for the usual case."""
    return any(cell and _PLAINLY_A_POINT.fullmatch(cell) for cell in cells[:8].to_pylist())


def shown_decimal(bare: pa.Array) -> str | None:
    """Return the mark that most often stands where it can't be grouping thousands, in cells without ornaments."""
    votes = {}
    for mark, other in [(".", ","), (",", ".")]:
        last = pc.match_substring_regex(bare, rf"^[-+]?[\d\{other}]*\{mark}\d+([eE].*)?$")
        votes[mark] = pc.sum(pc.and_not(last, pc.match_substring_regex(bare, _GROUPED.format(mark, other)))).as_py()
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def share(cells: pa.Array, pattern: str) -> float:
    """Return the share of the cells that match, leaving nulls aside."""
    return float(pc.mean(pc.match_substring_regex(cells, pattern)).as_py() or 0)
