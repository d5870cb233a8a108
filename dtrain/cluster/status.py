"""What a cluster is doing now."""

from collections import defaultdict
from dataclasses import replace

from dtrain.job import named
from dtrain.job.call import Call, Cluster
from dtrain.limits import Limits
from dtrain.net.messages import Turn
from dtrain.policy.watchdog import scheduler_budget
from dtrain.report.facts import CallStatus, ClusterStatus, ProcessStatus
from dtrain.report.recorder import Recorder, Silent


def status(cluster: Cluster) -> ClusterStatus:
    with Call(replace(cluster, limits=Limits(stall_timeout=5, scheduler_memory=1 << 62)), Recorder(Silent())) as call:
        scheduler = call.scheduler()
        datasets = named.describe(call) if scheduler.workers else []
        budget = scheduler_budget(scheduler, cluster.limits)
        processes = [ProcessStatus("scheduler", cluster.address, "up", scheduler.rss_bytes, None, budget)]
        infos = {link.address: link.info for link in call.links}
    turns: dict[str, list[Turn]] = defaultdict(list)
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
            turns[turn.call].append(turn)
    calls = [
        CallStatus(
            parts[0].client,
            "running" if all(part.running for part in parts) else "queued",
            max(part.seconds for part in parts),
            parts[0].round,
        )
        for parts in turns.values()
    ]
    return ClusterStatus(processes, sorted(calls, key=lambda each: -each.seconds), datasets)
