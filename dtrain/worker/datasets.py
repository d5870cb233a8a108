"""Requests that write, read, lease and name a worker's shards. Each takes the session that asked."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import accumulate

import numpy as np

from dtrain.core.slots import Slot
from dtrain.core.wire import Blob
from dtrain.net import dial, worker_side
from dtrain.net.channel import Channel
from dtrain.net.messages import Failure, Named, Terms
from dtrain.system.machine import OpenFile
from dtrain.worker.session import Failed, Session


async def create(session: Session, key: str) -> None:
    """Begin an empty shard, which lasts as long as the session unless another leases it."""
    session.resources.store.create(key, session)


async def locate(session: Session, key: str) -> OpenFile:
    """Return where another worker on this machine can open a shard."""
    return OpenFile.of(session.resources.store[key].file.fileno())


async def borrow(session: Session, key: str, where: OpenFile) -> bool:
    """Open another worker's shard under `key`, until the session ends. Returns False if that isn't allowed."""
    try:
        session.resources.store.create(key, session, where.open())
    except OSError:
        return False
    return True


async def append(session: Session, key: str, batches: Sequence[tuple[Slot, Blob]]) -> list[Slot]:
    """Write batches to the end of a shard, and return their slots there."""
    slots, blobs = zip(*batches, strict=True)
    first = await session.resources.store[key].append(blobs[0] if len(blobs) == 1 else np.concatenate(blobs))
    offsets = accumulate((slot.size for slot in slots), initial=first)
    return [replace(slot, shard=key, offset=offset) for slot, offset in zip(slots, offsets, strict=False)]


async def copy(session: Session, key: str, peer: str, slots: Sequence[Slot]) -> list[Slot]:
    """Copy batches from another worker to the end of a shard here."""
    copied = []
    for slot in slots:
        copied += await append(session, key, [(slot, await read(session, peer, slot, range(slot.rows)))])
    return copied


async def read(session: Session, peer: str | None, slot: Slot, rows: range) -> Blob:
    """Fetch those of a batch's rows that are in `rows`, from another worker or, for None, from this one."""
    if peer is None:
        return await session.resources.store[slot.shard].read(slot, rows)
    try:
        if peer not in session.peers:
            session.peers[peer] = session.start(_connect(session, peer))
        channel = await asyncio.shield(session.peers[peer])
        return await channel.answer(channel.request(read, None, slot, rows))
    except OSError as error:
        raise _peer_failed(peer, error) from None


async def _connect(session: Session, peer: str) -> Channel:
    async def already_installed() -> None:
        """Do nothing, since the job has a session on the peer."""

    def hear(message: Failure | None) -> None:
        session.steps += 1
        if message is not None:
            channel.close()

    terms = Terms(uuid.uuid4().hex, session.terms.stall_timeout)
    try:
        comm = await dial.dial(peer, worker_side.connection_args(session.resources.worker), terms.stall_timeout)
        channel = Channel(comm, session.resources.clock)
        session.at_end.callback(channel.close)
        await dial.enter(comm, peer, already_installed, terms=asdict(terms))
    except OSError as error:
        raise _peer_failed(peer, error) from None
    session.start(channel.run(hear))
    return channel


def _peer_failed(peer: str, error: OSError) -> Failed:
    return Failed(Failure("peer", f"it couldn't fetch rows from {peer} ({error})"))


async def use(session: Session, key: str) -> tuple[bool, bool]:
    """Keep a shard for the rest of a job. Returns whether it is here, and whether it has its Dask task."""
    return session.resources.store.lease(key, session, in_use=True), key in session.holds


async def keep(session: Session, key: str, lease: str) -> None:
    """Keep a shard between jobs, until `release` is called with the same `lease` or the session ends."""
    session.resources.store.lease(key, lease, in_use=False)
    session.leases.add(lease)


async def release(session: Session, key: str, lease: str | None = None) -> None:
    """End a lease that `keep` began or, without one, the job's own. Returns once any memory that this frees is free."""
    session.resources.store.release(lease or session, key)
    session.leases.discard(lease)
    session.on_change()
    for tidying in session.resources.reservations.tidy_spares():
        await tidying.ended.wait()


async def publish(session: Session, named: Named, placement: Blob) -> None:
    session.resources.store.publish(named, placement)


async def unpublish(session: Session, key: str) -> None:
    session.resources.store.unpublish(key)
    session.on_change()


async def published(session: Session) -> list[Named]:
    return session.resources.store.published()


async def placement(session: Session, key: str) -> Blob | None:
    """Return the description of a named dataset, or None if it has just gone."""
    return session.resources.store.placement(key)
