"""Getting each rank its turn and its matrices: one set of bins for all, and nothing built twice."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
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
from dtrain.core.spec import Recipe
from dtrain.errors import InputError
from dtrain.job import memory
from dtrain.job.call import Call
from dtrain.job.dataset import Placement
from dtrain.job.devices import able
from dtrain.job.link import Link
from dtrain.job.place import onto
from dtrain.policy import explain
from dtrain.policy.estimate import Estimate
from dtrain.rank import matrix
from dtrain.rank.state import Census, View
from dtrain.report.facts import WorkerShare


@dataclass(frozen=True)
class Rows:
    placement: Placement
    fold: Fold | None = None

    def view(self, link: Link, schema: Schema, muted: Sequence[int] = ()) -> View:
        return View(self.placement.slots.get(link.address, ()), schema, self.fold, muted)

    def first_row(self, link: Link) -> tuple[int, int]:
        return min((slot.start, slot.bucket or 0) for slot in self.placement.slots[link.address])

    def count(self, link: Link) -> int:
        """About how many are on a worker."""
        rows, fold = self.placement.rows(link.address), self.fold
        if fold is None:
            return rows
        return round(rows * (fold.high - fold.low if fold.held_out else 1 - fold.high + fold.low))


@dataclass(frozen=True)
class Matrices:
    views: Mapping[Link, View]  # of the training rows, in rank order
    train: str
    evals: Sequence[str]
    digest: str

    @property
    def links(self) -> list[Link]:
        return list(self.views)


def build(call: Call, recipe: Recipe, schema: Schema, train: Rows, evals: Sequence[Rows]) -> Matrices:
    links = able(call, call.join(train.placement.names), recipe.on_gpu)
    if reason := recipe.single_rank_reason(train.placement.profile.roles):
        call.recorder.note(f"Training on one worker, because {reason} would be wrong or fail on several.")
        links = [max(links, key=memory.room_bytes)]
    train, evals = _gathered(call, sorted(links, key=train.first_row), train, evals)
    links.sort(key=train.first_row)  # a rank's random numbers follow from its place, so that must follow from its rows
    needs = _plan_memory(call, recipe, schema, links, train, evals)
    on_disk = {link for link in links if _goes_on_disk(call, recipe, link, needs[link])}
    shards = {link: [key for rows in [train, *evals] for key in rows.placement.shards(link.address)] for link in links}
    call.take_turns(shards, capped=not recipe.on_gpu)
    call.enter("matrix")

    text = replace(schema, file=FileHabits()).to_json()
    muted = recipe.muted_features

    def key(rows: Rows) -> str:
        form = (
            (recipe.max_bin, recipe.on_gpu, sorted(link.name for link in on_disk))
            if rows is train and recipe.binned
            else rows is train
        )
        return xxhash.xxh3_128_hexdigest(repr((rows.placement.id, rows.fold, form, text, muted)).encode())

    views = {link: train.view(link, schema, muted) for link in links}
    keys = [key(rows) for rows in [train, *evals]]
    # The estimate can be wrong, so other fits' matrices stay only where there is ample room.
    spare = {link: memory.room_bytes(link) // 2 - 2 * needs[link].peak_bytes for link in links}
    answers = call.results(
        call.run(x, views[x].shards, matrix.begin, keys, views[x], spare[x], recipe.config) for x in links
    )
    built = {link: have for link, (have, _) in zip(links, answers, strict=True)}
    counts = {link: census for link, (_, census) in zip(links, answers, strict=True) if census.rows}
    if not sum(census.totals[1].sum() for census in counts.values()):
        raise InputError("There is nothing to learn from: every training row is held out, empty or of weight zero.")
    if train.fold and sum(census.rows for census in counts.values()) == train.placement.profile.rows:
        raise InputError("No row is held out: there are too few rows or groups for this fraction or number of folds.")
    for column, cells in sum((census.unseen for census in counts.values()), Counter[str]()).items():
        raise InputError(
            f"Column {column!r} has {cells:,} cells with a category that xgb_model wasn't trained on, and XGBoost "
            "can't add categories to a model. Train a new model, or replace those values with missing ones."
        )
    if len(counts) < len(links):  # a fold has left a worker no training rows, so it gets no rank
        links = list(counts)
        evals = [
            rows if rows is train else replace(rows, placement=onto(call, links, rows.placement)) for rows in evals
        ]

    missing = [link for link in links if key(train) not in built[link]]
    call.recorder.report.matrix = "on disk" if on_disk else "built" if missing else "cached"
    cuts = _cuts(call, recipe, views, counts, train.placement.profile.sparse) if missing and recipe.binned else None
    jobs: list[Future[Any]] = []
    for link in links:
        threads = recipe.threads or link.info.threads
        for name, rows in {key(rows): rows for rows in [train, *evals]}.items():
            view = rows.view(link, schema, muted)
            if name in built[link]:
                continue
            if rows is train and recipe.binned:
                page_cells = (
                    memory.page_cells(link, train.count(link), train.placement.profile) if link in on_disk else 0
                )
                options = (cuts, recipe.max_bin, threads, page_cells, recipe.on_gpu)
                jobs.append(call.run(link, view.shards, matrix.build_binned, name, view, *options))
            else:
                roles = rows.placement.profile.roles
                jobs.append(call.run(link, view.shards, matrix.build_raw, name, view, roles, rows is train, threads))
    unseen = [*filter(None, call.results(jobs)), *(cells for have in built.values() for cells in have.values())]
    for remark in describe_unseen(sum(unseen, Counter[str]())):
        call.recorder.note(f"In an evaluation set: {remark}")
    facts: list[Any] = [[(rows.placement.digest, rows.fold) for rows in [train, *evals]], _features_text(schema)]
    if any(
        rows.placement.profile.zones.get(n, {z}) != {z} for rows in [train, *evals] for n, z in schema.zones.items()
    ):
        facts += [schema.zones]  # some times were moved to another clock, which the rows' digest doesn't show
    digest = xxhash.xxh3_128_hexdigest(repr(tuple(facts)).encode())
    return Matrices({link: views[link] for link in links}, key(train), [key(rows) for rows in evals], digest)


def _features_text(schema: Schema) -> str:
    """Describe the features for a checkpoint's digest. Saved checkpoints hold its hash, so it must never change."""
    fields = ("task", "columns", "named", "categories", "coded", "dates", "left_out", "missing", "classes")
    described = {name: getattr(schema, name) for name in (*fields, "classes_dtype", "multilabel")}
    described["categories"] = {name: {"names": c.names, "dtype": c.dtype} for name, c in schema.categories.items()}
    no_file = {"columns": [], "header": True, "label": None, "na": [], "date_order": None}
    return json.dumps({"format": 1, **described, "file": no_file})


def _gathered(call: Call, links: Sequence[Link], train: Rows, evals: Sequence[Rows]) -> tuple[Rows, list[Rows]]:
    """Bring all the rows to the workers that will train. An evaluation set that is `train` stays so."""
    placements = {rows.placement.id: rows.placement for rows in [train, *evals]}
    moved = {name: onto(call, links, placement) for name, placement in placements.items()}
    new = replace(train, placement=moved[train.placement.id])
    return new, [
        new
        if (rows.placement.id, rows.fold) == (train.placement.id, train.fold)
        else Rows(moved[rows.placement.id], rows.fold)
        for rows in evals
    ]


def _plan_memory(
    call: Call, recipe: Recipe, schema: Schema, links: Sequence[Link], train: Rows, evals: Sequence[Rows]
) -> dict[Link, Estimate]:
    needs = {}
    for link in links:
        eval_rows = sum(rows.count(link) for rows in evals if rows is not train)
        needs[link] = memory.estimate_for(recipe, schema, train.placement.profile, train.count(link), eval_rows)
    shares = call.recorder.report.workers = []
    for link, need in needs.items():
        info, device = link.info, link.info.gpu if recipe.on_gpu else None
        sizes = train.placement.rows(link.address), info.threads, info.budget_bytes, need.peak_bytes
        on_gpu = (device.total_bytes, need.gpu_peak_bytes) if device else (None, None)
        shares.append(WorkerShare(link.name, link.address, *sizes, *on_gpu))
        if need.least_bytes > memory.room_bytes(link):
            raise explain.cannot_fit(info, train.count(link), need.least_bytes)
        if device and need.gpu_least_bytes > device.total_bytes:
            raise explain.gpu_full(info, f"can't hold the {format_bytes(need.gpu_least_bytes)} that its rows need")
    call.at(memory_advice=memory.advice(recipe, needs[links[0]]))
    return needs


def _goes_on_disk(call: Call, recipe: Recipe, link: Link, needs: Estimate) -> bool:
    room = memory.room_bytes(link)
    # Where the matrix is a small part of the need, moving it would only be slow.
    if not recipe.binned or recipe.on_gpu or needs.peak_bytes < room or needs.matrix_bytes < 0.1 * room:
        return False
    call.recorder.note(
        f"Worker {link.name} trains from its disk, which is slower: in memory the fit would need about "
        f"{format_bytes(needs.peak_bytes)}, and its budget leaves {format_bytes(room)}."
    )
    return True


def _cuts(
    call: Call, recipe: Recipe, views: Mapping[Link, View], counts: Mapping[Link, Census], sparse: bool
) -> Matrix:
    totals = sum(census.totals for census in counts.values())
    assert not isinstance(totals, int)
    steps = bins.steps(totals, recipe.max_bin, sum(census.blocks for census in counts.values()))
    parts = call.results(
        call.run(x, views[x].shards, matrix.summarise, views[x], steps, recipe.max_bin) for x in counts
    )
    return bins.Summary.merge(parts, recipe.max_bin).table(len(steps), recipe.max_bin, sparse=sparse)
