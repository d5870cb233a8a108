"""What `dtrain doctor` asks of a worker."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass

from dask.system import CPU_COUNT

from dtrain.net import worker_side
from dtrain.system import gpu, scratch, sockets
from dtrain.worker.session import Session

REACH_SECONDS = 2.0


@dataclass(frozen=True)
class Host:
    name: str
    cores: int
    memory_bytes: int
    has_limit: bool  # the worker has a memory limit of its own
    scratch_problem: str | None
    has_gpu_driver: bool


async def describe(session: Session) -> Host:
    worker = session.resources.worker
    problem = await asyncio.to_thread(scratch.unfit, worker.local_directory)
    limited = bool(worker_side.memory_limit_bytes(worker))
    return Host(socket.gethostname(), CPU_COUNT, session.resources.host_bytes, limited, problem, gpu.has_driver())


async def listen(session: Session, host: str, ports: range) -> int | None:
    """Stand in for a rank for as long as the session lasts. Fits take their ports from the other end."""
    if (port := next(filter(sockets.is_free, reversed(ports)), None) if ports else 0) is None:
        return None
    server = await asyncio.start_server(lambda _, writer: writer.close(), host, port)
    session.at_end.callback(server.close)
    return int(server.sockets[0].getsockname()[1])


async def reach(session: Session, host: str, port: int) -> bool:
    with suppress(OSError):
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), REACH_SECONDS)
        writer.close()
        return True
    return False
