"""Data that lies on the workers, ready for any number of fits."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import distributed

from dtrain.core.profile import Profile
from dtrain.core.slots import Slot
from dtrain.errors import DtrainError, InputError, listing
from dtrain.job.call import Call, Cluster
from dtrain.limits import Limits
from dtrain.worker.session import Session

if TYPE_CHECKING:
    from dtrain.read.source import Input


@dataclass(frozen=True)
class Placement:
    """Which rows lie where. Workers go by their addresses."""

    profile: Profile
    digest: int  # the same for the same input, wherever its rows lie
    slots: Mapping[str, Sequence[Slot]]
    names: Mapping[str, str]
    owners: Mapping[distributed.Future, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def rows(self, address: str) -> int:
        return sum(slot.rows for slot in self.slots.get(address, ()))

    def shards(self, address: str) -> list[str]:
        return sorted({slot.shard for slot in self.slots.get(address, ())})


class Dataset:
    """Made by `Trainer.place`. Unless it has a name, it lasts until it is released or its client goes."""

    def __init__(self, cluster: Cluster, placement: Placement, source: Input | None, name: str | None = None) -> None:
        self.name = name
        self.source = source  # for placing it again after a worker is lost
        self.cluster = cluster
        self._placement: Placement | None = placement
        self.rows = placement.profile.rows
        self.columns = list(placement.profile.columns)

    def placement(self, cluster: Cluster | None = None) -> Placement:
        if self._placement is None:
            raise InputError("The dataset has been released. Place the data again.")
        if cluster is not None and cluster.address != self.cluster.address:
            raise InputError("The dataset was placed on another cluster.")
        return self._placement

    def use(self, call: Call) -> Placement:
        placement = self.placement(call.cluster)
        links = call.join(placement.names)
        if self.name is not None:
            call.results(call.request(link, Session.use, placement.id) for link in links)
        return placement

    @property
    def rows_by_worker(self) -> dict[str, int]:
        placement = self.placement()
        return {name: placement.rows(address) for address, name in placement.names.items()}

    def move_to(self, placement: Placement) -> None:
        self.cluster.cancel(list(self.placement().owners))
        self._placement, self.name = placement, None

    def release(self) -> None:
        """Cancel the shards' futures, and wait a moment for the workers to drop them."""
        placement, self._placement, self.source = self._placement, None, None
        if placement is None or not placement.owners:
            return
        hurried = replace(self.cluster, limits=Limits(stall_timeout=1))
        with suppress(DtrainError), Call(hurried) as call:
            call.give_up(placement.owners)
            call.join(placement.names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __len__(self) -> int:
        return self.rows

    def __repr__(self) -> str:
        where = "released" if self._placement is None else f"on {len(self._placement.names)} workers"
        return f"<Dataset: {self.rows:,} rows, {len(self.columns):,} columns, {where}>"

    def _repr_html_(self) -> str:
        from dtrain.report.page import card

        shares = self.rows_by_worker.items() if self._placement else ()
        where = ", ".join(f"{rows:,} on worker {name}" for name, rows in shares) or "released"
        return card(f"Dataset {self.name or ''}", {"Rows": f"{self.rows:,}: {where}", "Columns": listing(self.columns)})
