"""dtrain's monitor in the scheduler: it sends samples, locks names, keeps the ledger, and says which tasks are known.

It travels there as source, so the scheduler needs no dtrain. `shipping` says what it may import. Each release has a
monitor of its own, and they share only the ledger and the locks.
"""

from __future__ import annotations

import asyncio
import json
import time
from contextlib import ExitStack, suppress
from typing import Any

import psutil
from dask.utils import key_split

from dtrain.net.ledger import NAME, Ledger
from dtrain.net.prometheus import publish
from dtrain.net.relay import relay
from dtrain.system.cgroup import host_bytes

# Dask would open a span for each job's tasks, and keep it for ever. So they all share this one.
SPAN = {"name": ("dtrain",), "ids": ("dtrain",)}
METRIC = "dtrain"  # in a worker's heartbeat: the name of the handler that it has, if any
VERSIONS_METRIC = "dtrain-versions"  # likewise: the JSON of its versions
_FORGETTING_SECONDS = 1.0


def install_monitor(dask_scheduler: Any, names: dict[str, str], ready: str, tick_seconds: float) -> None:
    """Add the handler that sends a driver samples and answers its questions, and the one that relays to a worker.

    `names` has those two under "monitor" and "relay", and under "worker" the handler that this client's workers have.
    """
    locked: set[str] = dask_scheduler.extensions.setdefault("dtrain locks", set())
    if NAME not in dask_scheduler.extensions:
        new = dask_scheduler.extensions[NAME] = Ledger()
        new.teardown = publish(dask_scheduler.address, new.metrics)
    ledger: Ledger = dask_scheduler.extensions[NAME]
    job_ids: dict[ExitStack, str] = {}  # of each connection's own job

    def is_installed(worker: Any) -> bool:
        return bool(worker.metrics.get(METRIC) == names["worker"])

    async def send_samples(comm: Any, connection: ExitStack) -> None:
        process, allowed, addresses = psutil.Process(), host_bytes(), None
        with suppress(OSError):
            while True:
                kills = dask_scheduler.get_events("worker-restart-memory")[-50:]
                fields = {
                    "rss_bytes": process.memory_info().rss,
                    "host_bytes": allowed,
                    "killed_for_memory": {event["worker"]: event["rss"] for _, event in kills},
                    "cancelled_by": ledger.cancelled_by(job_ids.get(connection)),
                }
                if addresses != (addresses := set(dask_scheduler.workers)):
                    fields["workers"] = {at: str(worker.name) for at, worker in dask_scheduler.workers.items()}
                    fields["installed"] = [at for at in addresses if is_installed(dask_scheduler.workers[at])]
                    fields["versions"] = {
                        worker.metrics[VERSIONS_METRIC]: str(worker.name)
                        for worker in dask_scheduler.workers.values()
                        if VERSIONS_METRIC in worker.metrics
                    }
                await comm.write(fields)
                await asyncio.sleep(tick_seconds)

    async def lock(connection: ExitStack, subject: str) -> None:
        while subject in locked:
            await asyncio.sleep(0.01)
        locked.add(subject)
        connection.callback(locked.discard, subject)

    async def still_known(connection: ExitStack, keys: list[Any]) -> list[str]:
        keys, deadline = [tuple(key) for key in keys], time.monotonic() + _FORGETTING_SECONDS
        while (keys := [key for key in keys if key in dask_scheduler.tasks]) and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        return [str(key) for key in keys]

    async def tell(connection: ExitStack, text: str, stall_timeout: float) -> None:
        ledger.update(record := json.loads(text), stall_timeout)
        if connection not in job_ids:
            job_ids[connection] = record["id"]
            connection.callback(lambda: ledger.abandon(job_ids.pop(connection)))

    async def records(connection: ExitStack, job_id: str | None) -> list[str]:
        return ledger.records(job_id)

    async def cancel(connection: ExitStack, job_id: str, who: str) -> None:
        ledger.cancel(job_id, who)

    questions: dict[str, Any] = {each.__name__: each for each in (lock, still_known, tell, records, cancel)}

    def forget_finished_tasks() -> None:
        key_split.cache_clear()  # it would keep 100,000 keys, and every job's are new
        spans = getattr(dask_scheduler.extensions.get("spans"), "spans", {})
        if (span := spans.get(SPAN["ids"][-1])) is not None:
            finished = {group for group in span.groups if group.done}
            # Dask begins a new computation only when it is idle, which it never is while it holds placed data.
            for record in [span, *list(dask_scheduler.computations)[-1:]]:
                record.groups -= finished

    async def serve(comm: Any) -> None:
        await comm.write(ready)
        with ExitStack() as connection, suppress(OSError):
            connection.callback(comm.abort)
            connection.callback(forget_finished_tasks)
            connection.callback(asyncio.create_task(send_samples(comm, connection)).cancel)
            while True:
                question, *arguments = await comm.read()
                await comm.write({"answer": await questions[question](connection, *arguments)})

    async def serve_relay(comm: Any, worker: str, stall_timeout: float) -> None:
        await relay(dask_scheduler, comm, worker, stall_timeout)

    dask_scheduler.handlers.setdefault(names["monitor"], serve)  # Dask would keep each new one in a cache
    dask_scheduler.handlers.setdefault(names["relay"], serve_relay)
    dask_scheduler.set_metadata([names["monitor"]], True)
