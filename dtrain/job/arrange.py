"""Bringing placed rows to the workers whose ranks will train on them."""

from __future__ import annotations

import asyncio
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from more_itertools import map_reduce

from dtrain.core.slots import Slot
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.job.place import Shards, Stored
from dtrain.job.placement import Placement
from dtrain.policy.balance import Balance
from dtrain.policy.teams import Team
from dtrain.worker import datasets


async def arrange(driver: Driver, teams: Sequence[Team[Link]], placement: Placement) -> Placement:
    """Return the same rows as the teams' hosts have them, for the length of the job.

    Which rows share a rank depends only on the teams' sizes, and not on where the rows lay. A host reads the shards
    of its own machine where they are, and copies the rest.
    """
    held = [(driver.links[address], slot) for address, slots in placement.slots.items() for slot in slots]
    held.sort(key=lambda pair: pair[1].order)
    balance = Balance(teams)
    lots = map_reduce(held, lambda pair: balance.choose(pair[1].rows, pair[1].bucket))
    shards, moves = Shards(), []

    async def bring(host: Link, origin: Link, slots: Sequence[Slot]) -> Stored:
        if origin is not host and origin.info.machine == host.info.machine:
            key = uuid.uuid4().hex
            if await host.request(datasets.borrow, key, await origin.request(datasets.locate, slots[0].shard)):
                return [(host, replace(slot, shard=key)) for slot in slots]
        return await shards.move((origin.address, slot, host) for slot in slots)

    for team, lot in _nearest(lots, balance.shares).items():
        by_shard = map_reduce(lot, lambda pair: (pair[0], pair[1].shard), lambda pair: pair[1])
        moves += [bring(team.host, origin, slots) for (origin, _), slots in by_shard.items()]
    stored = [pair for pairs in await asyncio.gather(*moves) for pair in pairs]
    return replace(shards.placement(placement.profile, placement.digest, stored), id=placement.id)


def _nearest(lots: Mapping[Team[Link], Stored], shares: Mapping[Team[Link], float]) -> dict[Team[Link], Stored]:
    """Swap the lots of rows between teams of equal share, so that as few as possible need to move."""
    free, given = list(shares), {}
    for meant, lot in lots.items():
        on_worker, on_machine = Counter(x for x, _ in lot), Counter(x.info.machine for x, _ in lot)
        nearness = {t: (on_machine[t.info.machine], on_worker[t.host]) for t in free if shares[t] == shares[meant]}
        free.remove(team := max(nearness, key=nearness.__getitem__))
        given[team] = lot
    return given
