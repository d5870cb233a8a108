"""Keeping an estimator on its cluster when a search has joblib pass it to a thread or a child process.

A Dask client can't be pickled, and an ordinary pickle must name no cluster, since it is loaded for serving elsewhere.
So only a pickle that joblib makes for its own children says how to reach the scheduler.
"""

from __future__ import annotations

import os
import threading
import traceback
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field

from distributed import Client, Security

from dtrain.cluster import connect
from dtrain.cluster.current import current_client
from dtrain.errors import ClusterUnavailable

# An object isn't told who pickles it. These modules and functions do so for joblib's backends.
_BACKEND_BY_PICKLER = {
    ("joblib.externals.loky.backend.reduction", "dump"): "loky",
    ("joblib.pool", "send"): "multiprocessing",
}
# A client may be current in one thread only, under `as_current` or in a task, and joblib has threads of its own.
# So this keeps, by estimator, the id of the thread that cloned it, and the client that was current there.
_at_cloning: weakref.WeakKeyDictionary[object, tuple[int, weakref.ref[Client]]] = weakref.WeakKeyDictionary()


def note_cloning(original: object, clone: object) -> None:
    """Remember the current client for both estimators. A search clones the original again in joblib's threads."""
    if client_of_search(original) is not None:
        _at_cloning[clone] = _at_cloning[original]
    elif (client := current_client()) is not None:
        _at_cloning[original] = _at_cloning[clone] = threading.get_ident(), weakref.ref(client)
    else:
        _at_cloning.pop(original, None)


def client_of_search(estimator: object) -> Client | None:
    """Return the client that was current where another thread cloned this estimator, if this thread has none."""
    thread_id, reference = _at_cloning.get(estimator, (None, lambda: None))
    client = None if thread_id == threading.get_ident() else reference()
    return client if client is not None and client.status == "running" and current_client() is None else None


def pickling_backend() -> str | None:
    """Return the backend of joblib's, if any, that is pickling the caller to pass it between its processes."""
    callers = ((frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None))
    return next(filter(None, map(_BACKEND_BY_PICKLER.get, callers)), None)


@dataclass(frozen=True)
class Handover:
    """How a child process reaches the cluster of its parent's client."""

    address: str  # empty if the client has closed
    security: Security = field(repr=False)
    backend: str
    parent_pid: int = field(default_factory=os.getpid)

    @classmethod
    def of(cls, client: Client, backend: str) -> Handover:
        return cls(getattr(client.scheduler, "address", ""), client.security, backend)

    @property
    def is_home(self) -> bool:
        """Whether this has come back to the process that made it, which has its own client."""
        return self.parent_pid == os.getpid()

    @property
    def is_reachable(self) -> bool:
        """The backend "multiprocessing" forks, and a new Dask client can hang for ever in a forked process."""
        return self.backend == "loky" and bool(self.address) and not self.address.startswith("inproc://")

    def connect(self, stack: ExitStack, stall_timeout: float) -> Client:
        """Return a client that closes with the stack."""
        if not self.is_reachable:
            raise ClusterUnavailable(
                "This fit runs in a child process of joblib's, which can't reach the Dask client's cluster. That takes "
                "an open client, a cluster outside the parent process, and joblib's default backend.\n"
                'Use n_jobs=1, or run the search under joblib.parallel_config(backend="threading").'
            )
        return connect.remote(stack, self.address, None, self.security, stall_timeout)
