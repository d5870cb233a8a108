"""Keeping placed data on its workers between jobs.

A worker keeps the data for as long as one connection from this process stays open, so a client that is killed leaves
nothing. One connection to each worker serves all the leases of a Dask client.
"""

from __future__ import annotations

import asyncio
import os
import uuid
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress

from dtrain.job import threads
from dtrain.job.cluster import Cluster
from dtrain.job.link import Link
from dtrain.net.messages import Failure, Terms
from dtrain.policy import wording
from dtrain.policy.wording import Moment
from dtrain.system.activity import Clock
from dtrain.worker import datasets

_RELEASE_SECONDS = 1.0


class _Keeper:
    """The connection through which one Dask client keeps data on one worker."""

    def __init__(self, cluster: Cluster, name: str, address: str) -> None:
        self.link, self.leases = Link(name, address, Clock(), installed=True), set[str]()
        self._settled = asyncio.Event()  # it is connected, or never will be
        terms = Terms(uuid.uuid4().hex, cluster.limits.stall_timeout)
        self._serving = asyncio.create_task(self.link.serve(cluster.route, terms, self._hear))
        self._watching = asyncio.create_task(self._last_while_needed(cluster))

    def _hear(self, _: object) -> None:
        self._settled.set()

    async def _last_while_needed(self, cluster: Cluster) -> None:
        while cluster.client.status == "running" and not self._serving.done():
            await asyncio.wait([self._serving], timeout=0.5)
        self.close()

    async def keep(self, shard: str, lease: str) -> None:
        await self._settled.wait()
        if (channel := self.link.channel) is None:
            raise ConnectionError("it can't be reached")
        await channel.answer(channel.request(datasets.keep, shard, lease))

    async def release(self, shard: str, lease: str) -> None:
        with suppress(OSError):
            if (channel := self.link.channel) is not None:
                await asyncio.wait_for(
                    channel.answer(channel.request(datasets.release, shard, lease)), _RELEASE_SECONDS
                )
        self.leases.discard(lease)
        if not self.leases:
            self.close()

    def close(self) -> None:
        for key in [key for key, keeper in _keepers.items() if keeper is self]:
            del _keepers[key]
        self._settled.set()
        self._serving.cancel()


_keepers: dict[tuple[int, str, str], _Keeper] = {}  # by process, Dask client and worker


class Lease:
    """Keeps one dataset's shards until it is released or collected. It is made on dtrain's loop."""

    def __init__(self, cluster: Cluster, shard: str, workers: Mapping[str, str]) -> None:
        self._shard, self._id, self._keepers = shard, uuid.uuid4().hex, []
        for address, name in workers.items():
            if (key := (os.getpid(), cluster.client.id, address)) not in _keepers:
                _keepers[key] = _Keeper(cluster, name, address)
            _keepers[key].leases.add(self._id)
            self._keepers.append(_keepers[key])
        self._release = weakref.finalize(self, _release, os.getpid(), self._keepers, shard, self._id)
        self._release.atexit = False

    async def confirm(self) -> Lease:
        """Wait until every worker has granted the lease."""
        replies = [keeper.keep(self._shard, self._id) for keeper in self._keepers]
        for keeper, error in zip(self._keepers, await asyncio.gather(*replies, return_exceptions=True), strict=True):
            if error is not None:
                raise wording.failure(keeper.link.name, Failure("lost", str(error)), None, None, Moment("place"))
        return self

    def release(self) -> Future[None] | None:
        """End the lease, from any thread. The future is done once the workers have answered, or had a moment to."""
        return self._release()


def _release(pid: int, keepers: list[_Keeper], shard: str, lease: str) -> Future[None] | None:
    async def release() -> None:
        await asyncio.gather(*(keeper.release(shard, lease) for keeper in keepers))

    return threads.start(release()) if pid == os.getpid() else None  # a forked child leaves its parent's data alone
