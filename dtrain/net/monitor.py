"""A driver's connection to dtrain's monitor in the scheduler."""

from __future__ import annotations

import asyncio
import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from distributed.comm import Comm

from dtrain.errors import ClusterUnavailable
from dtrain.net import dial, line
from dtrain.net.messages import TICK_SECONDS, SchedulerSample
from dtrain.net.scheduler_side import install_monitor
from dtrain.net.shipping import Shipped
from dtrain.system.activity import Clock

_INSTALL = Shipped(install_monitor)  # now, since the files may be upgraded while this process runs


def handler_names() -> dict[str, str]:
    """Name the scheduler's handlers after all that makes them what they are, so that no other release's answers."""
    worker = dial.handler_name()
    own = f"{worker} {_INSTALL.digest} {TICK_SECONDS}"
    return {"worker": worker, "monitor": f"{own} monitor", "relay": f"{own} relay"}


class Monitor:
    def __init__(self, clock: Clock) -> None:
        self.sample: SchedulerSample | None = None
        self.heard_at = clock.now()
        self.lost = False
        self.versions: dict[str, dict[str, str]] = {}  # each set that workers are known to have, by the name of one
        self._hidden: set[str] = set()
        self._clock = clock
        self._comm: Comm | None = None
        self._answers: deque[asyncio.Future[Any]] = deque()

    async def run(
        self, address: str, connection_args: Mapping[str, Any], stall_timeout: float, on_news: Callable[[], None]
    ) -> None:
        """Take the scheduler's samples until the connection closes."""
        with suppress(OSError):
            self._comm = comm = await dial.dial(address, connection_args, stall_timeout)
            try:
                await dial.enter(comm, address, lambda: _install(comm), handler=handler_names()["monitor"])
                while True:
                    self._hear(await comm.read())
                    on_news()
            finally:
                line.hang_up(comm)
        self.lost = True
        on_news()

    def _hear(self, fields: dict[str, Any]) -> None:
        self.heard_at = self._clock.now()
        if "versions" in fields:
            self.versions = {name: json.loads(text) for text, name in fields.pop("versions").items()}
        if "answer" not in fields:  # the list of workers comes only when it has changed
            self.sample = replace(self.sample, **fields) if self.sample else SchedulerSample(**fields)
            self.hide(())
        elif not (answer := self._answers.popleft()).cancelled():
            answer.set_result(fields["answer"])

    def hide(self, addresses: Iterable[str]) -> None:
        """Leave these workers out of the samples from now on, so that the job takes no notice of them."""
        self._hidden.update(addresses)
        if self.sample is not None and self._hidden:
            shown = {at: name for at, name in self.sample.workers.items() if at not in self._hidden}
            self.sample = replace(self.sample, workers=shown)

    async def lock(self, subject: str) -> None:
        """Wait until no other job has locked `subject`, and lock it for as long as this connection lasts."""
        await self._ask("lock", subject)

    async def still_known(self, keys: Sequence[Any]) -> list[str]:
        """Give the scheduler a moment to forget these keys, and return those that it hasn't."""
        return list(await self._ask("still_known", list(keys)))

    async def tell(self, record: str, stall_timeout: float) -> None:
        """Give the ledger this job's record. If the connection closes before the job has ended, the ledger ends it."""
        await self._ask("tell", record, stall_timeout)

    async def records(self, job_id: str | None) -> list[str]:
        """Return the ledger's JSON for one job, or for all."""
        return list(await self._ask("records", job_id))

    async def cancel(self, job_id: str, who: str) -> None:
        await self._ask("cancel", job_id, who)

    async def _ask(self, question: str, *arguments: object) -> Any:
        assert self._comm is not None
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        with suppress(OSError):  # `run` reports it
            await self._comm.write([question, *arguments])
        return await answer


async def _install(comm: Comm) -> None:
    names = handler_names()
    await comm.write({"op": "get_metadata", "keys": [names["monitor"]], "default": False})
    if await comm.read():
        return
    try:
        await dial.run(comm, "run_function", _INSTALL, names=names, ready=dial.READY, tick_seconds=TICK_SECONDS)
    except RuntimeError as error:
        raise ClusterUnavailable(
            f"The scheduler can't run dtrain's monitor: {error}\n"
            "It needs Python 3.11 or later and a Dask like this client's, and must not block `run_function`."
        ) from None
