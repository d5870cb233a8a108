"""Keeps Dask quiet about dtrain's own clients and clusters, while all that it logs for the user still shows."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changing_filters = threading.Lock()


@contextmanager
def muted(thread_id: int, below: int = logging.CRITICAL + 1) -> Iterator[None]:
    """Drop what Dask logs in one thread, below a level. Dask's own `silence_logs` would do so for every thread."""

    def passes(record: logging.LogRecord) -> bool:
        return record.thread != thread_id or record.levelno >= below

    # A logger's filters don't see the records of the loggers beneath it, but its handlers do.
    handlers = list(logging.getLogger("distributed").handlers)
    with _changing_filters:
        for handler in handlers:  # a new list, since another thread may be going through the old one
            handler.filters = [*handler.filters, passes]
    try:
        yield
    finally:
        with _changing_filters:
            for handler in handlers:
                handler.filters = [other for other in handler.filters if other is not passes]
