"""Choosing a job's workers, connecting to them, and getting a share of each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from dtrain.errors import ClusterUnavailable, listing
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.net.messages import LEFT, Share
from dtrain.policy import admission, wording
from dtrain.system import gpu
from dtrain.worker.session import Session

LATE_SECONDS, _SLOW_SECONDS = 2.0, 10.0  # after the first worker: to pick up, and to load dtrain


async def join(driver: Driver, workers: Mapping[str, str]) -> list[Link]:
    """Connect to particular workers, given as names by address. The job fails unless all answer."""
    await driver.scheduler()
    driver.depend_on([driver.open(name, address) for address, name in workers.items() if address not in driver.links])
    links = [driver.links[address] for address in workers]
    await driver.until(lambda: all(link.is_open for link in links))
    return links


async def try_join(driver: Driver, workers: Mapping[str, str], seconds: float) -> str | None:
    """As `join`, but if a worker has gone or doesn't answer within `seconds`, return its name instead of failing."""
    roster = (await driver.scheduler()).workers
    for name in (name for address, name in workers.items() if address not in roster):
        return name
    new = [driver.open(name, address) for address, name in workers.items() if address not in driver.links]
    with driver.excused():
        await driver.until(lambda: all(x.is_open for x in new) or any(x.watched.failure for x in new), seconds)
    if absent := [link for link in new if link.watched.failure] or [link for link in new if not link.is_open]:
        driver.close(new)
        return absent[0].name
    driver.depend_on(new)
    return None


async def join_all(driver: Driver, *, paused_too: bool = False) -> list[Link]:
    """Connect to every worker that can take work, the least busy first, and record why any other is left out."""
    cluster = driver.cluster
    wanted = 1 if driver.attempt else cluster.workers or 1  # after a loss, the workers that remain will do
    patience = cluster.wait_seconds or cluster.limits.stall_timeout
    deadline, links = driver.clock.now() + patience, list[Link]()
    gone: set[str] = set()

    def present() -> dict[str, str]:
        roster = driver.monitor.sample.workers if driver.monitor.sample else {}
        gone.intersection_update(roster)  # a nanny may start a new worker at the same address
        return {address: name for address, name in roster.items() if address not in gone}

    await driver.scheduler()
    with driver.excused():
        while not links:
            if len(present()) < wanted:
                driver.presence.occupy([None])
            if not await driver.until(lambda: len(present()) >= wanted, deadline - driver.clock.now()):
                raise wording.too_few_workers(len(present()), wanted, patience)
            links = await _connect(driver, present())
            leaving = [link for link in links if _is_leaving(link) and link.address not in driver.links]
            gone.update(link.address for link in leaving)
            driver.close(leaving)
            links = [link for link in links if link not in leaving]
    answering = [link for link in links if link.is_open]
    usable = [link for link in answering if paused_too or not link.info.paused]
    for link in (link for link in links if link not in usable):
        leave_out(driver, link, "Dask has paused it for lack of memory" if link.is_open else "it doesn't answer")
        driver.close([link] * (link.address not in driver.links))
    if answering and not usable:
        raise wording.all_paused([link.info for link in answering])
    if not usable:
        raise wording.none_answers(links[0].name, links[0].address, len(links))
    driver.depend_on(usable)
    for link in usable:
        if link.info.at_ceiling and (cluster.limits.memory or 0) > link.info.budget_bytes:
            driver.note(wording.memory_ceiling(link.info))
    return sorted(usable, key=lambda link: (admission.busyness(link.info), not link.info.warm, link.address))


async def _connect(driver: Driver, workers: Mapping[str, str]) -> list[Link]:
    """Open a session on each worker. Once one has answered, the others get only a short while."""
    links = [driver.links.get(address) or driver.open(name, address) for address, name in workers.items()]
    limit = driver.cluster.limits.stall_timeout

    def pending() -> list[Link]:
        return [link for link in links if not (link.is_open or link.watched.failure)]

    await driver.until(lambda: not pending() or any(link.is_open for link in links), limit)
    if any(link.is_open for link in links):
        await driver.until(lambda: not pending(), min(LATE_SECONDS, limit))
        await driver.until(lambda: not any(link.is_dialled for link in pending()), min(_SLOW_SECONDS, limit))
    return links


def _is_leaving(link: Link) -> bool:
    """Whether a worker was retired or restarted as the job reached it, rather than being out of reach."""
    if link.is_open:
        return link.info.status.startswith("clos")
    return link.watched.failure == LEFT or (link.is_dialled and link.watched.failure is not None)


async def join_for_work(driver: Driver, on_gpu: bool) -> list[Link]:
    """Connect to every worker that can take work on the CPU or on a GPU."""
    return on_device(driver, await join_all(driver), on_gpu)


def on_device(driver: Driver, links: Sequence[Link], on_gpu: bool) -> list[Link]:
    """For a job on GPUs, keep one worker for each GPU, since NCCL refuses two ranks on one."""
    if not on_gpu:
        return list(links)
    owners: dict[str, Link] = {}
    for link in links:
        if link.info.gpu is not None:
            owners.setdefault(link.info.gpu.uuid, link)
    if not owners:
        names = listing(link.name for link in links)
        raise ClusterUnavailable(f'The device is "cuda", but none of the workers {names} sees a GPU.\n{gpu.INSTALL}')
    for link in links:
        if link not in owners.values():
            leave_out(driver, link, "it has no GPU of its own")
    return list(owners.values())


def leave_out(driver: Driver, link: Link, reason: str) -> None:
    driver.recorder.report.workers_left_out[link.name] = reason
    driver.note(f"Left out worker {link.name} at {link.address}: {reason}.")


def keep_only(driver: Driver, addresses: Iterable[str]) -> None:
    """Let go of the workers that have no part in the job, so that their fate no longer matters."""
    driver.close(driver.links[address] for address in driver.links.keys() - set(addresses))


async def reserve(driver: Driver, shares: Mapping[Link, Share]) -> None:
    """Get a share of each worker. All jobs ask in the order of the addresses, so none can deadlock."""
    await driver.enter("queue")
    for link in sorted(shares, key=lambda link: link.address):
        await link.request(Session.reserve, shares[link])
