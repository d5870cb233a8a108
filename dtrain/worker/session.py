"""One call's presence on one worker. It lasts as long as the call's connection and its lease.

The client calls the public coroutines here by sending requests. Whatever a session has
borrowed is given back when it ends, however it ends.
"""

from __future__ import annotations

import asyncio
import errno
import shutil
import traceback
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, TypeVar

import dask
import numpy as np
from distributed.comm import Comm, get_address_host
from distributed.protocol import to_serialize

from dtrain.core.slots import Slot
from dtrain.core.wire import Blob, unpack
from dtrain.limits import port_range
from dtrain.net import hooks
from dtrain.net.messages import Failure, Job, Named, Reply, Request, Sample, Turn, WorkerInfo
from dtrain.system import sockets
from dtrain.worker.rank_process import Child
from dtrain.worker.supervisor import Supervisor

T = TypeVar("T")

_RELEASE_SECONDS = 1.0


class Lost(Exception):
    """Something that the call needs is no longer on this worker."""


class Session:
    def __init__(
        self, supervisor: Supervisor, comm: Comm, client: str, lease_seconds: float, memory: int | None
    ) -> None:
        self.supervisor, self.worker = supervisor, supervisor.worker
        self.uses: set[str] = set()  # shards
        self.datasets: set[str] = set()  # named ones, which can't expire meanwhile
        self.closing = ExitStack()
        self.queued = False
        self.failed = False
        self._comm, self._lease_seconds = comm, lease_seconds
        self._budget_bytes = supervisor.budget_bytes(memory)
        # A budget given for an embedded cluster isn't meant to cover the user's own process.
        self._counts_worker = not (supervisor.in_client and memory is not None)
        self._heard_at = self._began_at = supervisor.clock.now()
        self._client = client
        self._capped = True
        self._loop = asyncio.get_running_loop()
        self._task: Blob | None = None
        self._opened: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._outbox: asyncio.Queue[tuple[object, ...]] = asyncio.Queue()
        self._ending: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        writer = asyncio.create_task(self._write())
        self.post(self._describe())
        try:
            with suppress(OSError):
                while True:
                    requests: list[Request] = await self._comm.read()
                    self._heard_at = self.supervisor.clock.now()
                    for request in requests:  # an empty list only renews the lease
                        self._tasks.add(task := asyncio.create_task(self._answer(request)))
                        task.add_done_callback(self._tasks.discard)
        finally:
            writer.cancel()
            self._comm.abort()
            await self._end()

    def post(self, *messages: object) -> None:
        self._outbox.put_nowait(messages)

    async def _write(self) -> None:
        with suppress(OSError):
            while True:
                await self._comm.write([to_serialize(message) for message in await self._outbox.get()])

    async def _answer(self, request: Request) -> None:
        try:
            self.post(Reply(request.id, await request.method(self, *request.args)))
        except Exception as error:
            self.fail(self.failure(error))

    def failure(self, error: Exception) -> Failure:
        if isinstance(error, Lost):
            return Failure("lost", str(error))
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Failure("disk", error.strerror or "")
        return Failure("raised", f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def fail(self, failure: Failure) -> None:
        """Tell the client of the first failure, and let go of everything."""
        if not self.failed:
            self.failed = True
            self.post(self.sample(), failure)
            self._end(drop=self._opened)

    def _end(self, drop: set[str] | None = None) -> asyncio.Task[None]:
        async def end() -> None:
            self.queued = False
            self.closing.close()
            for task in others:
                task.cancel()
            await asyncio.sleep(0)
            if self.supervisor.holder is self:
                await self.supervisor.end_turn(distrust=self.failed)
            for key in drop or ():
                self.supervisor.drop_shard(key)

        others = self._tasks - {asyncio.current_task()}
        self._ending = self._ending or asyncio.create_task(end())
        return self._ending

    def tick(self, now: float) -> None:
        if self.failed:
            return
        sample = self.sample()
        if now - self._heard_at > self._lease_seconds:
            self.fail(Failure("expired", f"nothing was heard from this client for {self._lease_seconds:g} s"))
        elif self.supervisor.holder is self and self._room_bytes() < 0:
            self.fail(Failure("memory", "it was stopped at its budget"))
        else:
            self.post(sample)

    def sample(self) -> Sample:
        supervisor = self.supervisor
        idle_seconds = supervisor.clock.now() - supervisor.activity.worked_at
        gpu_bytes = supervisor.gpu.used_bytes() if supervisor.gpu else None
        return Sample(self._used_bytes(), supervisor.rank_rss_bytes(), idle_seconds, self._job(), gpu_bytes)

    def turn(self, call: str) -> Turn:
        job, seconds = self._job(), self.supervisor.clock.now() - self._began_at
        return Turn(call, self._client, seconds, self.supervisor.holder is self, job.pulse.round if job else None)

    def _job(self) -> Job | None:
        supervisor = self.supervisor
        return supervisor.child.job() if supervisor.child and supervisor.holder is self else None

    def _used_bytes(self) -> int:
        return self.supervisor.rss_bytes() if self._counts_worker else 0

    def _room_bytes(self) -> int:
        return self._budget_bytes - self._used_bytes() - self.supervisor.rank_rss_bytes()

    def _describe(self) -> WorkerInfo:
        worker, supervisor = self.worker, self.supervisor
        return WorkerInfo(
            name=str(worker.name),
            address=worker.contact_address or worker.address,
            host="127.0.0.1" if supervisor.in_client else get_address_host(worker.address),
            threads=worker.state.nthreads,
            budget_bytes=self._budget_bytes,
            used_bytes=self._used_bytes(),
            scratch=worker.local_directory,
            scratch_free_bytes=shutil.disk_usage(worker.local_directory).free,
            paused=worker.status.name == "paused",
            gpu=supervisor.gpu,
            rank_ports=port_range("dtrain.rank-ports", dask.config.get("dtrain.rank-ports", None)),
            queue=tuple(session.turn(call) for call, session in supervisor.sessions.items() if session.queued),
            warm=supervisor.child is not None and supervisor.child.alive,
            in_client=supervisor.in_client,
            history=tuple(supervisor.history),
            sample=self.sample(),
        )

    @property
    def _rank(self) -> Child:
        """The same for the whole turn: one that dies fails the call, since its jobs go with it."""
        assert self.supervisor.holder is self and self.supervisor.child is not None
        return self.supervisor.child

    def _check(self, shards: Sequence[str] = ()) -> None:
        if self._ending is not None:
            raise Lost("the call has ended")
        if any(key not in self.supervisor.shards for key in shards):
            raise Lost("it no longer holds its part of the data, so it was restarted or the data was released")

    async def open_shard(self, key: str, warm_up: bool) -> None:
        """Begin a shard, which lasts while the worker holds the Dask key of the same name."""
        self._check()
        self.supervisor.open_shard(key)
        self._opened.add(key)
        if warm_up and self.supervisor.holder is None:
            self.supervisor.start_rank()

    async def append(self, key: str, *blobs: Blob) -> int:
        self._check([key])
        return await self.supervisor.shards[key].append(blobs[0] if len(blobs) == 1 else np.concatenate(blobs))

    async def pull(self, key: str, peer: str, slots: Sequence[Slot]) -> list[int]:
        """Copy batches from another worker's shards to the end of one here."""
        return [await self.append(key, await self.read(peer, slot, range(slot.rows))) for slot in slots]

    async def read(self, peer: str | None, slot: Slot, rows: range) -> Blob:
        """Fetch those of a batch's rows that are in `rows`, from another worker or, for None, from this one."""
        if peer is None:
            self._check([slot.shard])
            return await self.supervisor.shards[slot.shard].read(slot, rows)
        try:
            return await hooks.read_from_peer(self.worker, peer, slot, rows)
        except hooks.PeerLost as error:
            self.fail(Failure("peer", f"it couldn't fetch rows from {peer} ({error})"))
            raise

    async def publish(self, named: Named, shards: Sequence[str], placement: Blob) -> None:
        self._check(shards)
        self.supervisor.shelf.put(named, shards, placement)

    async def listing(self) -> list[Named]:
        return self.supervisor.shelf.listing(self.supervisor.shards)

    async def use(self, dataset: str) -> Blob:
        if (entry := self.supervisor.shelf.entries.get(dataset)) is None:
            raise Lost("it no longer holds its part of the dataset, which has expired or been dropped")
        self.datasets.add(dataset)
        self.supervisor.shelf.touch([dataset])
        return entry.placement

    async def drop(self, dataset: str) -> None:
        if (entry := self.supervisor.shelf.entries.pop(dataset, None)) is not None:
            for key in entry.shards:
                self.supervisor.drop_shard(key)

    async def take_turn(self, shards: Sequence[str], capped: bool) -> None:
        self._check(shards)
        self.queued, self._capped = True, capped
        await self.supervisor.take_turn(self)
        if self._room_bytes() < 0 and (child := self.supervisor.child) is not None:
            child.kill()  # what it has cached for others must not count against this call
            self.supervisor.start_rank()

    async def run(self, job: Blob, shards: Sequence[str]) -> Blob:
        self._check(shards)
        self.uses.update(shards)
        descriptors = {key: self.supervisor.shards[key].file.fileno() for key in shards}
        return await self._rank.run(job, descriptors, lambda: self._room_bytes() if self._capped else None)

    async def free_ports(self, ports: range, count: int) -> list[int]:
        """XGBoost can't listen again on a port for a minute after using it, so this may have to wait."""
        while len(free := list(islice(filter(sockets.is_free, ports), count))) < count:
            await asyncio.sleep(0.5)
        return free

    async def lend(self, task: Blob) -> None:
        """Receive what this call's Dask tasks are to run, so that it needn't pass through the scheduler."""
        self._task = task

    def run_task(self, *parts: Any) -> Any:
        """Called in a Dask task's thread."""
        assert self._task is not None
        return unpack(self._task)(self, *parts)

    def from_task(self, work: Coroutine[Any, Any, T]) -> T:
        """Await one of the coroutines here from a task's thread, for no longer than the session lasts."""

        async def tracked() -> T:
            task = asyncio.current_task()
            assert task is not None
            self._tasks.add(task)
            try:
                return await work
            except Exception as error:
                self.fail(self.failure(error))
                raise
            finally:
                self._tasks.discard(task)

        return asyncio.run_coroutine_threadsafe(tracked(), self._loop).result()

    async def tell(self, message: Blob) -> None:
        """Answer a running job."""
        self._check()  # or the rank could be another call's by now
        await self._rank.send(message)

    async def finish(self, released: Sequence[str], scheduler_rss_bytes: int | None) -> list[str]:
        """Give back the rank, and drop shards whose futures the client has cancelled.

        Returns those of their keys that Dask has failed to remove.
        """
        supervisor = self.supervisor
        self.uses.clear()
        for key in released:
            supervisor.drop_shard(key)
        await asyncio.shield(self._end())
        await asyncio.shield(supervisor.tidy_if_free())
        if scheduler_rss_bytes is not None:
            supervisor.history.append((supervisor.rss_bytes() - self.worker.state.nbytes, scheduler_rss_bytes))
        deadline = supervisor.clock.now() + _RELEASE_SECONDS
        while (left := [key for key in released if key in self.worker.data]) and supervisor.clock.now() < deadline:
            await asyncio.sleep(0.002)
        self.post(self.sample())
        return left
