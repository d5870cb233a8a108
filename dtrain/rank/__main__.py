"""The rank process: runs its worker's calls, one at a time, until it is killed."""

import faulthandler
import gc
import importlib
import os
import pkgutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from dtrain.core.wire import pack, unpack
from dtrain.net.messages import Order, Reply, Tidy
from dtrain.rank.failure import failure
from dtrain.rank.pipe import Pipe
from dtrain.system.orphans import die_with_parent


def main(cache_folder: Path, worker_pid: int, messages: int, descriptors: int, thread_counts: int) -> None:
    gc.disable()  # while importing
    faulthandler.enable()
    die_with_parent()  # even if frozen, or deep in native code
    with suppress(OSError):  # if the host runs out of memory, the kernel should take this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    pipe = Pipe(socket.socket(fileno=messages), worker_pid)
    files = socket.socket(fileno=descriptors)

    import xgboost

    from dtrain.rank import boost, matrix, score  # noqa: F401
    from dtrain.rank.state import Rank
    from dtrain.rank.threads import Threads

    rank = Rank(pipe, Threads(socket.socket(fileno=thread_counts)), cache_folder)
    usual_config = xgboost.get_config()
    gc.freeze()
    gc.enable()
    pipe.send(Reply(0, None))
    while True:
        order: Order | Tidy = unpack(pipe.receive())
        if isinstance(order, Tidy):
            xgboost.set_config(**usual_config)
            pipe.send(Reply(0, rank.tidy(order.live)))
            continue
        rank.descriptors = {key: socket.recv_fds(files, 1, 1)[1][0] for key in order.shards}
        try:
            with pipe.working():
                importlib.invalidate_caches()  # the job may name a module that has just been uploaded
                rank.threads.follow()
                name, args = unpack(pipe.receive())
                result = pack(pkgutil.resolve_name(name)(rank, *args))
        except BaseException as error:
            # Report the failure with the communicator still open, so that no peer's error can arrive sooner.
            pipe.send(failure(error, pipe.round))
            signal.pause()
            raise
        for descriptor in rank.descriptors.values():
            os.close(descriptor)
        sys.stdout.flush()
        pipe.send(Reply(0, result))
        del args, result


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
