"""Counts of the lines that a reader passed over or filled in, and the notes that report them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

TITLE_LINES = "Lines passed over above the table"
BLANK_LINES = "Blank rows passed over"
COMMENT_LINES = "Blank or comment lines passed over"
SHORT_ROWS = "Rows that lack the last, empty columns, and were read without them"
_MOST_FILES_NAMED = 3


def describe_tally(tally: Mapping[tuple[str, str], int]) -> list[str]:
    """Make one note for each kind of line. `tally` is keyed by the kind and the file's name."""
    by_kind: dict[str, dict[str, int]] = defaultdict(dict)
    for (kind, file), count in sorted(tally.items()):
        if count:
            by_kind[kind][file] = count
    notes = []
    for kind, counts in by_kind.items():
        files = ", ".join(list(counts)[:_MOST_FILES_NAMED])
        more = f" and {len(counts) - _MOST_FILES_NAMED:,} more files" if len(counts) > _MOST_FILES_NAMED else ""
        notes.append(f"{kind}: {sum(counts.values()):,}, in {files}{more}.")
    return notes
