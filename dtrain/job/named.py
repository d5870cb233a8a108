"""Datasets that stay on the cluster under a name. The workers that hold one also hold its description."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from dtrain.core.wire import pack, unpack
from dtrain.errors import InputError, WorkerLost, listing
from dtrain.job.call import Call
from dtrain.job.dataset import Dataset, Placement
from dtrain.job.devices import join_able
from dtrain.job.link import Link
from dtrain.job.place import place
from dtrain.net.messages import Named
from dtrain.read.source import Input
from dtrain.report.facts import DatasetInfo
from dtrain.worker.session import Session


def _find(call: Call, name: str | None = None) -> dict[str, dict[Link, Named]]:
    """Each dataset's parts, by its id."""
    links = call.join_all(paused_too=True)
    found: dict[str, dict[Link, Named]] = defaultdict(dict)
    for link, held in zip(links, call.results(call.request(link, Session.listing) for link in links), strict=True):
        for part in held:
            if name in (None, part.name):
                found[part.id][link] = part
    return found


def describe(call: Call) -> list[DatasetInfo]:
    infos = []
    for parts in _find(call).values():
        oldest = max(parts.values(), key=lambda part: part.idle_seconds)
        size, left = (sum(part.size_bytes for part in parts.values()), oldest.keep_seconds - oldest.idle_seconds)
        whole = len(parts) == oldest.workers
        infos.append(DatasetInfo(oldest.name, oldest.rows, size, oldest.workers, whole, oldest.idle_seconds, left))
    return sorted(infos, key=lambda info: info.name)


def publish(call: Call, source: Input, name: str, keep_seconds: float, *, replaces: bool) -> Dataset:
    """Place data, and hand it to its workers. An older dataset of the name goes only once this one is whole."""
    if not name.strip():
        raise InputError("A dataset's name can't be empty.")
    if not replaces and any(len(parts) == next(iter(parts.values())).workers for parts in _find(call, name).values()):
        raise InputError(f"There is already a dataset named {name!r}. Drop it first, or pass replace=True (--replace).")
    placement = place(call, join_able(call), source)
    older = _find(call, name)
    placement = replace(placement, owners={})
    named, blob = (
        Named(name, placement.id, placement.profile.rows, len(placement.names), keep_seconds),
        pack(placement),
    )
    call.results(
        call.request(x, Session.publish, named, placement.shards(x.address), blob) for x in call.join(placement.names)
    )
    _drop(call, older)
    return Dataset(call.cluster, placement, None, name)


def _existing(call: Call, name: str) -> dict[str, dict[Link, Named]]:
    if found := _find(call, name):
        return found
    others = listing(info.name for info in describe(call)) or "none"
    raise InputError(f"The cluster has no dataset named {name!r}; it may have expired. It has: {others}.")


def fetch(call: Call, name: str) -> Dataset:
    for parts in _existing(call, name).values():
        link, part = next(iter(parts.items()))
        placement: Placement = unpack(call.result(call.request(link, Session.use, part.id)))
        if len(parts) == part.workers:
            return Dataset(call.cluster, placement, None, name)
    gone = [worker for address, worker in placement.names.items() if address not in {link.address for link in parts}]
    raise WorkerLost(f"Worker {', '.join(gone)} was lost with its part of the dataset {name!r}.\nPlace it again.")


def drop(call: Call, name: str) -> None:
    _drop(call, _existing(call, name))


def _drop(call: Call, datasets: dict[str, dict[Link, Named]]) -> None:
    call.results(call.request(link, Session.drop, key) for key, parts in datasets.items() for link in parts)
