"""Keeping the credentials of a file system out of messages."""

import re
from collections.abc import Iterator, Mapping

_SHORTEST_SECRET = 4  # masking a shorter value would garble ordinary words


def without_secrets(text: str, storage_options: object = None) -> str:
    """Take the user, password and query out of each URL in a text, and mask every value of `storage_options`."""
    for secret in sorted(_words(storage_options), key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
    return re.sub(r"://(?:[^\s?]*@)?([^\s?]*)(?:\?\S*)?", r"://\1", text)


def _words(value: object) -> Iterator[str]:
    """Yield the words in nested options. A header such as "Bearer abc" may be quoted without its first word."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _words(item)
    elif isinstance(value, str | bytes):
        yield from (value if isinstance(value, str) else value.decode(errors="replace")).split()
