"""Splits of placed data whose rows are listed one by one: those of a scikit-learn splitter, and those by time."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np

from dtrain.core.batch import Array
from dtrain.core.folds import Fold, RowSet, Split
from dtrain.core.profile import Profile
from dtrain.core.schema import positions
from dtrain.core.spec import FitSpec
from dtrain.core.wire import pack_call
from dtrain.errors import InputError
from dtrain.job import admit
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.driver import Driver, drive
from dtrain.job.link import Link
from dtrain.net.messages import Share
from dtrain.policy.estimate import IDLE_RANK_BYTES
from dtrain.rank import column as in_rank
from dtrain.worker.session import Session

_BATCH_COPIES = 4  # what reading a batch may take, as a multiple of its stored size


def by_splitter(cluster: Cluster, splitter: Any, features: Any, label: Any, groups: Any, data: Dataset) -> list[Split]:
    """Ask a scikit-learn splitter for its splits. Labels and groups that aren't in memory are fetched for it."""

    def in_memory(value: Any) -> bool:
        return hasattr(value, "shape") and not dask.is_dask_collection(value)

    def column(role: str, given: Any) -> Any:
        if in_memory(given) or isinstance(given, list):
            return given
        return _fetch_role(cluster, data, role)

    table = features if in_memory(features) else np.empty((data.rows, 0))
    label, groups = column("label", label), column("group", groups)
    try:
        splits = [
            Split(RowSet.of(train, data.rows), RowSet.of(test, data.rows))
            for train, test in (splitter.split(table, label, groups) if hasattr(splitter, "split") else splitter)
        ]
    except (ValueError, IndexError, TypeError) as error:
        raise InputError(f"The rows can't be split by folds, a {type(splitter).__name__}: {error}") from error
    if not splits:
        raise InputError("folds gave no split. Pass a number, a splitter, or pairs of training and test rows.")
    return splits


def by_time(cluster: Cluster, name: str, shares: Sequence[float], data: Dataset) -> list[Split]:
    """Cut the rows in order of time, after each of `shares`. A split trains before its cut, and tests up to the next.

    Rows with the same time stay on one side of a cut.
    """

    def position(profile: Profile) -> int:
        (found,) = positions([name], profile.columns, "the data's features")
        if profile.sparse or profile.columns[found] not in profile.dates | profile.numeric:
            raise InputError(f"The time column {name!r} must hold dates or numbers.")
        return found

    times = _fetch(cluster, data, position)
    assert times is not None
    if missing := int(np.isnan(times).sum()):
        raise InputError(f"The time column {name!r} is empty in {missing:,} rows. Fill them in, or leave them out.")
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) <= len(shares):
        raise InputError(
            f"The time column {name!r} has {len(distinct):,} distinct values, and this split needs {len(shares) + 1}."
        )
    wanted = np.searchsorted(np.cumsum(counts), np.round(np.multiply(shares, len(times))), side="right")
    steps = np.arange(len(shares))  # each part gets at least one distinct time
    cuts = distinct[np.maximum.accumulate(wanted - steps).clip(1, len(distinct) - len(shares)) + steps]
    return [
        Split(RowSet.where(times < cut), RowSet.where((cut <= times) & (times < end)))
        for cut, end in zip(cuts, [*cuts[1:], np.inf], strict=True)
    ]


def with_stopping_rows(cluster: Cluster, spec: FitSpec, data: Dataset, splits: Sequence[Split]) -> list[Split]:
    """Keep `spec.stopping_share` of each split's training rows back, in whole groups, to decide early stopping."""
    groups = _fetch_role(cluster, data, "group")
    labels = _fetch_role(cluster, data, "label") if spec.stratified and spec.task == "classify" else None

    def keep_back(split: Split) -> Split:
        rows = np.flatnonzero(is_training := split.train.has(np.arange(data.rows)))
        label, group = (None if column is None else column[rows] for column in (labels, groups))
        distinct = () if group is None else tuple(np.unique(group).tolist())
        least = 1.001 / (len(distinct) or len(rows) / (1 if label is None else len(np.unique(label))))  # never none
        rule = Fold(0, min(max(spec.stopping_share, least), 1), True, True, abs(spec.seed), distinct)
        is_training[kept := rows[rule.rows(0, len(rows), label, group)]] = False
        return Split(RowSet.where(is_training), split.test, RowSet.of(kept, data.rows))

    return [keep_back(split) for split in splits]


def _fetch_role(cluster: Cluster, data: Dataset, role: str) -> Array | None:
    return _fetch(cluster, data, lambda profile: role if role in profile.roles else None)


def _fetch(cluster: Cluster, data: Dataset, choose: Callable[[Profile], str | int | None]) -> Array | None:
    """Return one column of placed data in row order: the role, or the feature's position, that `choose` gives."""

    async def fetch(driver: Driver) -> Array | None:
        placement = await data.claim(driver)
        if (column := choose(placement.profile)) is None:
            return None
        labels = placement.profile.labels
        names = labels.tolist() if labels is not None and labels.dtype == object else []

        async def read(link: Link) -> list[tuple[Array, Array]]:
            slots = placement.slots[link.address]
            share = Share(IDLE_RANK_BYTES + _BATCH_COPIES * max(slot.size for slot in slots), 1, capped=False)
            link.request(Session.prepare_to_score, pack_call(f"{in_rank.__name__}:begin"), share)
            return [await link.run([slot.shard], in_rank.read, slot, column, names) for slot in slots]

        admit.keep_only(driver, list(placement.names))
        await driver.enter("predict", 1)
        by_worker = await asyncio.gather(*(read(driver.links[address]) for address in placement.names))
        rows, values = map(np.concatenate, zip(*(part for parts in by_worker for part in parts), strict=True))
        ordered: Array = np.empty_like(values)
        ordered[rows] = values
        return ordered

    return drive(cluster, fetch, "predict")
