"""What a cluster is doing now."""

from collections import defaultdict
from dataclasses import replace

from dtrain.job import named
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.limits import UNLIMITED_BYTES, Limits
from dtrain.net.messages import QueueEntry, SchedulerSample, WorkerInfo
from dtrain.policy.watchdog import scheduler_budget
from dtrain.report.facts import CallStatus, ClusterStatus, DatasetInfo, ProcessStatus
from dtrain.report.recorder import Silent


def status(cluster: Cluster) -> ClusterStatus:
    async def look(driver: Driver) -> tuple[SchedulerSample, list[DatasetInfo], dict[str, WorkerInfo]]:
        datasets = await named.describe(driver)
        return await driver.scheduler(), datasets, {address: link.info for address, link in driver.links.items()}

    lenient = replace(cluster, limits=Limits(stall_timeout=5, scheduler_memory=UNLIMITED_BYTES))
    scheduler, datasets, infos = drive(lenient, look, display=Silent())
    budget = scheduler_budget(scheduler, cluster.limits)
    processes = [ProcessStatus("scheduler", cluster.address, "up", scheduler.rss_bytes, None, budget)]
    turns: dict[str, list[QueueEntry]] = defaultdict(list)
    for address, name in sorted(scheduler.workers.items(), key=lambda pair: pair[1]):
        if (info := infos.get(address)) is None:
            processes.append(ProcessStatus(f"worker {name}", address, "no answer"))
            continue
        state, sample = "paused" if info.paused else "busy" if info.queue else "idle", info.sample
        sizes = sample.worker_rss_bytes, sample.rank_rss_bytes, info.budget_bytes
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
    return ClusterStatus(processes, sorted(calls, key=lambda each: -each.seconds), datasets)
