"""The cluster that a call gets when none is named. Nobody else can submit work to it."""

from __future__ import annotations

import asyncio
import atexit
import logging
import tempfile
import threading
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import distributed.core
from dask.system import CPU_COUNT
from distributed import Client, Scheduler, SpecCluster, Worker

from dtrain.cluster import connect
from dtrain.cluster.hosts import Workers, up
from dtrain.cluster.launch import Launcher
from dtrain.cluster.logs import muted
from dtrain.limits import Limits

_BEAT_SECONDS = 5  # for a last heartbeat, which is answered at once unless the scheduler has gone

# The first cluster imports and registers parts of Dask, and another that starts meanwhile can find them half done.
_starting = threading.Lock()


class _NoPages:
    """Keeps a scheduler or worker from starting an HTTP server, for which Dask has no setting."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        """Do nothing."""


class _Scheduler(_NoPages, Scheduler):  # type: ignore[misc]
    pass


class _Worker(_NoPages, Worker):  # type: ignore[misc]
    """Closes only between heartbeats. Dask would cut one short, and log that as an error."""

    _is_closing = False
    _beat: asyncio.Task[None] | None = None

    async def heartbeat(self) -> None:
        if not self._is_closing and (self._beat is None or self._beat.done()):
            self._beat = asyncio.create_task(super().heartbeat())
            await self._beat

    async def close(self, *args: Any, **kwargs: Any) -> Any:
        self._is_closing = True
        if self._beat is not None and self._beat is not asyncio.current_task():  # a heartbeat may close the worker
            await asyncio.wait([self._beat], timeout=_BEAT_SECONDS)
        return await super().close(*args, **kwargs)


def start(stack: ExitStack, workers: int | None, on_gpu: bool) -> Client:
    if not on_gpu:
        return _embedded(stack, workers or 1)
    # Each GPU needs a worker process. Unlike LocalCUDACluster's, these never import the user's script.
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dtrain-"))
    launcher = stack.enter_context(Launcher(Path(folder, "scheduler.json")))
    up(launcher, Workers(workers, gpus=True))
    return connect.remote(stack, None, launcher.scheduler_file, None, Limits().stall_timeout)


def _embedded(stack: ExitStack, workers: int) -> Client:
    """Start a cluster of threads that listens on no socket, and return its client.

    The work is done by ranks, which are subprocesses and never import the user's script.
    """
    own = stack.enter_context(ExitStack())
    own.callback(_forget_handlers)
    thread_id = 0

    def scheduler() -> Scheduler:
        """Mute Dask's logs and make the scheduler. This is the first thing to run in the cluster's thread."""
        nonlocal thread_id
        own.enter_context(muted(thread_id := threading.get_ident(), below=logging.ERROR))
        return _Scheduler(protocol="inproc://", dashboard=False)

    options = {
        "nthreads": max(CPU_COUNT // workers, 1),
        "protocol": "inproc://",
        "memory_limit": 0,  # or Dask would pause the worker over the user's own data
    }
    with _starting:
        cluster = SpecCluster({n: {"cls": _Worker, "options": options} for n in range(workers)}, {"cls": scheduler})
        own.callback(cluster.close)
        # Within one process tasks aren't pickled, so Dask's log of messages would keep the futures in them alive.
        for stream in cluster.scheduler.stream_comms.values():
            stream.recent_message_log = deque(maxlen=0)
        client = Client(cluster.scheduler_address, set_as_default=False)
        connect.close_with(own, client)

    def close_at_exit() -> None:
        # The workers go first, since by now they can no longer drop a shard in the usual way, in a thread.
        with muted(thread_id):
            for worker in list(cluster.workers.values()):
                cluster.sync(worker.close)
            own.close()

    atexit.register(close_at_exit)
    own.callback(atexit.unregister, close_at_exit)
    return client


def _forget_handlers() -> None:
    """Empty Dask's caches of handlers' signatures, which would keep every closed scheduler and worker in memory."""
    for function in list(vars(distributed.core).values()):
        if hasattr(function, "cache_clear"):
            function.cache_clear()
