"""The process that drives one detached fit, in place of its submitter. It is a child of a worker, and dies with it.

`job/submit.py` draws the hand-over, and `worker/driver_process.py` is the other end of this process's socket.
"""

from __future__ import annotations

import os
import socket
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

from distributed import Security

from dtrain.cluster import connect
from dtrain.core.wire import Blob, pack, read_blob, unpack
from dtrain.errors import Cancelled, InputError, OutOfMemory, WorkerLost
from dtrain.job import admit, presence
from dtrain.job.boost import Follower
from dtrain.job.cluster import Cluster
from dtrain.job.collect import Result
from dtrain.job.dataset import Dataset
from dtrain.job.driver import Driver, drive
from dtrain.job.fit import fit
from dtrain.job.lease import Lease
from dtrain.job.placement import Placement
from dtrain.job.submit import Order
from dtrain.net.messages import TICK_SECONDS
from dtrain.report.recorder import Recorder, Silent
from dtrain.system.orphans import die_with_parent
from dtrain.worker.driver_process import Word


class _Parent(Silent):
    """The line to the worker. As the fit's display it is called every tick, and says that this process is alive."""

    def __init__(self, line: socket.socket, scratch: str) -> None:
        self._line, self._scratch, self._spoke_at = line, scratch, 0.0

    def refresh(self, rss_bytes: Mapping[str, int]) -> None:
        if time.monotonic() - self._spoke_at >= TICK_SECONDS:
            self._spoke_at = time.monotonic()
            self._line.send(Word.ALIVE)

    def hand_over(self, word: Word, value: object) -> None:
        blob = pack(value)
        try:
            with tempfile.TemporaryFile(dir=self._scratch) as file:
                file.write(blob.data)
                file.flush()
                socket.send_fds(self._line, [word], [file.fileno()])
        except OSError as error:
            raise OutOfMemory(
                f"A detached fit can't write {len(blob):,} bytes to its worker's scratch directory, {self._scratch}: "
                f"{error.strerror}.\nFree some space there, or put it on a larger disk."
            ) from None


class _HandedOver(Dataset):
    """Rows whose source stayed with the submitter. After a worker's loss, only a spare copy can stand in for them."""

    def __init__(self, cluster: Cluster, placement: Placement, spare: Placement | None) -> None:
        super().__init__(cluster, placement)
        self._spare = None if spare is None else Dataset(cluster, spare)

    async def claim(self, driver: Driver) -> Placement:
        try:
            return await super().claim(driver)
        except WorkerLost as error:
            if self._spare is None:
                raise WorkerLost("A worker was lost with its part of the rows.\nSubmit the fit again.") from error
        driver.note("A worker has left with a part of the rows, so the driving worker's copy was used.")
        return await self._spare.claim(driver)


def _as_client(security: Security) -> Security:
    """Have a client use the worker's certificate, since a worker's host may have no other."""
    security.tls_client_cert, security.tls_client_key = security.tls_worker_cert, security.tls_worker_key
    return security


def _fit(parent: _Parent, address: str, security: Security, packed_order: Blob, began: float) -> Result:
    try:
        order: Order = unpack(packed_order)
    except Exception as error:
        raise InputError(
            f"The worker can't load the fit's callbacks, metrics or objective: {type(error).__name__}: {error}\n"
            "Install what they import on every worker."
        ) from None
    # The client is never closed: this process ends with the fit.
    client = connect.remote(ExitStack(), address, None, _as_client(security), order.limits.stall_timeout)
    cluster, report = Cluster(client, order.limits, on_gpu=order.on_gpu), order.report
    presence.hold_for_data(cluster, report.id, [report.driven_at])

    async def lease(driver: Driver) -> list[Lease]:
        placements = {each.id: each for each in [*order.inputs, *order.spares.values()]}.values()
        await admit.join(driver, {address: name for each in placements for address, name in each.names.items()})
        return [await Dataset(cluster, each).pin(driver) for each in placements]

    leases = drive(cluster, lease, display=parent)
    datasets = {each.id: _HandedOver(cluster, each, order.spares.get(each.id)) for each in order.inputs}
    data, *evals = (datasets[each.id] for each in order.inputs)
    follower = Follower(parent, job_name=report.name, on_checkpoint=partial(parent.hand_over, Word.CHECKPOINT))
    recorder = Recorder.going_on(report, time.perf_counter() - began)
    fitted = fit(cluster, order.spec, data, evals, follower, order.resume, recorder)
    del leases  # which had to last until now
    return Result(fitted, order.estimator)


def main(scratch: str, worker_pid: int, line: int, began: float) -> None:
    die_with_parent()  # even if frozen
    if os.getppid() != worker_pid:
        return
    parent = _Parent(socket.socket(fileno=line), scratch)
    address, security, order = unpack(read_blob(0, 0, os.fstat(0).st_size))
    try:
        parent.hand_over(Word.OUTCOME, _fit(parent, address, security, order, began))
    except Exception as error:
        parent.hand_over(Word.CANCELLED if isinstance(error, Cancelled) else Word.OUTCOME, error)
    os._exit(0)  # at once: the connections close with the process, which frees all that it held


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
