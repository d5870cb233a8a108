"""What a cluster is doing now."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from dtrain.job import jobs, named
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.job.link import install_on
from dtrain.limits import UNLIMITED_BYTES, Limits
from dtrain.net import line
from dtrain.net.ledger import UNDER_WAY
from dtrain.net.messages import QueueEntry, SchedulerSample, WorkerInfo
from dtrain.policy.watchdog import scheduler_budget
from dtrain.report.facts import CallStatus, ClusterStatus, DatasetInfo, ProcessStatus
from dtrain.report.recorder import Silent

_LIMITS = Limits(stall_timeout=5, scheduler_memory=UNLIMITED_BYTES)
_DIAL_SECONDS, _LOAD_SECONDS = 3, 10  # for a worker to pick up, and to load dtrain


def status(cluster: Cluster) -> ClusterStatus:
    mismatches: dict[str, str] = {}

    async def look(driver: Driver) -> tuple[SchedulerSample, list[DatasetInfo], dict[str, WorkerInfo]]:
        mismatches.update(await _mismatches(driver, scheduler := await driver.scheduler()))
        driver.monitor.hide(mismatches)
        datasets = await named.describe(driver)
        return scheduler, datasets, {address: link.info for address, link in driver.links.items()}

    scheduler, datasets, infos = drive(replace(cluster, limits=_LIMITS), look, display=Silent())
    budget = scheduler_budget(scheduler, cluster.limits)
    processes = [ProcessStatus("scheduler", cluster.address, "up", scheduler.rss_bytes, None, budget)]
    turns: dict[str, list[QueueEntry]] = defaultdict(list)
    for address, name in sorted(scheduler.workers.items(), key=lambda pair: pair[1]):
        if (info := infos.get(address)) is None:
            processes.append(ProcessStatus(f"worker {name}", address, mismatches.get(address, "no answer")))
            continue
        state, sample = "paused" if info.paused else "busy" if info.queue else "idle", info.sample
        sizes = sample.worker_rss_bytes, info.ranks_rss_bytes, info.budget_bytes
        processes.append(ProcessStatus(f"worker {name}", address, state, *sizes))
        if info.gpu is not None:
            processes.append(
                ProcessStatus(f"gpu {name}", info.gpu.name, state, sample.gpu_bytes, None, info.gpu.total_bytes)
            )
        for turn in info.queue:
            turns[turn.job].append(turn)
    calls = [
        CallStatus(
            parts[0].client,
            "running" if all(part.running for part in parts) else "queued",
            max(part.seconds for part in parts),
            parts[0].round,
            parts[0].label,
        )
        for parts in turns.values()
    ]
    if mismatches:  # those workers can't say what they run, but the scheduler can
        calls = [
            CallStatus(job.host, job.status, job.seconds, job.round, f"{job.id} ({job.name or job.kind}, {job.user})")
            for job in jobs.listed(cluster)
            if job.status in UNDER_WAY
        ]
    return ClusterStatus(processes, sorted(calls, key=lambda each: -each.seconds), datasets)


async def _mismatches(driver: Driver, scheduler: SchedulerSample) -> dict[str, str]:
    """Return, by address, what differs on each worker whose software this client can't use."""
    found = {}

    async def ask(address: str) -> None:
        with suppress(OSError):
            comm = await asyncio.wait_for(driver.cluster.route.dial(address, _LIMITS.stall_timeout), _DIAL_SECONDS)
            try:
                if (problem := await asyncio.wait_for(install_on(comm), _LOAD_SECONDS)) is not None:
                    found[address] = problem
            finally:
                line.hang_up(comm)

    with driver.excused():
        await asyncio.gather(*map(ask, scheduler.workers.keys() - set(scheduler.installed)))
    return found
