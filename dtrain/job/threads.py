"""Background threads that are used again.

glibc gives each new thread the next of its arenas, and leaves up to 64 MiB of freed batches in each, so a
thread for each call would look like a leak. A ThreadPoolExecutor won't do: exit would wait for a blocked reader.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def in_background(work: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="dtrain-read", daemon=True).start()
    inbox.put(work)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)
