"""Datasets that stay on the cluster under a name. The workers that hold one also hold its description."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from typing import TypeAlias

from dtrain.core.wire import pack, unpack
from dtrain.errors import InputError, WorkerLost, listing
from dtrain.job import admit, presence
from dtrain.job.dataset import Dataset
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.job.place import place
from dtrain.job.placement import Placement
from dtrain.net.messages import Named
from dtrain.read.source import Source
from dtrain.report.facts import DatasetInfo
from dtrain.worker import datasets

Parts: TypeAlias = dict[Link, Named]  # of one dataset


async def _find(driver: Driver, name: str | None = None) -> list[Parts]:
    if not ((await driver.scheduler()).workers or driver.cluster.workers):
        return []
    links = await admit.join_all(driver, paused_too=True)
    found: dict[str, Parts] = defaultdict(dict)
    for link, held in zip(links, await asyncio.gather(*(x.request(datasets.published) for x in links)), strict=True):
        for part in held:
            if name in (None, part.name):
                found[part.id][link] = part
    return list(found.values())


def _is_whole(parts: Parts) -> bool:
    return all(part.workers == len(parts) for part in parts.values())


async def _lock(driver: Driver, name: str) -> list[Parts]:
    """Keep other jobs from reading or changing what a name stands for until this one ends, and find what it does."""
    await driver.scheduler()
    with driver.waiting_for(f"another client to finish with the name {name!r}"):
        await driver.monitor.lock(name)
    return await _find(driver, name)


async def _unpublish(found: list[Parts]) -> None:
    await asyncio.gather(*(x.request(datasets.unpublish, part.id) for parts in found for x, part in parts.items()))


async def describe(driver: Driver) -> list[DatasetInfo]:
    infos = []
    for parts in await _find(driver):
        oldest = max(parts.values(), key=lambda part: part.idle_seconds)
        size, left = sum(part.size_bytes for part in parts.values()), oldest.keep_seconds - oldest.idle_seconds
        infos.append(
            DatasetInfo(oldest.name, oldest.rows, size, oldest.workers, _is_whole(parts), oldest.idle_seconds, left)
        )
    return sorted(infos, key=lambda info: info.name)


async def publish(driver: Driver, source: Source, name: str, keep_seconds: float, replaces: bool) -> Dataset:
    """Place data under a name. An older dataset loses the name only once this one is whole, and its jobs go on."""

    def refuse_if_taken(found: list[Parts]) -> None:
        if not replaces and any(map(_is_whole, found)):
            raise InputError(
                f"There is already a dataset named {name!r}. Drop it first, or pass replace=True (--replace)."
            )

    if not name.strip():
        raise InputError("A dataset's name can't be empty.")
    refuse_if_taken(await _find(driver, name))
    placement = await place(driver, await admit.join_for_work(driver, driver.cluster.on_gpu), source)
    refuse_if_taken(older := await _lock(driver, name))
    named, blob = Named(name, placement.id, placement.profile.rows, len(placement.names), keep_seconds), pack(placement)
    await asyncio.gather(*(driver.links[address].request(datasets.publish, named, blob) for address in placement.names))
    presence.hold_for_data(driver.cluster, placement.id, list(placement.names))
    await _unpublish(older)
    return Dataset(driver.cluster, placement, name)


async def _existing(driver: Driver, name: str) -> list[Parts]:
    found = await _lock(driver, name)
    silent = {at: worker for at, worker in (await driver.scheduler()).workers.items() if at not in driver.links}
    if silent and not any(map(_is_whole, found)):  # they may have the rest, so they get the whole stall limit
        await admit.try_join(driver, silent, driver.cluster.limits.stall_timeout)
        found = await _find(driver, name)
    if found:
        return found
    others = listing(info.name for info in await describe(driver)) or "none"
    raise InputError(f"The cluster has no dataset named {name!r}; it may have expired. It has: {others}.")


async def fetch(driver: Driver, name: str) -> Dataset:
    parts = max(await _existing(driver, name), key=_is_whole)
    link, part = next(iter(parts.items()))
    if (blob := await link.request(datasets.placement, part.id)) is None:
        raise InputError(f"The dataset {name!r} has just expired.")
    placement: Placement = unpack(blob)
    if gone := [worker for address, worker in placement.names.items() if address not in {x.address for x in parts}]:
        raise WorkerLost(f"Worker {', '.join(gone)} was lost with its part of the dataset {name!r}.\nPlace it again.")
    await (dataset := Dataset(driver.cluster, placement, name)).claim(driver)  # which counts as a use
    return dataset


async def drop(driver: Driver, name: str) -> None:
    await _unpublish(await _existing(driver, name))
