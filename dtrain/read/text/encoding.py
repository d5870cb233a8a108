"""Choosing the character encoding of a text file."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Set

from dtrain.read.paths import File

_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # it begins as UTF-16's does
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_CHUNK_BYTES = 1 << 20


def inherited_encoding(file: File, usual: str, familiar: Callable[[], Set[str]]) -> str:
    """Return the model's encoding, unless the file plainly has another. `familiar` gives the model's characters."""
    head = file.head(4096)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    family = codecs.lookup(usual).name
    if family.startswith(("utf-16", "utf-32")):
        return usual if b"\0" in head else "utf-8"
    if family == "utf-8":
        return usual
    if not (sample := _first_beyond_ascii(file)):
        return usual
    # Other encodings are seldom valid UTF-8, but a word or two may be so by chance.
    as_utf8, as_usual = (_familiar_share(sample, encoding, familiar()) for encoding in ("utf-8", usual))
    return "utf-8" if as_utf8 >= max(as_usual, 0) else usual


def _first_beyond_ascii(file: File) -> bytes:
    """Return a stretch of the file that has its first characters beyond ASCII, if there are any."""
    with file.open() as (stream, _):
        while chunk := stream.read(_CHUNK_BYTES):
            if not chunk.isascii():
                return chunk + stream.read(_CHUNK_BYTES)
    return b""


def _familiar_share(sample: bytes, encoding: str, familiar: Set[str]) -> float:
    """Return the share of the characters beyond ASCII that are familiar, or -1 if the encoding doesn't fit."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(sample, final=len(sample) <= _CHUNK_BYTES)
    except UnicodeError:
        return -1
    found = {character for character in set(text) if not character.isascii()}
    return len(found & familiar) / max(len(found), 1)
