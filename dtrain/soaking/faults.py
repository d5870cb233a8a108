"""The faults that the soak gives a single job. Each is a callback, which runs in that job's rank."""

import os
import signal
import time
from typing import Any

import numpy as np
from xgboost.callback import TrainingCallback

_HOARD_BYTES = 128 << 20


class _Hoard(TrainingCallback):
    """Reserves memory until the rank's cap refuses. Only the first block is touched, so the host is never short."""

    def after_iteration(self, *_: Any, **__: Any) -> bool:
        hoard = [np.ones(_HOARD_BYTES, np.uint8)]
        while True:
            hoard.append(np.empty(_HOARD_BYTES, np.uint8))


class _Crash(TrainingCallback):
    def after_iteration(self, *_: Any, **__: Any) -> bool:
        os.kill(os.getpid(), signal.SIGSEGV)
        return False


class _Dawdle(TrainingCallback):
    """Keeps a fit going, at little cost, until the soak stops it from outside."""

    def after_iteration(self, *_: Any, **__: Any) -> bool:
        time.sleep(0.1)
        return False


CANCEL, KILL_CLIENT, KILLED = "cancel job", "kill client", "killed"
# By name: the callback, and how the client's turn must end.
JOB_FAULTS: dict[str, tuple[type[TrainingCallback], str]] = {
    "exhaust memory": (_Hoard, "OutOfMemory"),
    CANCEL: (_Dawdle, "Cancelled"),
    "crash own rank": (_Crash, "TrainingFailed"),
    KILL_CLIENT: (_Dawdle, KILLED),
}
