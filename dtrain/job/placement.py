"""Which of a dataset's rows lie on which worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dtrain.core.profile import Profile
from dtrain.core.slots import Slot


@dataclass(frozen=True)
class Placement:
    id: str  # also the key of its shard on each worker
    profile: Profile
    digest: int  # the same for the same input, wherever its rows lie
    slots: Mapping[str, Sequence[Slot]]  # by the worker's address
    names: Mapping[str, str]  # of the workers, by address
    part_rows: Sequence[int] = ()  # of each partition, if the rows came in partitions

    def rows(self, address: str) -> int:
        return sum(slot.rows for slot in self.slots.get(address, ()))

    def count_units(self) -> int:
        """Return how many batches, or buckets of query groups, there are. No more ranks than that can have rows."""
        return len({slot.start if slot.bucket is None else slot.bucket for own in self.slots.values() for slot in own})

    def first_row(self, address: str) -> tuple[int, int]:
        """Return the place in the dataset at which a worker's rows begin, for putting the workers in order."""
        return min(slot.order for slot in self.slots[address])

    def shards(self, address: str) -> list[str]:
        """Return the keys of the shards that a worker's rows are in. Rows that were brought to it have their own."""
        return sorted({slot.shard for slot in self.slots.get(address, ())})
