"""The cluster that a call gets when none is named. Nobody else can submit work to it."""

from __future__ import annotations

import logging
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from dtrain.client import connect
from dtrain.cluster.hosts import Workers, up
from dtrain.cluster.launch import Launcher
from dtrain.limits import Limits


def start(stack: ExitStack, workers: int | None, on_gpu: bool) -> Client:
    if not on_gpu:
        return _embedded(stack, workers or 1)
    # Each GPU needs a worker process. Unlike LocalCUDACluster's, these never import the user's script.
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dtrain-"))
    launcher = stack.enter_context(Launcher(Path(folder, "scheduler.json")))
    up(launcher, Workers(workers, gpus=True))
    return connect.remote(stack, None, launcher.scheduler_file, None, Limits().stall_timeout)


def _embedded(stack: ExitStack, workers: int) -> Client:
    """A cluster of threads that listens on no socket.

    The work is done by ranks, which are subprocesses and never import the user's script.
    """
    no_pages: dict[str, list[str]] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}
    with dask.config.set(no_pages), warnings.catch_warnings(action="ignore"):
        cluster = LocalCluster(
            n_workers=workers,
            threads_per_worker=max(CPU_COUNT // workers, 1),
            processes=False,
            protocol="inproc://",
            memory_limit=0,  # or Dask would pause the worker over the user's own data
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            dashboard=False,
            silence_logs=logging.ERROR,
        )
    stack.callback(cluster.close)

    async def stop_listening() -> None:
        # Dask has no setting for "no HTTP server".
        for node in [cluster.scheduler, *cluster.workers.values()]:
            node.http_server.stop()

    cluster.sync(stop_listening)
    client = Client(cluster.scheduler_address, set_as_default=False)
    stack.callback(connect.close, client)
    return client
