"""Checks, in a few seconds, for what would make a fit fail later."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_address
from typing import Literal

import xgboost
from dask.utils import format_bytes

from dtrain.errors import ClusterUnavailable, DtrainError
from dtrain.job import admit
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.limits import UNLIMITED_BYTES, Limits
from dtrain.net.messages import WorkerInfo
from dtrain.policy.estimate import RANK_BYTES
from dtrain.policy.watchdog import scheduler_budget
from dtrain.report.recorder import Silent
from dtrain.system import gpu
from dtrain.version import versions
from dtrain.worker import checkup
from dtrain.worker.checkup import Host

CHECKS = ("workers", "network", "memory", "scratch", "gpu")
_LIMITS = Limits(stall_timeout=5, timeout=20, scheduler_memory=UNLIMITED_BYTES)  # report a large scheduler, don't raise
_MOST_PEERS = 32  # each worker tries to reach at most this many others
_LITTLE_BYTES = 1 << 30


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "problem"]
    text: str


def examine(cluster: Cluster) -> list[Finding]:
    cluster = replace(cluster, limits=_LIMITS)
    scheduler = drive(cluster, Driver.scheduler, display=Silent())
    if not scheduler.workers:
        return [Finding("workers", "problem", "The cluster has no workers. Add some with: dtrain cluster join")]
    findings: list[Finding] = []
    workers: dict[str, tuple[WorkerInfo, Host]] = {}
    relayed: set[str] = set()

    def visit(address: str) -> None:
        """Ask one worker in a job of its own, so that one worker's fault hides no other's."""
        name = scheduler.workers[address]

        async def ask(driver: Driver) -> tuple[WorkerInfo, Host]:
            (link,) = await admit.join(driver, {address: name})
            relayed.update([address] * link.is_relayed)
            return link.info, await link.request(checkup.describe)

        try:
            workers[address] = drive(cluster, ask, display=Silent())
        except DtrainError as error:
            text = str(error)
            if not isinstance(error, ClusterUnavailable):
                text = (
                    f"Worker {name} doesn't answer at {address}, either directly or through the scheduler. "
                    "Restart it if it is frozen, or open that port."
                )
            findings.append(Finding("workers", "problem", text.replace("\n", " ")))

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(visit, scheduler.workers))
    found = sorted(workers.values(), key=lambda pair: pair[0].name)
    if scheduler.rss_bytes > (budget := scheduler_budget(scheduler, Limits())) / 2:
        used = f"{format_bytes(scheduler.rss_bytes)} of its {format_bytes(budget)}"
        findings.append(Finding("memory", "warning", f"The scheduler uses {used}. Restart it."))
    findings += [each for info, host in found for each in _check_worker(info, host)]
    findings += [
        *_check_hosts(found),
        *_check_gpus(found, cluster.on_gpu),
        *_check_network(cluster, [info for info, _ in found]),
    ]
    releases = ", ".join(f"{name} {version}" for name, version in versions().items())
    gpus = len({info.gpu.uuid for info, _ in found if info.gpu})
    way = f"this machine, {len(relayed)} of them only through the scheduler" if relayed else "this machine directly"
    fine = {
        "workers": f"All {len(found)} answer {way}, and have {releases}.",
        "network": "Their ranks can reach each other.",
        "memory": f"Their limits add up to {format_bytes(sum(info.budget_bytes for info, _ in found))}.",
        "scratch": "It is on local disks, with room to spare.",
        "gpu": f"They have {gpus or 'none'}.",
    }
    noted = {each.check for each in findings}
    findings += [Finding(check, "ok", fine[check]) for check in CHECKS if found and check not in noted]
    return sorted(findings, key=lambda each: (CHECKS.index(each.check), each.text))


def _check_worker(info: WorkerInfo, host: Host) -> Iterator[Finding]:
    name, room = f"Worker {info.name}", info.room_bytes
    if info.paused or room < 3 * RANK_BYTES:
        text = f"{name} has only {format_bytes(max(room, 0))} left for a fit. Release its data, or raise its limit."
        yield Finding("memory", "problem" if info.paused or room < RANK_BYTES else "warning", text)
    if not host.has_limit and not info.in_client:
        yield Finding("memory", "warning", f"{name} may fill its host's memory. Start it with a limit (--memory).")
    advice = "Start it with --scratch (Dask's --local-directory) on a large local disk."
    if host.scratch_problem:
        yield Finding("scratch", "warning", f"{name}: {info.scratch} {host.scratch_problem}. {advice}")
    elif info.scratch_free_bytes < max(info.budget_bytes, _LITTLE_BYTES):
        free = format_bytes(info.scratch_free_bytes)
        yield Finding("scratch", "warning", f"{name}: {info.scratch} has only {free} free. {advice}")


def _check_hosts(found: list[tuple[WorkerInfo, Host]]) -> Iterator[Finding]:
    by_host: dict[tuple[str, str], list[tuple[WorkerInfo, Host]]] = defaultdict(list)
    for info, host in found:
        by_host[host.name, info.host].append((info, host))
    for (name, _), pairs in by_host.items():
        total, allowed = sum(info.budget_bytes for info, _ in pairs), max(host.memory_bytes for _, host in pairs)
        if total > allowed:
            sizes = f"{format_bytes(total)}, but it allows {format_bytes(allowed)}"
            yield Finding("memory", "warning", f"The workers' limits on {name} add up to {sizes}. Lower them.")
        if (threads := sum(info.threads for info, _ in pairs)) > 2 * (cores := pairs[0][1].cores):
            yield Finding("workers", "warning", f"{name} has {threads} threads on {cores} cores. Lower --threads.")


def _check_gpus(found: list[tuple[WorkerInfo, Host]], needed: bool) -> Iterator[Finding]:
    users = Counter(info.gpu.uuid for info, _ in found if info.gpu)
    for info, host in found:
        name = f"Worker {info.name}"
        if info.gpu is None:
            if needed or host.has_gpu_driver:
                level: Literal["warning", "problem"] = "problem" if needed and not users else "warning"
                yield Finding("gpu", level, f"{name} sees no GPU. {gpu.INSTALL}")
        elif users[info.gpu.uuid] > 1:
            yield Finding(
                "gpu", "warning", f"{name} shares its GPU, which only one rank can use. Start it with --gpus."
            )
        elif not info.queue and (used := info.sample.gpu_bytes or 0) > info.gpu.total_bytes / 3:
            advice = "XGBoost can't use an RMM pool, so start the worker without one."
            yield Finding("gpu", "warning", f"{name} is idle, yet {format_bytes(used)} of its GPU is taken. {advice}")


def _check_network(cluster: Cluster, found: list[WorkerInfo]) -> Iterator[Finding]:
    if cluster.address.startswith("tcp://") and not all(_is_loopback(info.host) for info in found):
        text = "Without TLS, whoever can reach the cluster can run code on it. dtrain cluster up sets TLS up."
        yield Finding("network", "warning", text)
    if any(info.rank_ports for info in found) and not hasattr(xgboost.collective.Config, "worker_port"):
        yield Finding("network", "warning", "This XGBoost's ranks ignore --ports and use any. Upgrade it.")
    if len(found) > 1:
        yield from drive(
            cluster, partial(_dial_each_other, workers={info.address: info.name for info in found}), display=Silent()
        )


async def _dial_each_other(driver: Driver, workers: Mapping[str, str]) -> list[Finding]:
    """Have each worker listen as a rank would, and try to reach the others."""
    links = await admit.join(driver, workers)
    ports = await asyncio.gather(*(x.request(checkup.listen, x.info.host, x.info.rank_ports) for x in links))
    ready = [(link, port) for link, port in zip(links, ports, strict=True) if port is not None]
    problems = [f"Worker {link.name} has no free port. Widen its --ports." for link in set(links) - dict(ready).keys()]
    tries = [
        (link, peer, port, link.request(checkup.reach, peer.info.host, port))
        for number, (link, _) in enumerate(ready)
        for peer, port in (ready[number + 1 :] + ready[:number])[:_MOST_PEERS]
    ]
    for link, peer, port, reached in tries:
        if not await reached:
            ends = f"{link.name} ({link.info.host}) can't reach worker {peer.name} at {peer.info.host} port {port}"
            known = peer.info.rank_ports
            which = f"ports {known[0]} to {known[-1]}" if known else "all ports (or choose some with --ports)"
            problems.append(f"Worker {ends}. Open {which} between them.")
    return [Finding("network", "problem", text) for text in problems]


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
