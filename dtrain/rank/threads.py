"""How many threads a rank uses. Its worker changes that as other jobs come and go."""

import socket
from contextlib import suppress

import xgboost

from dtrain.core.wire import LENGTH


class Threads:
    def __init__(self, counts: socket.socket) -> None:
        """The worker writes each new number of threads to `counts`."""
        self.count, self._counts = 1, counts
        counts.setblocking(False)

    def follow(self) -> None:
        """Take the latest number. It is a ceiling on any `nthread`, so no booster or matrix needs to be told."""
        with suppress(BlockingIOError):
            for (count,) in LENGTH.iter_unpack(self._counts.recv(1024 * LENGTH.size)):
                self.count = count
                xgboost.set_config(nthread=self.count)
