"""The client's end of a tunnel to a worker, as an address that Dask can dial. `relay` is the scheduler's end."""

from __future__ import annotations

from typing import Any, Self
from urllib.parse import quote, unquote

from distributed.comm import Comm
from distributed.comm.core import FatalCommClosedError
from distributed.comm.registry import backends

from dtrain.net import dial, line, relay
from dtrain.net.monitor import handler_names

_SCHEME = "dtrain-relay"


class WorkerGone(FatalCommClosedError):  # type: ignore[misc]
    """The scheduler has no worker at that address. Dask doesn't dial again after such an error."""


def address(scheduler: str, worker: str) -> str:
    """Return the address that leads to a worker through its scheduler, which must have dtrain's monitor."""
    return f"{_SCHEME}://{quote(scheduler, safe='')}/{quote(worker, safe='')}"


class _Backend:
    """As much of a Dask backend and its connector as dialling needs."""

    def get_connector(self) -> Self:
        return self

    async def connect(self, location: str, deserialize: bool = True, stall_timeout: float = 0, **args: Any) -> Comm:
        scheduler, worker = map(unquote, location.split("/"))
        comm = await dial.dial(scheduler, args, stall_timeout)
        try:
            await comm.write({"op": handler_names()["relay"], "worker": worker, "stall_timeout": stall_timeout})
            if (answer := await comm.read()) != relay.OPEN:
                raise (WorkerGone if answer == relay.NO_SUCH_WORKER else ConnectionError)(answer)
        except BaseException:
            line.hang_up(comm)
            raise
        comm.deserialize = deserialize
        return comm


backends[_SCHEME] = _Backend()
