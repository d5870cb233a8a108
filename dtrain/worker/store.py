"""A worker's shards, and the leases that keep them. A shard goes when its last lease ends.

A job leases the shards that it makes or uses, a client those that it has placed, and a name those published under it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from io import FileIO

from dtrain.core.wire import Blob
from dtrain.net.messages import Named
from dtrain.system.activity import Clock
from dtrain.worker.shard import Shard

HOLD_SECONDS = 600  # that placed data keeps its worker from being retired, after each use


@dataclass
class _Entry:
    shard: Shard
    used_at: float
    maker: Hashable | None  # the holder that created it, until that one releases it
    leases: dict[Hashable, bool] = field(default_factory=dict)  # by holder, whether it is using the rows
    named: Named | None = None
    placement: Blob | None = None  # of a named dataset, for the next client


class Store:
    def __init__(self, new_shard: Callable[[FileIO | None], Shard], clock: Clock) -> None:
        self._new_shard, self._clock = new_shard, clock
        self._entries: dict[str, _Entry] = {}

    def __getitem__(self, key: str) -> Shard:
        return self._entries[key].shard

    def keys(self) -> frozenset[str]:
        return frozenset(self._entries)

    def size_bytes(self) -> int:
        return sum(entry.shard.size for entry in self._entries.values())

    def create(self, key: str, holder: Hashable, file: FileIO | None = None) -> None:
        self._entries[key] = _Entry(self._new_shard(file), self._clock.now(), holder, {holder: True})

    def lease(self, key: str, holder: Hashable, *, in_use: bool) -> bool:
        """Keep a shard until `holder` releases it. Returns False if it isn't here."""
        if (entry := self._entries.get(key)) is not None:
            entry.leases[holder] = in_use
            self._note_use(entry)
        return entry is not None

    def release(self, holder: Hashable, key: str | None = None) -> None:
        """End a holder's lease on one shard, or on all."""
        for name, entry in self._entries.items():
            if key in (None, name):
                self._note_use(entry)
                entry.leases.pop(holder, None)
                entry.maker = None if entry.maker == holder else entry.maker
        self.sweep()

    def revoke(self, maker: Hashable) -> None:
        """End every lease on the shards that `maker` has created and still holds."""
        for entry in self._entries.values():
            if entry.maker == maker:
                entry.leases.clear()

    def publish(self, named: Named, placement: Blob) -> None:
        entry = self._entries[named.id]
        entry.named, entry.placement = named, placement

    def unpublish(self, key: str) -> None:
        """Take a shard's name away. Jobs that are using it go on."""
        if key in self._entries:
            self._entries[key].named = None
            self.sweep()

    def published(self) -> list[Named]:
        now = self._clock.now()
        return [
            replace(entry.named, size_bytes=entry.shard.size, idle_seconds=now - entry.used_at)
            for entry in self._entries.values()
            if entry.named
        ]

    def placement(self, key: str) -> Blob | None:
        return self._entries[key].placement if key in self._entries else None

    def needs_worker(self, key: str) -> bool:
        """Whether Dask should count this worker as busy on account of a shard."""
        entry = self._entries.get(key)
        return entry is not None and (entry.named is not None or self._clock.now() - entry.used_at < HOLD_SECONDS)

    def sweep(self) -> None:
        """End the names that have gone unused for too long, and close the shards that nothing keeps."""
        for key, entry in list(self._entries.items()):
            self._note_use(entry)
            if entry.named and self._clock.now() - entry.used_at >= entry.named.keep_seconds:
                entry.named = None
            if not (entry.named or entry.leases):
                self._entries.pop(key).shard.close()

    def clear(self) -> None:
        while self._entries:
            self._entries.popitem()[1].shard.close()

    def _note_use(self, entry: _Entry) -> None:
        if any(entry.leases.values()):
            entry.used_at = self._clock.now()
