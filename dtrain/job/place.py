"""Getting rows into shards, spread over the workers by what each can take."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import distributed
import xxhash
from dask.utils import format_bytes

from dtrain.core.batch import standard_spans
from dtrain.core.profile import Profile
from dtrain.core.schema import Schema
from dtrain.core.slots import Slot, cut
from dtrain.core.wire import Blob
from dtrain.errors import InputError
from dtrain.job.call import Call
from dtrain.job.dataset import Dataset, Placement
from dtrain.job.devices import join_able
from dtrain.job.link import Link
from dtrain.job.tasks import Work
from dtrain.policy import explain
from dtrain.read.collections import Partitions
from dtrain.read.encode import Encoder, Source
from dtrain.read.source import Input, WorkerFiles
from dtrain.worker import partitions
from dtrain.worker.session import Session

_MOST_IN_FLIGHT = 6


class Balance:
    """Gives each worker rows in proportion to its threads or its memory, whichever is scarcer.

    Which rows end up together depends only on the workers' sizes. Their order, which follows the load, only
    says which of two equal workers gets which rows. So a seed gives the same model however busy the cluster is.
    """

    def __init__(self, links: Sequence[Link]) -> None:
        threads = max(link.info.threads for link in links)
        memory = max(link.info.budget_bytes for link in links)
        capacity = {link: min(link.info.threads / threads, link.info.budget_bytes / memory) for link in links}
        total = math.fsum(capacity.values())
        self.shares = {link: capacity[link] / total for link in sorted(links, key=lambda link: -capacity[link])}
        self._loads: Counter[Link] = Counter()
        self._homes: dict[int, Link] = {}

    def choose(self, rows: int, bucket: int | None = None) -> Link:
        """Pick the worker for the next rows. A bucket always goes to the same one."""
        if bucket in self._homes:
            link = self._homes[bucket]
        else:
            link = min(self.shares, key=lambda link: (self._loads[link] + rows) / self.shares[link])
        if bucket is not None:
            self._homes[bucket] = link
        self._loads[link] += rows
        return link


class Shards:
    """The shards of one new dataset, each opened when it is first needed."""

    def __init__(self, call: Call, *, warm_up: bool) -> None:
        self._call, self._warm_up = call, warm_up
        self.owners: dict[Link, distributed.Future] = {}

    def key(self, link: Link) -> str:
        if link not in self.owners:
            self.owners[link] = self._call.open_shard(link, warm_up=self._warm_up)
        return str(self.owners[link].key)

    def move(self, moves: Mapping[tuple[str, Link], Sequence[Slot]]) -> dict[Link, list[Slot]]:
        """Copy slots from one worker, given by its address, straight to another."""
        slots: dict[Link, list[Slot]] = defaultdict(list)
        pulls = []
        for (origin, link), moved in moves.items():
            if origin == link.address:
                slots[link] += moved
                continue
            for at in range(0, len(moved), 8):  # a few at a time, so that progress shows
                some = moved[at : at + 8]
                pulls.append((link, some, self._call.request(link, Session.pull, self.key(link), origin, some)))
        for link, some, pull in pulls:
            offsets = self._call.result(pull)
            slots[link] += [replace(s, shard=self.key(link), offset=at) for s, at in zip(some, offsets, strict=True)]
        return slots

    def placement(self, profile: Profile, slots: Mapping[Link, Sequence[Slot]], digest: int) -> Placement:
        return Placement(
            profile,
            digest,
            {link.address: held for link, held in slots.items() if held},
            {link.address: link.name for link, held in slots.items() if held},
            {owner: link.address for link, owner in self.owners.items()},
        )


def place(
    call: Call,
    links: Sequence[Link],
    source: Input,
    schema: Schema | None = None,
    check: Callable[[Profile], None] = lambda profile: profile.check_labels(None),
) -> Placement:
    """Put an input on these workers. `check` sees the profile as it grows, and may refuse early."""
    call.enter("place", 1)
    shards = Shards(call, warm_up=True)
    staging = Shards(call, warm_up=True) if isinstance(source, Partitions | WorkerFiles) else shards
    if isinstance(source, Partitions | WorkerFiles):
        profile, slots = _stage(call, links, staging, source, schema, check)
    else:
        profile, slots = _send(call, links, shards, source, schema, check)
    if not profile.rows:
        raise InputError("The data has no rows." if schema is None else "An evaluation set or the data has no rows.")
    facts = sorted((slot.start, slot.bucket or 0, slot.digest) for held in slots.values() for slot in held)
    if staging is not shards:
        slots = _cut_again(call, links, shards, profile, slots)
        call.cluster.cancel(list(staging.owners.values()))
    return shards.placement(profile, slots, xxhash.xxh3_64_intdigest(repr(facts).encode()))


def place_and_keep(call: Call, source: Input) -> Dataset:
    """Place data that is to outlast the call."""
    placement = place(call, join_able(call), source)
    call.keep(placement.owners)
    return Dataset(call.cluster, placement, source)


def _send(
    call: Call,
    links: Sequence[Link],
    shards: Shards,
    source: Source,
    schema: Schema | None,
    check: Callable[[Profile], None],
) -> tuple[Profile, dict[Link, list[Slot]]]:
    balance, encoder = Balance(links), Encoder(schema)
    for link, share in balance.shares.items() if source.shape else ():
        assert source.shape is not None
        _check_disk(link, int(share * source.shape[0] * source.shape[1] * 4))

    def read() -> Iterator[list[tuple[Slot, Blob]]]:
        for item in cut(source.pieces(encoder)):
            check(encoder.profile)
            yield item

    slots: dict[Link, list[Slot]] = defaultdict(list)
    sizes: Counter[Link] = Counter()
    in_flight: deque[Future[int]] = deque()
    for items in call.stream(read(), "its input to be read"):
        blobs: dict[Link, list[Blob]] = defaultdict(list)
        for slot, blob in items:
            link = balance.choose(slot.rows, slot.bucket)
            # Only this call appends to the shard, and in order, so the offset is known.
            slots[link].append(replace(slot, shard=shards.key(link), offset=sizes[link]))
            sizes[link] += slot.size
            blobs[link].append(blob)
        for link, parts in blobs.items():
            _check_disk(link, sizes[link])
            in_flight.append(call.request(link, Session.append, shards.key(link), *parts))
            if len(in_flight) > min(len(links) + 1, _MOST_IN_FLIGHT):
                call.result(in_flight.popleft())
        call.recorder.display.advance(source.progress, f"{encoder.profile.rows:,} rows")
    call.results(in_flight)
    return encoder.profile, slots


def _check_disk(link: Link, size: int) -> None:
    if size > (free := link.info.scratch_free_bytes):
        raise explain.disk_full(
            link.info, f"has {format_bytes(free)} free, but its rows need {format_bytes(size)} or more"
        )


def _stage(
    call: Call,
    links: Sequence[Link],
    shards: Shards,
    source: Partitions | WorkerFiles,
    schema: Schema | None,
    check: Callable[[Profile], None],
) -> tuple[Profile, dict[Link, list[Slot]]]:
    work = Work(call, links, source)
    homes = {shards.key(link): link for link in links}
    futures = work.submit(
        {link: partial(partitions.stage, work.open_source, schema, key) for key, link in homes.items()}
    )
    profile = Profile(notes=set(work.notes))
    slots: dict[Link, list[Slot]] = defaultdict(list)
    for number, staged in enumerate(work.results(futures)):
        slots[homes[staged.shard]] += [replace(slot, start=slot.start + profile.rows) for slot in staged.slots]
        profile.add(staged.profile, f"partition {number}")
        check(profile)
    call.cluster.cancel(futures)
    return profile, slots


def _cut_again(
    call: Call, links: Sequence[Link], shards: Shards, profile: Profile, staged: Mapping[Link, Sequence[Slot]]
) -> dict[Link, list[Slot]]:
    """Turn partitions into the batches that the same rows would make in one table, on the same workers.

    Bins, folds and sampling all go by batches, so none of them then depends on the partitions or on where they lay.
    """
    pieces = sorted(((link, slot) for link, held in staged.items() for slot in held), key=lambda pair: pair[1].start)
    starts = [slot.start for _, slot in pieces]
    spans = list(standard_spans(profile.rows, profile.width, sparse=profile.sparse))
    by_group = "group" in profile.roles and len(spans) > 1
    balance, requests = Balance(links), []
    for span in spans:
        link = balance.choose(len(span))
        needed = pieces[bisect_right(starts, span.start) - 1 : bisect_left(starts, span.stop)]
        where = [(None if home is link else home.address, slot) for home, slot in needed]
        arguments = shards.key(link), span, where, profile.names, by_group
        requests.append((link, call.request(link, partitions.assemble, *arguments)))
        if len(requests) > 2 * len(links):  # so that a worker holds few batches in memory at once
            call.result(requests[-2 * len(links) - 1][1])
    balance = Balance(links)
    moves: dict[tuple[str, Link], list[Slot]] = defaultdict(list)
    for link, request in requests:
        for slot in call.result(request):
            moves[link.address, balance.choose(slot.rows, slot.bucket)].append(slot)
    return shards.move(moves)


def onto(call: Call, links: Sequence[Link], placement: Placement) -> Placement:
    """The same rows, all on these workers. What lay elsewhere is copied for the length of the call."""
    addresses = {link.address: link for link in links}
    if placement.slots.keys() <= addresses.keys():
        return placement
    balance, shards = Balance(links), Shards(call, warm_up=False)
    moves: dict[tuple[str, Link], list[Slot]] = defaultdict(list)
    for address, slots in placement.slots.items():
        for slot in slots:
            moves[address, addresses.get(address) or balance.choose(slot.rows, slot.bucket)].append(slot)
    return shards.placement(placement.profile, shards.move(moves), placement.digest)
