"""The rank process as its worker sees it: start, talk, measure, cap, kill."""

import asyncio
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import psutil

from dtrain.core.wire import LENGTH, Blob, pack, unpack
from dtrain.net.messages import Event, Failure, Order, Pulse, RankActivity, Reply, Tidy
from dtrain.system import freshness, gpu, scratch, sockets
from dtrain.system.activity import Activity, Clock

logger = logging.getLogger("dtrain.rank")

_STACK_BYTES = 8 << 20
_SILENT_SECONDS = 2.0
# OpenMP's idle threads spin for milliseconds by default, which makes a fit ten times as slow once a core is shared.
_DEFAULTS = {"GOMP_SPINCOUNT": "2000", **gpu.RANK_ENVIRONMENT}
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",  # until `allow` gives it more
    # Arrow's own pool reserves a gigabyte, which would count against the cap.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # A nanny's settings would have glibc map and unmap the buffers of every batch.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}


class RankProcess:
    def __init__(
        self, directory: str, clock: Clock, listener: Callable[["RankProcess", Event | Failure], None]
    ) -> None:
        self.holds: frozenset[str] = frozenset()  # the shards that its cached matrices come from
        self.settled_rss_bytes = 0  # when it first held just those
        self.fresh_rss_bytes = 0
        self.used_at = clock.now()
        self.alive = True
        self._clock, self._listener = clock, listener
        self._most_bytes: int | None = None
        self._threads = self._most_threads = 1
        self._reserved_bytes: int | None = None  # beyond its RSS, as its latest call began
        self._inherited = list(sys.path), dict(os.environ)
        self._user_modules: dict[str, freshness.Stamp] = {}
        self._cache = scratch.new_name(directory)
        self._loop = asyncio.get_running_loop()
        self._socket, their_socket = socket.socketpair()
        self._descriptors, their_descriptors = socket.socketpair()
        self._errors, their_errors = socket.socketpair()
        self._thread_counts, their_thread_counts = socket.socketpair()
        with their_socket, their_descriptors, their_errors, their_thread_counts:
            inherited = [their_socket.fileno(), their_descriptors.fileno(), their_thread_counts.fileno()]
            self._popen = subprocess.Popen(  # not multiprocessing: Dask's workers are daemonic
                [sys.executable, "-P", "-m", "dtrain.rank", *map(str, [self._cache, os.getpid(), *inherited])],
                env={
                    **_DEFAULTS,
                    **os.environ,
                    **_ENVIRONMENT,
                    "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
                },
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                stderr=their_errors.fileno(),
                start_new_session=True,  # a terminal's Ctrl-C is for the client to handle
            )
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)  # a batch in fewer wake-ups
        self._errors.setblocking(False)
        self._thread_counts.setblocking(False)
        self._process = psutil.Process(self._popen.pid)
        self._activity = Activity(0.03, clock.now())
        self._pulse, self._pulse_at = Pulse(), clock.now()
        self._last_words = ""
        self._calls = 0
        self._one_at_a_time = asyncio.Lock()
        self._reply: asyncio.Future[Any] = self._loop.create_future()  # the first says that it is ready
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._log_errors())]

    def allow(self, most_bytes: int | None, threads: int) -> None:
        """Set the rank's limits. That on memory holds at once, and that on threads from the next round."""
        self._most_bytes, self._most_threads = most_bytes, max(threads, self._most_threads)
        with suppress(OSError, psutil.Error):
            if threads != self._threads:
                self._thread_counts.send(LENGTH.pack(threads))
                self._threads = threads
            if self._calls:
                self._cap()

    async def run(self, call: Blob, shards: Mapping[str, int]) -> Blob:
        """Make a packed call, which may read the shards that have these descriptors."""
        result: Blob = await self._exchange([pack(Order(tuple(shards))), call], list(shards.values()))
        return result

    async def tidy(self, live: frozenset[str]) -> None:
        holds, self._user_modules = await self._exchange([pack(Tidy(live))], [])
        if holds != self.holds or not self.settled_rss_bytes:
            self.holds, self.settled_rss_bytes = holds, self.rss_bytes()

    async def send(self, blob: Blob) -> None:
        with suppress(OSError):  # `_listen` reports its death
            await self._loop.sock_sendall(self._socket, LENGTH.pack(len(blob)))
            await self._loop.sock_sendall(self._socket, blob.data)

    async def _exchange(self, blobs: list[Blob], descriptors: list[int]) -> Any:
        if not self._calls:
            self._activity.worked_at = self._pulse_at = self._clock.now()
        self._calls += 1
        try:
            async with self._one_at_a_time:
                await asyncio.shield(self._reply)
                self.fresh_rss_bytes = self.fresh_rss_bytes or self.rss_bytes()
                self._reply = self._loop.create_future()
                with suppress(OSError, psutil.Error):
                    if sys.platform == "linux":
                        memory = self._process.memory_info()
                        self._reserved_bytes = memory.data - memory.rss
                    self._cap()
                    for descriptor in descriptors:
                        socket.send_fds(self._descriptors, [b"."], [descriptor])
                for blob in blobs:
                    await self.send(blob)
                return await asyncio.shield(self._reply)
        finally:
            self._calls -= 1
            self.used_at = self._clock.now()

    def _cap(self) -> None:
        """Have the kernel refuse an allocation past the budget. Polling alone could come too late."""
        if sys.platform != "linux" or self._reserved_bytes is None or not self.alive:
            return
        _, most = self._process.rlimit(psutil.RLIMIT_DATA)
        limit = most
        if self._most_bytes is not None:
            # The limit counts reserved memory, such as the stacks of threads that are yet to start.
            limit = max(self._reserved_bytes + self._most_bytes, 0) + (2 * self._most_threads + 3) * _STACK_BYTES
            limit = limit if most == psutil.RLIM_INFINITY else min(limit, most)
        self._process.rlimit(psutil.RLIMIT_DATA, (limit, most))

    def rss_bytes(self) -> int:
        try:
            return int(self._process.memory_info().rss) if self.alive else 0
        except psutil.Error:
            return 0

    def is_working(self) -> bool:
        """Whether it is starting, or in the middle of a call."""
        return not self._reply.done()

    def seconds_without_work(self) -> float:
        return 0 if self._calls else self._clock.now() - self.used_at

    def is_usable(self) -> bool:
        """Whether it is neither frozen nor dying, and has the path, environment and code that its worker has now."""
        is_stale = self._inherited != (sys.path, dict(os.environ)) or freshness.is_stale(self._user_modules)
        return bool(self.rss_bytes()) and not is_stale and not self._is_stopped()

    def _is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return self._process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def activity(self) -> RankActivity | None:
        if not self._calls:
            return None
        now = self._clock.now()
        with suppress(psutil.Error), self._process.oneshot():
            runnable = self._process.status() == psutil.STATUS_RUNNING
            self._activity.note(now, sum(self._process.cpu_times()[:2]), runnable=runnable)
        unresponsive = self._is_stopped() or now - self._pulse_at > _SILENT_SECONDS
        idle_seconds = now - self._activity.worked_at
        blocked = sockets.unanswered(self._process) if idle_seconds > 1 else None
        return RankActivity(idle_seconds, unresponsive, self._pulse, blocked)

    def kill(self) -> None:
        """End the rank and whatever its callbacks started. Nobody is told."""
        if self.alive:
            self.alive = False
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)

    async def gone(self) -> None:
        await asyncio.wait([self._tasks[0]])

    async def _listen(self) -> None:
        try:
            while True:
                (size,) = LENGTH.unpack((await self._receive(LENGTH.size)).data)
                self._hear(unpack(await self._receive(size)))
        except (OSError, EOFError):
            await self._bury()
        finally:
            self.kill()
            shutil.rmtree(self._cache, ignore_errors=True)
            self._tasks[1].cancel()
            await asyncio.wait([self._tasks[1]])
            for end in (self._socket, self._descriptors, self._errors, self._thread_counts):
                self._loop.remove_writer(end)
                end.close()

    def _hear(self, message: Pulse | Reply | Event | Failure) -> None:
        self._pulse_at = self._clock.now()
        if isinstance(message, Pulse):
            if message.steps != self._pulse.steps:
                self._activity.worked_at = self._pulse_at
            self._pulse = message
        elif isinstance(message, Reply):
            self._activity.worked_at, self._pulse = self._pulse_at, Pulse(self._pulse.steps)
            self._reply.set_result(message.value)
        elif self.alive:
            self._listener(self, message)

    async def _bury(self) -> None:
        await asyncio.wait([self._tasks[1]], timeout=0.2)
        expected = not self.alive
        self.kill()  # before the pid is reaped, and could be given to another process
        while (code := self._popen.poll()) is None:
            await asyncio.sleep(0.002)
        if not expected:
            self._listener(self, _cause_of_death(code, self._last_words))

    async def _receive(self, size: int) -> Blob:
        blob, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := await self._loop.sock_recv_into(self._socket, blob.data[done:])):
                raise EOFError
            done += count
        return blob

    async def _log_errors(self) -> None:
        while data := await self._loop.sock_recv(self._errors, 1 << 16):
            text = data.decode(errors="replace")
            self._last_words = (self._last_words + text)[-4000:]
            logger.warning("%s", text.rstrip())


def _cause_of_death(code: int, last_words: str) -> Failure:
    if any(sign in last_words[-2000:] for sign in ("bad_alloc", "bad_malloc", "MemoryError", "allocate memory")):
        return Failure("memory", "an allocation was refused", last_words)
    if code == 255:  # XGBoost calls exit(-1) when its tracker says that another rank has failed
        return Failure("peer", "XGBoost's tracker told the rank to exit", last_words)
    if code >= 0:
        return Failure("crashed", f"exited with code {code}", last_words)
    likely = ", which is how the kernel ends a process when its host runs out of memory" * (-code == signal.SIGKILL)
    return Failure("crashed", f"was killed by {signal.Signals(-code).name}{likely}", last_words)
