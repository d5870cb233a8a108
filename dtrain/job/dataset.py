"""Data that lies on the workers, ready for any number of jobs."""

from __future__ import annotations

import asyncio
from typing import Self

from dtrain.errors import InputError, WorkerLost, listing
from dtrain.job import admit, presence
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver
from dtrain.job.lease import Lease
from dtrain.job.place import place
from dtrain.job.placement import Placement
from dtrain.read.source import Source, describe
from dtrain.worker import datasets


class Dataset:
    """Made by `Trainer.place`. Unless it has a name, it lasts until it is released or its client goes."""

    def __init__(self, cluster: Cluster, placement: Placement, name: str | None = None) -> None:
        self.cluster, self.name = cluster, name
        self.rows, self.columns = placement.profile.rows, list(placement.profile.columns)
        self._placement: Placement | None = placement
        self._source: Source | None = None  # for placing it again after a worker has left
        self._lease: Lease | None = None
        self._origin = "placed data"
        self._claiming = asyncio.Lock()

    @classmethod
    async def place(cls, driver: Driver, source: Source) -> Self:
        """Place data that is to outlast the job."""
        placement = await place(driver, await admit.join_for_work(driver, driver.cluster.on_gpu), source)
        dataset = cls(driver.cluster, placement)
        dataset._origin = f"{describe(source)}, placed earlier"
        dataset._source, dataset._lease = source, await _keep(driver, placement)
        return dataset

    async def claim(self, driver: Driver) -> Placement:
        """Keep the rows for the rest of a job, first placing them again if a worker has left with some."""
        if driver.cluster.address != self.cluster.address:
            raise InputError("The dataset was placed on another cluster.")
        report = driver.recorder.report
        if not report.data:
            report.data, report.rows = f"the dataset {self.name!r}" if self.name else self._origin, self.rows
        with driver.excused():  # another job is placing them again, under its own guards
            await self._claiming.acquire()
        try:
            placement = self._current()
            # After a fault, a silent worker has already had its time.
            seconds = admit.LATE_SECONDS if driver.attempt else driver.cluster.limits.stall_timeout
            absent = await admit.try_join(driver, placement.names, min(seconds, driver.cluster.limits.stall_timeout))
            if absent is None and await _use(driver, placement):
                return placement
            if self._source is not None:
                return await self._place_again(driver, self._source, placement.digest)
            if absent is None:
                raise InputError(f"The dataset {self.name!r} has since expired, or been dropped or replaced.")
            raise WorkerLost(f"Worker {absent} was lost with its part of the dataset {self.name!r}.\nPlace it again.")
        finally:
            self._claiming.release()

    async def _place_again(self, driver: Driver, source: Source, digest: int) -> Placement:
        driver.note("A worker has left with a part of the dataset, so it was placed again from its source.")
        placement = await place(driver, await admit.join_for_work(driver, self.cluster.on_gpu), source)
        if placement.digest != digest:
            raise source_changed()
        lease = await _keep(driver, placement)
        if self._placement is not None:  # or it was released meanwhile, and the new lease ends here
            self._placement, self._lease = placement, lease
        return placement

    async def pin(self, driver: Driver) -> Lease:
        """Keep the rows for as long as the returned lease lasts, even if their name is dropped."""
        placement = await self.claim(driver)
        return await Lease(driver.cluster, placement.id, placement.names).confirm()

    def _current(self) -> Placement:
        if self._placement is None:
            raise InputError("The dataset has been released. Place the data again.")
        return self._placement

    @property
    def rows_by_worker(self) -> dict[str, int]:
        placement = self._current()
        return {name: placement.rows(address) for address, name in placement.names.items()}

    def release(self) -> None:
        """Free the rows on the workers, once no running job uses them. A named dataset stays under its name."""
        lease, self._lease, self._placement, self._source = self._lease, None, None, None
        if lease is not None and (releasing := lease.release()) is not None:
            releasing.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __len__(self) -> int:
        return self.rows

    def __repr__(self) -> str:
        where = "released" if self._placement is None else f"on {len(self._placement.names)} workers"
        return f"<Dataset: {self.rows:,} rows, {len(self.columns):,} columns, {where}>"

    def _repr_html_(self) -> str:
        from dtrain.report.page import card

        shares = self.rows_by_worker.items() if self._placement else ()
        where = ", ".join(f"{rows:,} on worker {name}" for name, rows in shares) or "released"
        return card(f"Dataset {self.name or ''}", {"Rows": f"{self.rows:,}: {where}", "Columns": listing(self.columns)})


async def _use(driver: Driver, placement: Placement) -> bool:
    """Lease each of a placement's shards for the job. Returns False if one is missing."""
    requests = [driver.links[address].request(datasets.use, placement.id) for address in placement.names]
    replies = dict(zip(placement.names, await asyncio.gather(*requests), strict=True))
    if is_whole := all(is_there for is_there, _ in replies.values()):
        presence.hold_for_data(driver.cluster, placement.id, [at for at, (_, held) in replies.items() if not held])
    return is_whole


async def _keep(driver: Driver, placement: Placement) -> Lease:
    lease = await Lease(driver.cluster, placement.id, placement.names).confirm()
    presence.hold_for_data(driver.cluster, placement.id, list(placement.names))
    return lease


def source_changed() -> InputError:
    return InputError("The data has changed since it was first placed, so it can't be placed again to go on with.")
