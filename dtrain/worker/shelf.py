"""The named datasets on one worker.

No Dask future owns their shards: they must outlive their client, and then expire with no client there.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from dtrain.core.wire import Blob
from dtrain.net.messages import Named
from dtrain.worker.shard import Shard


@dataclass
class Entry:
    named: Named
    shards: Collection[str]
    placement: Blob  # for the next client
    used_at: float


class Shelf:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}  # by the dataset's id

    def put(self, named: Named, shards: Collection[str], placement: Blob) -> None:
        self.entries[named.id] = Entry(named, shards, placement, time.monotonic())

    def holds(self, shard: str) -> bool:
        return any(shard in entry.shards for entry in self.entries.values())

    def touch(self, ids: Collection[str]) -> None:
        for name in self.entries.keys() & ids:
            self.entries[name].used_at = time.monotonic()

    def expire(self) -> None:
        now = time.monotonic()
        self.entries = {name: e for name, e in self.entries.items() if now - e.used_at < e.named.keep_seconds}

    def listing(self, shards: Mapping[str, Shard]) -> list[Named]:
        return [
            replace(
                entry.named,
                size_bytes=sum(shards[key].size for key in entry.shards),
                idle_seconds=time.monotonic() - entry.used_at,
            )
            for entry in self.entries.values()
        ]
