"""The scheduler's end of a tunnel between a client and a worker. It travels there as source (see `shipping`).

    client ==== its own connection ====> scheduler ==== a new connection ====> worker

The scheduler copies bytes, and reads the next chunk only when the last has been written. So it holds one chunk each way
whatever the messages' size, and a slow end slows the other, as on a direct connection.
"""

import asyncio
from contextlib import ExitStack, suppress
from typing import Any

from distributed.comm import Comm, parse_address
from distributed.comm.registry import get_backend

from dtrain.net.line import hang_up, stream, tolerate_silence

OPEN, NO_SUCH_WORKER = "open", "no such worker"  # the scheduler's answers; any other says why it couldn't connect
_CHUNK_BYTES = 1 << 18
_CONNECT_SECONDS = 5  # the client tries again for as long as it cares to


async def relay(scheduler: Any, comm: Comm, worker: str, stall_timeout: float) -> None:
    """Join a client's connection to one of the scheduler's own workers, until either end closes."""
    with ExitStack() as stack, suppress(OSError):
        stack.callback(hang_up, comm)
        if worker not in scheduler.workers:
            await comm.write(NO_SUCH_WORKER)
            return
        try:
            far = await _connect(worker, scheduler.connection_args)
        except OSError as error:
            await comm.write(f"the scheduler can't reach it either: {error!r}")
            return
        stack.callback(hang_up, far)
        ends = [stream(comm), stream(far)]
        if None in ends:
            await comm.write("the scheduler can relay only TCP and TLS")
            return
        tolerate_silence(comm, stall_timeout)
        tolerate_silence(far, stall_timeout)
        await comm.write(OPEN)
        pumps = [asyncio.create_task(_pump(*ends)), asyncio.create_task(_pump(*reversed(ends)))]
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)  # hanging up ends the other


async def _connect(address: str, connection_args: dict[str, Any]) -> Comm:
    """Open a connection without Dask's handshake, which the client makes with the worker itself."""
    scheme, location = parse_address(address)
    async with asyncio.timeout(_CONNECT_SECONDS):
        return await get_backend(scheme).get_connector().connect(location, **connection_args)


async def _pump(source: Any, sink: Any) -> None:
    with suppress(OSError):
        while True:
            await sink.write(await source.read_bytes(_CHUNK_BYTES, partial=True))
            await asyncio.sleep(0)  # neither has to wait on a fast link, and the scheduler has other work
