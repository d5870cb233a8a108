"""The rank's line to its worker, and the thread that keeps the worker informed."""

import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dtrain.core.wire import LENGTH, Blob, pack
from dtrain.net.messages import TICK_SECONDS, Event, Pulse


class Pipe:
    def __init__(self, line: socket.socket, worker_pid: int) -> None:
        self.steps = 0
        self.round: int | None = None
        self._socket, self._worker_pid = line, worker_pid
        self._sending = threading.RLock()
        self._working = False
        self._told_round: int | None = None
        self._user_code: tuple[str, float] | None = None
        self._events: deque[object] = deque()
        threading.Thread(target=self._keep_in_touch, daemon=True).start()

    def receive(self) -> Blob:
        (size,) = LENGTH.unpack(self._read(LENGTH.size).data)
        return self._read(size)

    def send(self, message: object = None) -> None:
        """Send the waiting events, and then `message`."""
        with self._sending:
            if events := [self._events.popleft() for _ in range(len(self._events))]:
                self._write(pack(Event(pack(events))))
            if message is not None:
                self._write(pack(message))

    def post(self, event: object) -> None:
        """Queue an event for the driver. Fast rounds travel together, a tick's worth at a time."""
        self._events.append(event)

    @contextmanager
    def working(self) -> Iterator[None]:
        self._working, self.round, self._told_round = True, None, None
        try:
            yield
        finally:
            self._working = False

    @contextmanager
    def user_code(self, name: str) -> Iterator[None]:
        """Mark code that isn't dtrain's or XGBoost's, so that a stall there can be blamed on it."""
        if self.round != self._told_round:  # now, since that code may hold the GIL until the rank is stopped
            with self._sending:
                self._write(pack(self._pulse()))
        self._user_code = (name, time.monotonic())
        try:
            yield
        finally:
            self._user_code = None

    def _keep_in_touch(self) -> None:
        while os.getppid() == self._worker_pid:
            time.sleep(TICK_SECONDS)
            with self._sending:
                if self._working:
                    self.send(self._pulse())
        os._exit(1)

    def _pulse(self) -> Pulse:
        self._told_round = self.round
        if (running := self._user_code) is None:
            return Pulse(self.steps, self.round)
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        where = f"{running[0]} (at {frame.f_code.co_filename}:{frame.f_lineno})"
        return Pulse(self.steps, self.round, where, time.monotonic() - running[1])

    def _read(self, size: int) -> Blob:
        blob, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := self._socket.recv_into(blob.data[done:], 0, socket.MSG_WAITALL)):
                os._exit(1)
            done += count
        return blob

    def _write(self, blob: Blob) -> None:
        self._socket.sendall(LENGTH.pack(len(blob)))
        self._socket.sendall(blob.data)
