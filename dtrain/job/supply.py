"""Making a value of the client's into a Dask future that neither crosses the scheduler nor is lost with a worker.

A scattered value is gone for good with the last worker that has it. This future is a task that waits to be handed
the value, so Dask can run it again anywhere. The client keeps the value for as long as the scheduler knows the task.
"""

from __future__ import annotations

import asyncio
import os
import uuid
from contextlib import suppress
from functools import partial
from typing import Any

import distributed

from dtrain.core.wire import Blob
from dtrain.errors import DtrainError
from dtrain.job import admit, presence, threads
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.net import client_side
from dtrain.report.recorder import Silent
from dtrain.worker import dask_tasks, inbox

_POLL_SECONDS = 0.5
_START_SECONDS = 0.5  # that a delivery waits for the task to start; it may be queued behind other people's

# By process and Dask client, and then by the task's key: its value, and its future until the scheduler has heard of it.
_kept: dict[tuple[int, str], dict[str, tuple[Blob, distributed.Future | None]]] = {}


async def as_future(driver: Driver, value: Blob, prefix: str) -> distributed.Future:
    """Return a future of the unpacked value. It outlasts the job."""
    cluster, key = driver.cluster, f"{prefix}-{uuid.uuid4().hex}"
    future = presence.submit_urgent(cluster, dask_tasks.task(key, dask_tasks.receive, key, driver.terms.stall_timeout))
    if (client := (os.getpid(), cluster.client.id)) not in _kept:
        _kept[client] = {}
        threads.start(_keep_supplying(cluster, client))
    _kept[client][key] = value, None if await _deliver(driver, key, value) else future
    return future


async def _deliver(driver: Driver, key: str, value: Blob) -> bool:
    links = list(driver.links.values()) or await admit.join_all(driver)
    asked = {link.request(inbox.until_wanted, key): link for link in links}
    wanted, _ = await asyncio.wait(asked, timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.gather(*(asked[each].request(inbox.deliver, key, value) for each in wanted))
    return bool(wanted)


async def _keep_supplying(cluster: Cluster, client: tuple[int, str]) -> None:
    """Deliver each value again whenever its task runs again, and forget it once the scheduler has."""
    own = _kept[client]
    try:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if cluster.client.status not in ("running", "connecting"):
                return
            for key, state in (await _states(cluster, list(own))).items():
                value, unheard = own[key]
                if state is None and (unheard is None or unheard.done()):
                    del own[key]
                elif state is not None:
                    own[key] = value, None
                if state == "processing":
                    with suppress(DtrainError):  # the task itself says so, if it gets no value in time
                        await asyncio.to_thread(drive, cluster, partial(_deliver, key=key, value=value), None, Silent())
            value = unheard = None  # type: ignore[assignment]
    finally:
        del _kept[client]


async def _states(cluster: Cluster, keys: list[str]) -> dict[str, Any]:
    with suppress(OSError, RuntimeError):  # the scheduler is silent, or the client's loop has closed
        if keys:
            asked = cluster.on_client_loop(partial(client_side.states, cluster.client, keys))
            return await asyncio.wait_for(asyncio.wrap_future(asked), cluster.limits.stall_timeout)
    return {}
