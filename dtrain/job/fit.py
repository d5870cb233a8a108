"""One fit, from its inputs to its model: place, reserve, build the matrices, boost, and try again after a loss."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dtrain.core.checkpoint import Checkpoint, History, Progress
from dtrain.core.inputs import save_input_columns
from dtrain.core.model import Model
from dtrain.core.profile import Profile
from dtrain.core.schema import Schema
from dtrain.core.spec import FitSpec
from dtrain.errors import DtrainError, FitStalled, InputError, OutOfMemory, WorkerLost
from dtrain.job import admit
from dtrain.job.boost import Boosting, Follower
from dtrain.job.build import Subset, build
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset, source_changed
from dtrain.job.driver import Driver, drive
from dtrain.job.lease import Lease
from dtrain.job.link import Link
from dtrain.job.observers import announce
from dtrain.job.place import place
from dtrain.job.placement import Placement
from dtrain.job.record import checked_name
from dtrain.job.staffing import Staffing
from dtrain.policy import memory
from dtrain.policy.balance import Balance
from dtrain.policy.teams import teams_of
from dtrain.read.source import Source
from dtrain.read.tables import Tables
from dtrain.report.facts import Recovery, jsonable
from dtrain.report.recorder import Recorder
from dtrain.report.records import FitReport
from dtrain.system.atomic import check_writable

Data: TypeAlias = Source | Dataset


@dataclass(frozen=True)
class Fitted:
    model: Model
    history: History
    report: FitReport


def fit(
    cluster: Cluster,
    spec: FitSpec,
    data: Data,
    evals: Sequence[Data] = (),
    follower: Follower | None = None,
    resume: Checkpoint | str | os.PathLike[str] | None = None,
    recorder: Recorder | None = None,
    *,
    announced: bool = True,
) -> Fitted:
    """Train a model. An evaluation set that is `data` itself isn't placed again. Any error carries the checkpoint.

    Unless it is `announced`, the fit is only a part of something else, and observers aren't told of it.
    """
    follower, recorder, job = follower or Follower(), recorder or Recorder(), None
    try:
        job = prepare(cluster, spec, data, evals, follower, resume, recorder)
        progress, schema = drive(cluster, job.attempt, "fit", follower.display, recorder, job.recover)
        assert progress is not None
        model = Model.trained(progress.load_booster(), schema)
        save_input_columns(model, () if spec.native else job.offered_columns)
        model.booster.set_param({"nthread": spec.threads or 0})
        best = model.booster.attr("best_iteration")
        recorder.report.best_round, recorder.report.importance = None if best is None else int(best), model.importance()
    except BaseException as error:
        recorder.finish(error)
        vars(error)["checkpoint"] = job and job.boosting.checkpoint
        if job is not None:
            job.release_rows()
        if announced:
            announce(recorder.report)
        raise
    futures.wait(job.release_rows())
    report = recorder.finish(None)
    if announced:
        announce(report, model)
    return Fitted(model, progress.history, report)


def prepare(
    cluster: Cluster,
    spec: FitSpec,
    data: Data,
    evals: Sequence[Data],
    follower: Follower,
    resume: Checkpoint | str | os.PathLike[str] | None,
    recorder: Recorder,
) -> _Fit:
    """Check all that can be checked without the cluster, and return the fit's steps."""
    if cluster.on_gpu:
        spec = replace(spec, params={"device": "cuda", **spec.params})
    recorder.report.name = "" if follower.job_name is None else checked_name(follower.job_name)
    if spec.early_stopping_rounds and not (evals or spec.held_out or spec.split):
        raise InputError("Early stopping needs an eval_set (--valid or --valid-fraction).")
    if follower.checkpoint_path is not None:
        check_writable(follower.checkpoint_path)
    checkpoint = resume if resume is None or isinstance(resume, Checkpoint) else Checkpoint.load(resume)
    recorder.report.params = _all_params(spec)
    return _Fit(spec, data, evals, Boosting(follower, checkpoint))


class _Fit:
    def __init__(self, spec: FitSpec, data: Data, evals: Sequence[Data], boosting: Boosting) -> None:
        self.boosting, self._first_checkpoint = boosting, boosting.checkpoint
        self.offered_columns: Sequence[str] = ()  # the caller's, once the rows are placed
        self._spec, self._data, self._evals = spec, data, evals
        self._staffing, self._losses = Staffing(), 0
        # Rows that may be slow or impossible to read twice, kept for an attempt with more memory.
        self._kept: dict[int, tuple[Placement, Lease]] = {}  # by the id of their source
        self._digest: str | None = None  # of the rows that an earlier attempt saw

    def release_rows(self) -> list[futures.Future[None]]:
        kept, self._kept = self._kept, {}
        return [releasing for _, lease in kept.values() if (releasing := lease.release())]

    def recover(self, driver: Driver, error: DtrainError) -> bool:
        """Decide whether to try again after a lost or stalled worker or a want of memory, and if so record it."""
        report = driver.recorder.report
        if isinstance(error, WorkerLost | FitStalled) and self._losses < self._spec.retries:
            self._losses, change = self._losses + 1, ""
            self.release_rows()
        elif isinstance(error, OutOfMemory) and (more := self._staffing.find_more_memory()):
            change = f", with {more}"
            if not self._spec.resumes_exactly:  # or its neighbours would have changed its model
                self.boosting.checkpoint = self._first_checkpoint
        else:
            return False
        rounds, cause = self.boosting.checkpoint.rounds if self.boosting.checkpoint else 0, str(error).split("\n")[0]
        report.recoveries.append(Recovery(driver.recorder.elapsed_seconds, type(error).__name__, cause, rounds))
        report.rounds = [done for done in report.rounds if done.index < rounds]
        driver.note(f"{cause} Going on from round {rounds}{change}.")
        return True

    async def place_inputs(self, driver: Driver) -> tuple[FitSpec, Schema, Placement, list[Subset]]:
        """Place and check the training rows and the evaluation sets. A detached fit's submitter goes only this far."""
        await driver.enter("queue")
        # Placed data comes first, since it may have to be placed again on other workers.
        claimed = await self._data.claim(driver) if isinstance(self._data, Dataset) else None
        links, base = await self._staffing.join(driver, self._spec), self._spec.base
        train = claimed or await self._place(driver, self._data, links, base.schema if base else None)
        self._spec.check_roles(list(train.profile.roles), "the training data")
        spec, schema = await driver.caller.call(self._spec.for_data, train.profile)
        _describe(driver, spec, schema, train.profile)
        self.offered_columns = train.profile.offered
        evals = []
        for number, data in enumerate(self._evals):
            links = [link for link in links if link.address in train.names] or links
            placement = train if data is self._data else await self._place(driver, data, links, schema)
            spec.check_roles(list(placement.profile.roles), f"evaluation set {number}")
            placement.profile.check_against(schema, f"evaluation set {number}")
            for remark in placement.profile.reading_notes():
                driver.note(remark)
            evals.append(Subset(placement))
        return spec, schema, train, evals

    async def attempt(self, driver: Driver) -> tuple[Progress | None, Schema]:
        spec, schema, train, evals = await self.place_inputs(driver)
        training_fold, held_folds = spec.folds(train.profile, schema)
        matrices = await build(
            driver,
            spec,
            schema,
            self._staffing,
            Subset(train, training_fold),
            evals + [Subset(train, f) for f in held_folds],
        )
        if self._digest not in (None, matrices.digest):
            raise source_changed()
        self._digest = matrices.digest
        return await self.boosting.boost(driver, spec, matrices), schema

    async def _place(self, driver: Driver, data: Data, links: Sequence[Link], schema: Schema | None) -> Placement:
        spec = self._spec
        if isinstance(data, Dataset):
            return await data.claim(driver)
        if id(data) in self._kept:
            await admit.join(driver, self._kept[id(data)][0].names)
            return self._kept[id(data)][0]
        merged = spec.ranks is None and not spec.on_gpu
        shares = Balance(teams_of(links, merged=merged)).shares

        def check(profile: Profile) -> None:
            profile.check_labels(spec.task)
            memory.refuse_early(shares, profile.rows)

        memory.refuse_early(shares, (getattr(data, "shape", None) or (0, 0))[0])
        placement = await place(driver, links, data, schema, check, merged=merged)
        if not (isinstance(data, Tables) and data.count_rows_and_cells()):
            self._kept[id(data)] = placement, (lease := Lease(driver.cluster, placement.id, placement.names))
            await lease.confirm()
        return placement


def _describe(driver: Driver, spec: FitSpec, schema: Schema, profile: Profile) -> None:
    report = driver.recorder.report
    report.task, report.rows = schema.task, profile.rows
    report.features, report.classes = schema.features, list(schema.classes)
    report.params = _all_params(spec)
    driver.caller.post(driver.caller.display.decided, report)
    for remark in profile.remarks(schema):
        driver.note(remark)


def _all_params(spec: FitSpec) -> dict[str, Any]:
    others = {
        "objective": spec.objective,
        "eval_metric": spec.metrics or None,
        "early_stopping_rounds": spec.early_stopping_rounds,
        "callbacks": spec.callbacks or None,
        "missing": spec.missing,
        "feature_types": spec.feature_types,
        "feature_weights": spec.feature_weights,
        "n_jobs": spec.threads,
    }
    given = {name: value for name, value in jsonable(others).items() if value is not None}
    return {**jsonable(dict(spec.params)), "n_estimators": int(spec.rounds), **given}
