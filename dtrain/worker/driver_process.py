"""The child process that drives a detached fit, as its worker sees it: start, listen, kill.

The child (`dtrain.detached_driver`) sends datagrams of one `Word`. What it has to keep, it writes to a file with no
name and passes along as a descriptor. So the worker never holds a whole model in memory, and no file outlives it.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from enum import Enum
from typing import IO

import psutil

from dtrain.system.activity import Activity, Clock

_GRACE_SECONDS = 1.0  # on top of the stall limit, so that the scheduler's ledger has noticed the silence too


class Word(bytes, Enum):
    ALIVE = b"."
    CHECKPOINT = b"k"  # this and those below come with a file, which replaces the one before
    OUTCOME = b"o"
    CANCELLED = b"c"  # an outcome that nobody is expected to collect


class DriverProcess:
    def __init__(self, order: IO[bytes], directory: str, stall_timeout: float, clock: Clock) -> None:
        self.descriptor: int | None = None  # of the latest file that it has handed over
        self.last_word = Word.ALIVE  # that came with a file
        self.was_frozen = False
        self._stall_timeout, self._clock = stall_timeout, clock
        self._socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with theirs:
            arguments = [directory, os.getpid(), theirs.fileno(), time.perf_counter()]
            self._popen = subprocess.Popen(  # not multiprocessing: Dask's workers are daemonic
                [sys.executable, "-P", "-m", "dtrain.detached_driver", *map(str, arguments)],
                env={
                    **os.environ,
                    "OPENBLAS_NUM_THREADS": "1",
                    "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
                },
                pass_fds=[theirs.fileno()],
                stdin=order,
                start_new_session=True,  # a terminal's Ctrl-C is for the worker to handle
            )
        self._socket.setblocking(False)
        self._process = psutil.Process(self._popen.pid)
        self._activity = Activity(0.03, clock.now())

    def check(self) -> str | None:
        """Take in what the child has sent, and kill it if it is frozen. Once it is gone, return how it ended."""
        code, now = self._popen.poll(), self._clock.now()
        self._listen()
        if code is not None:
            self._socket.close()
            return f"exited with code {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        with suppress(psutil.Error), self._process.oneshot():
            runnable = self._process.status() == psutil.STATUS_RUNNING
            self._activity.note(now, sum(self._process.cpu_times()[:2]), runnable=runnable)
        if now - self._activity.worked_at > self._stall_timeout + _GRACE_SECONDS:
            self.was_frozen = True
            self.kill()
        return None

    def _listen(self) -> None:
        with suppress(BlockingIOError):
            while True:
                word, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
                self._activity.worked_at = self._clock.now()
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                    if self.descriptor is not None:
                        os.close(self.descriptor)
                    self.descriptor, self.last_word = descriptor, Word(word)

    def rss_bytes(self) -> int:
        with suppress(psutil.Error):
            return int(self._process.memory_info().rss)
        return 0

    def kill(self) -> None:
        self._popen.kill()
