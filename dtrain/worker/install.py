"""Puts dtrain into a running Dask worker, the first time that a client needs it there."""

from distributed import Worker

from dtrain.net import worker_side
from dtrain.version import versions
from dtrain.worker.supervisor import Supervisor


def install(dask_worker: Worker) -> dict[str, str]:
    """Return the worker's versions. Clients of every release call this, so its name and result must not change."""
    if worker_side.supervisor(dask_worker) is None:
        supervisor = Supervisor(dask_worker)
        worker_side.install_handler(dask_worker, supervisor, supervisor.serve)
    return versions()
