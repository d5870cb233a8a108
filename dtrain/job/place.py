"""Getting rows into shards, spread over the workers by what each can take."""

from __future__ import annotations

import asyncio
import uuid
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import xxhash
from dask.utils import format_bytes
from more_itertools import map_reduce

from dtrain.core.batch import standard_spans
from dtrain.core.profile import Profile
from dtrain.core.schema import Schema
from dtrain.core.slots import Slot, cut
from dtrain.core.wire import Blob
from dtrain.errors import InputError
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.job.pipeline import Pipeline
from dtrain.job.placement import Placement
from dtrain.job.reading import read_ahead
from dtrain.job.tasks import Tasks
from dtrain.policy import wording
from dtrain.policy.teams import Team, TeamBalance, teams_of
from dtrain.read.collections import StreamedCollections
from dtrain.read.encode import Encoder, Stream
from dtrain.read.source import OnWorkers, Source, describe
from dtrain.worker import datasets, partitions
from dtrain.worker.session import Session

_MOST_UNDER_WAY = 6

Check = Callable[[Profile], None]
Stored = list[tuple[Link, Slot]]


class Shards:
    """The shards of one new dataset. They all have one key, and each is created when it is first needed."""

    def __init__(self, teams: Sequence[Team[Link]] = ()) -> None:
        """The first of a team's shards also has its host start a rank, which is then ready when the rows are."""
        self.key = uuid.uuid4().hex
        self._created: set[Link] = set()
        self._cold = list(teams)

    def on(self, link: Link) -> str:
        if link not in self._created:
            self._created.add(link)
            link.request(datasets.create, self.key)
            for team in [team for team in self._cold if link in team.members]:
                self._cold.remove(team)
                team.host.request(Session.warm_up)
        return self.key

    async def move(self, moves: Iterable[tuple[str, Slot, Link]]) -> Stored:
        """Bring each slot from the worker at an address to another. One that is there already stays as it is."""
        stored, copies = [], []
        for (origin, link), slots in map_reduce(moves, lambda move: move[::2], lambda move: move[1]).items():
            if origin == link.address:
                stored += [(link, slot) for slot in slots]
            else:
                copies.append((link, link.request(datasets.copy, self.on(link), origin, slots)))
        return stored + [(link, slot) for link, copy in copies for slot in await copy]

    def placement(self, profile: Profile, digest: int, stored: Stored) -> Placement:
        slots = dict(map_reduce(stored, lambda pair: pair[0].address, lambda pair: pair[1]))
        return Placement(self.key, profile, digest, slots, {link.address: link.name for link, _ in stored})


async def place(
    driver: Driver,
    links: Sequence[Link],
    source: Source,
    schema: Schema | None = None,
    check: Check = lambda profile: profile.check_labels(None),
    *,
    merged: bool = True,
) -> Placement:
    """Put an input on these workers for the length of the job. `check` sees the profile grow, and may refuse early.

    The rows lie as a rank for each machine would have them or, unless `merged`, a rank for each worker.
    """
    await driver.enter("place", 1)
    teams = teams_of(links, merged=merged and not driver.cluster.on_gpu)
    shards, report = Shards(teams), driver.recorder.report
    report.data = report.data or describe(source)  # the first input is the job's main one
    part_rows: list[int] = []
    if isinstance(source, OnWorkers):
        profile, as_read = await _stage(
            driver, links, staging := Shards(teams), source, schema, check, part_rows.append
        )
        stored = await _cut_again(teams, shards, profile, as_read) if profile.rows else []
        await asyncio.gather(*(link.request(datasets.release, staging.key) for link in links))
    else:
        if isinstance(source, StreamedCollections):
            source.on_part = lambda part: part_rows.append(part.shape[0])
        profile, as_read = await _send(driver, teams, shards, source, schema, check)
        stored = as_read
    if not profile.rows:
        raise InputError("The data has no rows." if schema is None else "An evaluation set or the data has no rows.")
    report.rows = report.rows or profile.rows
    digests = sorted((*slot.order, slot.digest) for _, slot in as_read)
    placement = shards.placement(profile, xxhash.xxh3_64_intdigest(repr(digests).encode()), stored)
    return replace(placement, part_rows=part_rows)


async def _send(
    driver: Driver, teams: Sequence[Team[Link]], shards: Shards, source: Stream, schema: Schema | None, check: Check
) -> tuple[Profile, Stored]:
    """Read rows in this process, and send each batch straight to its worker."""
    balance, encoder, sizes = TeamBalance(teams), Encoder(schema, source.missing), Counter[Link]()
    if source.shape is not None:
        for link, share in balance.shares.items():
            _check_disk(link, int(share * source.shape[0] * source.shape[1] * 4))

    def read() -> Iterator[list[tuple[Slot, Blob]]]:
        for parts in cut(source.pieces(encoder)):
            check(encoder.profile)
            yield parts

    appending, homes, slots = Pipeline[list[Slot]](min(len(balance.shares) + 1, _MOST_UNDER_WAY)), [], []
    async for parts in read_ahead(driver, read()):
        for link, own in map_reduce(parts, lambda part: balance.choose(part[0].rows, part[0].bucket)).items():
            sizes[link] += sum(slot.size for slot, _ in own)
            _check_disk(link, sizes[link])
            homes.append(link)
            slots += await appending.add(link.request(datasets.append, shards.on(link), own))
        driver.advance(source.progress, f"{encoder.profile.rows:,} rows")
    return encoder.profile, _paired(homes, slots + await appending.finish())


def _paired(homes: Sequence[Link], slots: Sequence[Sequence[Slot]]) -> Stored:
    return [(link, slot) for link, own in zip(homes, slots, strict=True) for slot in own]


def _check_disk(link: Link, size: int) -> None:
    if size > (free := link.info.scratch_free_bytes):
        raise wording.disk_full(
            link.info, f"has {format_bytes(free)} free, but its rows need {format_bytes(size)} or more"
        )


async def _stage(
    driver: Driver,
    links: Sequence[Link],
    shards: Shards,
    source: OnWorkers,
    schema: Schema | None,
    check: Check,
    on_rows: Callable[[int], None],
) -> tuple[Profile, Stored]:
    """Have Dask tasks append each partition or file to a shard on whichever worker computes it."""
    tasks = await Tasks.prepare(driver, links, source)
    homes = {link.address: link for link in links}
    futures = await tasks.submit(
        {
            x: partial(
                partitions.stage, tasks.open_source, partial(Encoder, schema, source.missing), shards.on(x), x.address
            )
            for x in links
        }
    )
    profile, stored = Profile(notes=set(tasks.notes)), []
    async for number, staged in tasks.results(futures):
        stored += [(homes[staged.worker], replace(slot, start=slot.start + profile.rows)) for slot in staged.slots]
        await driver.caller.call(profile.add, staged.profile, f"partition {number}")
        check(profile)
        on_rows(staged.profile.rows)
    tasks.release()
    return profile, stored


async def _cut_again(teams: Sequence[Team[Link]], shards: Shards, profile: Profile, staged: Stored) -> Stored:
    """Turn partitions into the batches that the same rows would make in one table, on the same workers.

    Bins, folds and sampling all go by batches, so none of them then depends on the partitions or on where they lay.
    """
    starts = [slot.start for _, slot in staged]
    spans = list(standard_spans(profile.rows, profile.width, sparse=profile.sparse))
    by_group = "group" in profile.roles and len(spans) > 1
    balance = TeamBalance(teams)
    assembling, homes, slots = Pipeline[list[Slot]](2 * len(balance.shares)), [], []
    for span in spans:
        homes.append(link := balance.choose(len(span)))
        needed = staged[bisect_right(starts, span.start) - 1 : bisect_left(starts, span.stop)]
        where = [(None if home is link else home.address, slot) for home, slot in needed]
        slots += await assembling.add(
            link.request(partitions.assemble, shards.on(link), span, where, profile.names, profile.ids, by_group)
        )
    balance = TeamBalance(teams)  # anew, for buckets of query groups, whose sizes are only now known
    assembled = _paired(homes, slots + await assembling.finish())
    return await shards.move((link.address, slot, balance.choose(slot.rows, slot.bucket)) for link, slot in assembled)
