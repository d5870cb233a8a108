"""The step of a fit that gets each rank its matrices: one set of bins for all, and nothing built twice."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash
from dask.utils import format_bytes

from dtrain.core import bins
from dtrain.core.batch import Matrix
from dtrain.core.folds import Fold
from dtrain.core.habits import FileHabits
from dtrain.core.output import describe_unseen
from dtrain.core.schema import Schema
from dtrain.core.spec import FitSpec
from dtrain.errors import InputError
from dtrain.job import admit
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.job.place import onto
from dtrain.job.placement import Placement
from dtrain.policy import memory, wording
from dtrain.policy.estimate import Estimate
from dtrain.rank import matrix
from dtrain.rank.state import Census, View
from dtrain.report.facts import WorkerShare


@dataclass(frozen=True)
class Subset:
    """A dataset, or a fold of it."""

    placement: Placement
    fold: Fold | None = None

    def count(self, link: Link) -> int:
        """Return about how many of the rows are on a worker."""
        rows, fold = self.placement.rows(link.address), self.fold
        if fold is None:
            return rows
        return round(rows * (fold.high - fold.low if fold.held_out else 1 - fold.high + fold.low))


@dataclass(frozen=True)
class Matrices:
    views: Mapping[Link, View]  # of the training rows, in rank order
    keys: Sequence[str]  # under which the ranks have the training matrix, and then each evaluation set's
    digest: str  # of the rows and features, for a checkpoint

    @property
    def links(self) -> list[Link]:
        return list(self.views)


async def build(driver: Driver, spec: FitSpec, schema: Schema, train: Subset, evals: Sequence[Subset]) -> Matrices:
    links = _choose_ranks(driver, spec, train.placement)
    train, evals = await _gathered(links, train, evals)
    links.sort(key=lambda link: train.placement.first_row(link.address))
    needs = _plan_memory(driver, spec, schema, links, train, evals)
    on_disk = [link for link in links if memory.goes_on_disk(spec, link.info, needs[link])]
    for link in on_disk:
        driver.note(wording.trains_from_disk(link.info, needs[link].peak_bytes))
    await admit.reserve(driver, links, capped=not spec.on_gpu)
    await driver.enter("matrix")
    features = replace(schema, file=FileHabits()).to_json(), spec.muted_features

    def key(rows: Subset) -> str:
        binning = (spec.binned, spec.max_bin, spec.on_gpu, sorted(link.name for link in on_disk))
        return _hash((rows.placement.id, rows.fold, features, rows is train and binning))

    def view(rows: Subset, link: Link) -> View:
        return View(rows.placement.slots.get(link.address, ()), schema, rows.fold, spec.muted_features)

    def begin(link: Link) -> asyncio.Future[tuple[dict[str, Counter[str]], Census]]:
        # The estimate can be wrong, so other fits' matrices stay only where there is ample room.
        spare_bytes, keys = link.info.room_bytes // 2 - 2 * needs[link].peak_bytes, [*map(key, [train, *evals])]
        return link.run(views[link].shards, matrix.begin, keys, views[link], spare_bytes, spec.config)

    def make(link: Link, name: str, rows: Subset) -> asyncio.Future[Any]:
        own, threads, profile = view(rows, link), spec.threads or link.info.threads, rows.placement.profile
        if rows is not train or not spec.binned:
            return link.run(own.shards, matrix.build_raw, name, own, profile.roles, rows is train, threads)
        page_cells = memory.page_cells(link.info, train.count(link), profile) if link in on_disk else 0
        return link.run(
            own.shards, matrix.build_binned, name, own, cuts, spec.max_bin, threads, page_cells, spec.on_gpu
        )

    views = {link: view(train, link) for link in links}
    answers = dict(zip(links, await asyncio.gather(*map(begin, links)), strict=True))
    counts = {link: census for link, (_, census) in answers.items() if census.rows}
    _check_counts(train, list(counts.values()))
    if len(counts) < len(links):  # a fold has left a worker no training rows, so it gets no rank
        links = list(counts)
        evals = [r if r is train else replace(r, placement=await onto(links, r.placement)) for r in evals]
    built = {link: answers[link][0] for link in links}
    is_cached = all(key(train) in own for own in built.values())
    driver.recorder.report.matrix = "on disk" if on_disk else "cached" if is_cached else "built"
    cuts = None if is_cached or not spec.binned else await _cuts(driver, spec, views, counts, train.placement)
    wanted = {key(rows): rows for rows in [train, *evals]}
    unseen = await asyncio.gather(*(make(x, n, rows) for x in links for n, rows in wanted.items() if n not in built[x]))
    unseen = [*filter(None, unseen), *(cells for own in built.values() for cells in own.values())]
    for remark in describe_unseen(sum(unseen, Counter[str]())):
        driver.note(f"In an evaluation set: {remark}")
    return Matrices({x: views[x] for x in links}, [*map(key, [train, *evals])], _digest([train, *evals], schema))


def _choose_ranks(driver: Driver, spec: FitSpec, train: Placement) -> list[Link]:
    """Return the workers that will train, in the order of their rows, since a rank's seed goes by its place."""
    links = [driver.links[address] for address in sorted(train.names, key=train.first_row)]
    links = admit.on_device(driver, links, spec.on_gpu)
    if reason := spec.single_rank_reason(train.profile.roles):
        driver.note(f"Training on one worker, because {reason} would be wrong or fail on several.")
        return memory.roomiest(links)
    return links[: spec.ranks]


async def _gathered(links: Sequence[Link], train: Subset, evals: Sequence[Subset]) -> tuple[Subset, list[Subset]]:
    """Bring all the rows to the workers that will train. An evaluation set that is `train` stays so."""
    placements = {rows.placement.id: rows.placement for rows in [train, *evals]}
    moved = {name: await onto(links, placement) for name, placement in placements.items()}
    new = {(rows.placement.id, rows.fold): Subset(moved[rows.placement.id], rows.fold) for rows in [train, *evals]}
    return new[train.placement.id, train.fold], [new[rows.placement.id, rows.fold] for rows in evals]


def _plan_memory(
    driver: Driver, spec: FitSpec, schema: Schema, links: Sequence[Link], train: Subset, evals: Sequence[Subset]
) -> dict[Link, Estimate]:
    """Estimate each rank's memory, record it, and refuse a fit that certainly can't work."""
    needs, shares = {}, list[WorkerShare]()
    driver.recorder.report.workers = shares
    for link in links:
        eval_rows = sum(rows.count(link) for rows in evals if rows is not train)
        needs[link] = need = memory.estimate_for(spec, schema, train.placement.profile, train.count(link), eval_rows)
        info, device = link.info, link.info.gpu if spec.on_gpu else None
        sizes = train.placement.rows(link.address), info.threads, info.budget_bytes, need.peak_bytes
        on_gpu = (device.total_bytes, need.gpu_peak_bytes) if device else (None, None)
        shares.append(WorkerShare(link.name, link.address, *sizes, *on_gpu))
        if need.least_bytes > info.room_bytes:
            raise wording.cannot_fit(info, train.count(link), need.least_bytes)
        if device and need.gpu_least_bytes > device.total_bytes:
            raise wording.gpu_full(info, f"can't hold the {format_bytes(need.gpu_least_bytes)} that its rows need")
    driver.at(memory_advice=memory.advice(spec, needs[links[0]]))
    return needs


def _check_counts(train: Subset, counts: Sequence[Census]) -> None:
    if not sum(census.totals[1].sum() for census in counts):
        raise InputError("There is nothing to learn from: every training row is held out, empty or of weight zero.")
    if train.fold and sum(census.rows for census in counts) == train.placement.profile.rows:
        raise InputError("No row is held out: there are too few rows or groups for this fraction or number of folds.")
    for column, cells in sum((census.unseen for census in counts), Counter[str]()).items():
        raise InputError(
            f"Column {column!r} has {cells:,} cells with a category that xgb_model wasn't trained on, and XGBoost "
            "can't add categories to a model. Train a new model, or replace those values with missing ones."
        )


async def _cuts(
    driver: Driver, spec: FitSpec, views: Mapping[Link, View], counts: Mapping[Link, Census], train: Placement
) -> Matrix:
    totals = sum(census.totals for census in counts.values())
    assert not isinstance(totals, int)
    steps = bins.steps(totals, spec.max_bin, sum(census.blocks for census in counts.values()))
    parts = await asyncio.gather(
        *(x.run(views[x].shards, matrix.summarise, views[x], steps, spec.max_bin) for x in counts)
    )
    return await driver.caller.call(
        lambda: bins.Summary.merge(parts, spec.max_bin).table(len(steps), spec.max_bin, sparse=train.profile.sparse)
    )


def _hash(facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def _digest(sets: Sequence[Subset], schema: Schema) -> str:
    """Identify a fit's rows and features. Saved checkpoints hold this, so it must stay as it is."""
    fields = ("task", "columns", "named", "categories", "coded", "dates", "left_out", "missing", "classes")
    described = {name: getattr(schema, name) for name in (*fields, "classes_dtype", "multilabel")}
    described["categories"] = {name: {"names": c.names, "dtype": c.dtype} for name, c in schema.categories.items()}
    no_file = {"columns": [], "header": True, "label": None, "na": [], "date_order": None}
    facts = (
        [(rows.placement.digest, rows.fold) for rows in sets],
        json.dumps({"format": 1, **described, "file": no_file}),
    )
    # Times that were moved to another clock make other features of the same rows.
    moved = any(
        rows.placement.profile.zones.get(n, {zone}) != {zone} for rows in sets for n, zone in schema.zones.items()
    )
    return _hash((*facts, schema.zones) if moved else facts)
