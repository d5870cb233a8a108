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
from dtrain.job.arrange import arrange
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.job.placement import Placement
from dtrain.job.staffing import Staffing
from dtrain.net.messages import Share
from dtrain.policy import memory, wording
from dtrain.policy.estimate import Estimate, estimate
from dtrain.policy.teams import Team
from dtrain.rank import matrix
from dtrain.rank.state import Census, View
from dtrain.report.facts import WorkerShare


@dataclass(frozen=True)
class Subset:
    """A dataset, or a fold of it."""

    placement: Placement
    fold: Fold | None = None

    def count(self, link: Link | None = None) -> int:
        """Return about how many rows there are, in all or on one worker."""
        rows = self.placement.rows(link.address) if link else self.placement.profile.rows
        return rows if self.fold is None else round(rows * self.fold.share)


@dataclass(frozen=True)
class Matrices:
    views: Mapping[Link, View]  # of the training rows, in rank order
    keys: Mapping[Link, Sequence[str]]  # under which a rank has the training matrix, and then each evaluation set's
    threads: Mapping[Link, int]  # the most that each rank may get
    digest: str  # of the rows and features, for a checkpoint

    @property
    def links(self) -> list[Link]:
        return list(self.views)


async def build(
    driver: Driver, spec: FitSpec, schema: Schema, staffing: Staffing, train: Subset, evals: Sequence[Subset]
) -> Matrices:
    eval_rows = sum(rows.count() for rows in evals if rows != train)
    chosen = staffing.choose(driver, spec, schema, train.placement, train.count(), eval_rows)
    train, evals = await _arranged(driver, chosen, train, evals)
    chosen = [team for team in chosen if team.host.address in train.placement.slots]
    # A rank's seed goes by its place, so the ranks stand in the order of their rows.
    teams = {team.host: team for team in sorted(chosen, key=lambda team: train.placement.first_row(team.host.address))}
    links, threads = list(teams), {link: team.threads(spec.threads) for link, team in teams.items()}
    if spec.is_linear and not spec.threads:
        threads = dict.fromkeys(links, 1)  # its model would differ from run to run
    admit.keep_only(driver, [member.address for team in chosen for member in team.members])
    needs = _plan_memory(driver, spec, schema, teams, threads, train, evals)
    on_disk = [link for link in links if memory.goes_on_disk(spec, teams[link].info, needs[link])]
    for link in on_disk:
        driver.note(wording.trains_from_disk(teams[link].info, needs[link].peak_bytes))
    shares: dict[Link, Share] = {}
    for link, team in teams.items():
        for_rank = Share(0, threads[link], capped=not spec.on_gpu, shards=frozenset([train.placement.id]))
        shares |= team.shares(None if staffing.takes_all_memory or spec.on_gpu else needs[link].peak_bytes, for_rank)
    await admit.reserve(driver, shares)
    await driver.enter("matrix")
    features = replace(schema, file=FileHabits()).to_json(), spec.muted_features

    def view(rows: Subset, link: Link) -> View:
        return View(
            rows.placement.id, rows.placement.slots.get(link.address, ()), schema, rows.fold, spec.muted_features
        )

    def key(rows: Subset, link: Link) -> str:
        binning = rows is train and (spec.binned, spec.max_bin, spec.on_gpu, link in on_disk)
        batches = sorted(slot.order for slot in view(rows, link).slots)
        return _hash((rows.placement.id, batches, rows.fold, features, binning))

    def keys(link: Link) -> list[str]:
        return [key(rows, link) for rows in [train, *evals]]

    def begin(link: Link) -> asyncio.Future[tuple[dict[str, Counter[str]], Census]]:
        # The estimate can be wrong, so other fits' matrices stay only where there is ample room.
        spare_bytes = link.info.room_bytes // (2 + 2 * len(link.info.queue)) - 2 * needs[link].peak_bytes
        return link.run(views[link].shards, matrix.begin, keys(link), views[link], spare_bytes, spec.config)

    def make(link: Link, name: str, rows: Subset) -> asyncio.Future[Any]:
        own, profile = view(rows, link), rows.placement.profile
        if rows is not train or not spec.binned:
            return link.run(own.shards, matrix.build_raw, name, own, profile.roles, rows is train, threads[link])
        page_cells = memory.page_cells(teams[link].info, train.count(link), profile) if link in on_disk else 0
        return link.run(
            own.shards, matrix.build_binned, name, own, cuts, spec.max_bin, threads[link], page_cells, spec.on_gpu
        )

    views = {link: view(train, link) for link in links}
    answers = dict(zip(links, await asyncio.gather(*map(begin, links)), strict=True))
    counts = {link: census for link, (_, census) in answers.items() if census.rows}
    _check_counts(train, list(counts.values()))
    if len(counts) < len(links):  # a fold has left a worker no training rows, so it gets no rank
        links = list(counts)
        rest = [teams[link] for link in links]
        evals = [r if r is train else replace(r, placement=await arrange(driver, rest, r.placement)) for r in evals]
    built = {link: answers[link][0] for link in links}
    is_cached = all(key(train, link) in own for link, own in built.items())
    driver.recorder.report.matrix = "on disk" if on_disk else "cached" if is_cached else "built"
    cuts = None if is_cached or not spec.binned else await _cuts(driver, spec, views, counts, train.placement)
    wanted = {(link, key(rows, link)): rows for link in links for rows in [train, *evals]}
    unseen = await asyncio.gather(*(make(x, n, rows) for (x, n), rows in wanted.items() if n not in built[x]))
    unseen = [*filter(None, unseen), *(cells for own in built.values() for cells in own.values())]
    for remark in describe_unseen(sum(unseen, Counter[str]())):
        driver.note(f"In an evaluation set: {remark}")
    return Matrices(
        {x: views[x] for x in links}, {x: keys(x) for x in links}, threads, _digest([train, *evals], schema)
    )


async def _arranged(
    driver: Driver, teams: Sequence[Team[Link]], train: Subset, evals: Sequence[Subset]
) -> tuple[Subset, list[Subset]]:
    """Bring all the rows to the workers that will train. An evaluation set that is `train` stays so."""
    moved = {train.placement.id: (training := await arrange(driver, teams, train.placement))}
    with_rows = [team for team in teams if team.host.address in training.slots]
    for placement in (rows.placement for rows in evals if rows.placement.id not in moved):
        moved[placement.id] = await arrange(driver, with_rows, placement)
    new = {(rows.placement.id, rows.fold): Subset(moved[rows.placement.id], rows.fold) for rows in [train, *evals]}
    return new[train.placement.id, train.fold], [new[rows.placement.id, rows.fold] for rows in evals]


def _plan_memory(
    driver: Driver,
    spec: FitSpec,
    schema: Schema,
    teams: Mapping[Link, Team[Link]],
    threads: Mapping[Link, int],
    train: Subset,
    evals: Sequence[Subset],
) -> dict[Link, Estimate]:
    """Estimate each rank's memory, record it, and refuse a fit that certainly can't work."""
    needs, shares = {}, list[WorkerShare]()
    driver.recorder.report.workers = shares
    for link, team in teams.items():
        eval_rows = sum(rows.count(link) for rows in evals if rows is not train)
        needs[link] = need = estimate(
            memory.load_for(spec, schema, train.placement.profile, train.count(link), eval_rows)
        )
        info, device = team.info, link.info.gpu if spec.on_gpu else None
        sizes = train.placement.rows(link.address), threads[link], info.budget_bytes, need.peak_bytes
        on_gpu = device.total_bytes if device else None, need.gpu_peak_bytes if device else None
        shares.append(
            WorkerShare(link.name, link.address, *sizes, *on_gpu, merged_with=[x.name for x in team.members[1:]])
        )
        if need.least_bytes > info.room_bytes:
            raise wording.cannot_fit(info, train.count(link), need.least_bytes, memory.advice(spec, need))
        if device and need.gpu_least_bytes > device.total_bytes:
            raise wording.gpu_full(info, f"can't hold the {format_bytes(need.gpu_least_bytes)} that its rows need")
    driver.at(memory_advice=memory.advice(spec, next(iter(needs.values()))))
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
