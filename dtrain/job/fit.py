"""One fit, from its inputs to its model: place, queue, build the matrices, boost, and recover if asked."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from dtrain.core.checkpoint import Checkpoint, History, Progress
from dtrain.core.folds import Fold
from dtrain.core.model import Model
from dtrain.core.profile import FEW_GROUPS, Profile
from dtrain.core.schema import Schema
from dtrain.core.spec import Recipe
from dtrain.core.wire import pack
from dtrain.errors import DtrainError, FitStalled, InputError, WorkerLost
from dtrain.job import memory
from dtrain.job.call import Call, Cluster
from dtrain.job.dataset import Dataset, Placement
from dtrain.job.devices import able
from dtrain.job.link import Link
from dtrain.job.matrices import Matrices, Rows, build
from dtrain.job.place import Balance, place
from dtrain.policy import explain
from dtrain.policy.explain import Moment
from dtrain.rank import boost
from dtrain.rank.boost import Boosting, Raised, RoundDone
from dtrain.read.source import Input
from dtrain.report.facts import Recovery, Round, jsonable
from dtrain.report.notebook import usual_display
from dtrain.report.recorder import Display, Recorder
from dtrain.report.records import FitReport
from dtrain.report.tables import describe_metrics
from dtrain.system.atomic import check_writable
from dtrain.worker.session import Session

logger = logging.getLogger("dtrain")

_STOPPING_SECONDS = 1.0


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    data: Input | Dataset
    evals: Sequence[Input | Dataset] = ()  # one that is `data` itself isn't placed again
    held_out: tuple[float, float] | None = None  # the part of [0, 1) whose rows are held out as an evaluation set
    stopping_share: float = 0  # of the other rows, kept back as a further evaluation set that decides early stopping
    stratified: bool = True
    on_round: Callable[[Round], object] | None = None
    verbose: bool | int = False
    retries: int = 0
    resume: Checkpoint | str | os.PathLike[str] | None = None
    checkpoint: str | os.PathLike[str] | None = None
    display: Display = field(default_factory=usual_display)

    def folds(self, profile: Profile, schema: Schema) -> tuple[Fold | None, list[Fold]]:
        """The rows to train on, and the held-out rows followed by any that decide early stopping."""
        if self.held_out is None:
            return None, []
        seed = abs(int(self.recipe.params.get("random_state", self.recipe.params.get("seed", 0))))
        groups = () if profile.groups is None or len(profile.groups) > FEW_GROUPS else profile.groups.tolist()
        held = Fold(*self.held_out, True, self.stratified and schema.task == "classify", seed, tuple(groups))
        if not self.stopping_share:
            return replace(held, held_out=False), [held]
        least = 1.001 / (len(groups) or profile.rows / max(len(schema.classes), 1))  # one group, or a row of a class
        end = held.high + max(self.stopping_share * (1 - held.high + held.low), least)
        return replace(held, high=end, held_out=False), [held, replace(held, low=held.high, high=end)]


@dataclass(frozen=True)
class Fitted:
    model: Model
    history: History
    report: FitReport


def fit(cluster: Cluster, plan: Plan) -> Fitted:
    if cluster.on_gpu:
        plan = replace(plan, recipe=replace(plan.recipe, params={"device": "cuda", **plan.recipe.params}))
    return _Fit(cluster, plan).run()


class _Fit:
    def __init__(self, cluster: Cluster, plan: Plan) -> None:
        self._cluster, self._plan = cluster, plan
        self._recorder = Recorder(plan.display)
        self._report = self._recorder.report
        self._checkpoint: Checkpoint | None = None
        self._digest: str | None = None  # of the rows that an earlier attempt saw

    def run(self) -> Fitted:
        try:
            self._check()
            model, history = self._attempts()
        except BaseException as error:
            self._recorder.finish(error)
            vars(error)["checkpoint"] = self._checkpoint
            raise
        return Fitted(model, history, self._recorder.finish(None))

    def _check(self) -> None:
        plan = self._plan
        if plan.recipe.early_stopping_rounds and not (plan.evals or plan.held_out):
            raise InputError("Early stopping needs an eval_set (--valid or --valid-fraction).")
        if plan.checkpoint is not None:
            check_writable(plan.checkpoint)
        if plan.resume is not None:
            self._checkpoint = plan.resume if isinstance(plan.resume, Checkpoint) else Checkpoint.load(plan.resume)

    def _attempts(self) -> tuple[Model, History]:
        while True:
            try:
                with Call(self._cluster, self._recorder) as call:
                    return self._attempt(call)
            except (WorkerLost, FitStalled) as error:
                if len(self._report.recoveries) >= self._plan.retries:
                    raise
                self._recover(error)

    def _recover(self, error: DtrainError) -> None:
        datasets = {data for data in [self._plan.data, *self._plan.evals] if isinstance(data, Dataset)}
        if any(dataset.source is None for dataset in datasets):
            raise error
        rounds = self._checkpoint.rounds if self._checkpoint else 0
        cause = str(error).split("\n")[0]
        self._report.recoveries.append(Recovery(self._recorder.elapsed_seconds, type(error).__name__, cause, rounds))
        self._recorder.note(f"{cause} Placing the rows again, to go on from round {rounds}.")
        self._report.rounds = [done for done in self._report.rounds if done.index < rounds]
        self._cluster = replace(self._cluster, workers=None)  # the workers that remain will do

    def _attempt(self, call: Call) -> tuple[Model, History]:
        call.is_fit = True
        call.enter("queue")
        plan = self._plan
        train = self._place(call, plan.data, None, plan.recipe.base.schema if plan.recipe.base else None)
        plan.recipe.check_roles(list(train.profile.roles), "the training data")
        recipe, schema = plan.recipe.settle(train.profile)
        self._describe(recipe, schema, train.profile)
        links = call.join(train.names)
        evals = []
        for number, data in enumerate(plan.evals):
            placement = train if data is plan.data else self._place(call, data, links, schema)
            recipe.check_roles(list(placement.profile.roles), f"evaluation set {number}")
            placement.profile.check_against(schema, f"evaluation set {number}")
            for remark in placement.profile.reading_notes():
                self._recorder.note(remark)
            evals.append(Rows(placement))
        training_fold, held_folds = plan.folds(train.profile, schema)
        evals += [Rows(train, fold) for fold in held_folds]
        call.keep_only(call.join({a: n for rows in [Rows(train), *evals] for a, n in rows.placement.names.items()}))
        matrices = build(call, recipe, schema, Rows(train, training_fold), evals)
        progress = self._boost(call, recipe, matrices)
        model = Model.trained(progress.load_booster(), schema)
        model.booster.set_param({"nthread": recipe.threads or 0})
        best = model.booster.attr("best_iteration")
        self._report.best_round = None if best is None else int(best)
        self._report.importance = model.importance()
        return model, progress.history

    def _place(
        self, call: Call, data: Input | Dataset, links: Sequence[Link] | None, schema: Schema | None
    ) -> Placement:
        recipe = self._plan.recipe
        if isinstance(data, Dataset) and not self._report.recoveries:
            return data.use(call)
        if links is None:
            links = able(call, call.join_all(), recipe.on_gpu)
            if recipe.single_rank_reason():
                links = [max(links, key=memory.room_bytes)]
        shares = Balance(links).shares

        def check(profile: Profile) -> None:
            profile.check_labels(recipe.task)
            memory.refuse_early(shares, profile.rows)

        if not isinstance(data, Dataset):
            memory.refuse_early(shares, (getattr(data, "shape", None) or (0, 0))[0])
            return place(call, links, data, schema, check)
        assert data.source is not None
        placement = place(call, links, data.source, None, check)
        if placement.digest != data.placement().digest:
            raise _source_changed()
        call.keep(placement.owners)
        data.move_to(placement)
        return placement

    def _describe(self, recipe: Recipe, schema: Schema, profile: Profile) -> None:
        report = self._report
        report.task, report.rows = schema.task, profile.rows
        report.features, report.classes = schema.features, list(schema.classes)
        report.params = jsonable({**recipe.params, "n_estimators": recipe.rounds})
        self._recorder.display.decided(report)
        for remark in profile.remarks(schema):
            self._recorder.note(remark)

    def _boost(self, call: Call, recipe: Recipe, matrices: Matrices) -> Progress:
        plan, links = self._plan, matrices.links
        settings = _settings(recipe)
        if self._digest not in (None, matrices.digest):
            raise _source_changed()
        self._digest = matrices.digest
        if (resume := self._checkpoint) is not None:
            resume.check(matrices.digest, settings)
            if resume.rounds > recipe.rounds:
                raise InputError(f"The checkpoint has {resume.rounds} rounds, more than the {recipe.rounds} asked for.")

        def keep(progress: Progress) -> None:
            self._checkpoint = Checkpoint(progress, matrices.digest, settings)
            if plan.checkpoint is not None:
                self._checkpoint.save(plan.checkpoint)

        errors: list[Exception] = []

        def on_event(event: RoundDone | Progress | Raised, rss_bytes: dict[str, int]) -> None:
            if isinstance(event, Progress):
                keep(event)
            elif isinstance(event, Raised):
                errors.append(
                    explain.failure(
                        links[event.rank].name, event.failure, None, None, Moment("boost", event.failure.round)
                    )
                )
            else:
                self._round(call, links[0], Round(event.index, event.seconds, event.metrics, rss_bytes), errors)

        job = Boosting(
            {**recipe.params, **recipe.constraints},
            recipe.rounds,
            matrices.train,
            matrices.evals,
            recipe.metrics,
            recipe.objective,
            recipe.callbacks,
            recipe.early_stopping_rounds,
            recipe.weights_by_feature,
            recipe.base.booster if recipe.base else None,
            resume.progress if resume else None,
            lockstep=plan.on_round is not None,
        )
        call.on_event = on_event
        call.enter("boost", recipe.rounds)
        call.at(round=resume.rounds if resume else 0)
        jobs = [
            call.run(link, view.shards, boost.boost, job, view, recipe.threads or link.info.threads, group)
            for (link, view), group in zip(matrices.views.items(), self._groups(call, recipe, links), strict=True)
        ]

        def finished() -> bool:
            return all(each.done() for each in jobs)

        call.until(lambda: errors or finished())
        if errors:
            with suppress(DtrainError):  # ranks that stop in time keep their matrices
                call.until(finished, _STOPPING_SECONDS)
            raise errors[0]
        progress = jobs[0].result()
        assert progress is not None
        keep(progress)
        return progress

    def _round(self, call: Call, leader: Link, done: Round, errors: list[Exception]) -> None:
        plan = self._plan
        self._recorder.round(done)
        if plan.verbose and done.metrics and done.index % int(plan.verbose) == 0:
            logger.info("[%d] %s", done.index, describe_metrics(done))
        if plan.on_round is not None:
            call.at(waits_for="on_round to return")
            try:
                stop = bool(errors or plan.on_round(done))
            except Exception as error:
                errors.append(error)
                stop = True
            call.request(leader, Session.tell, pack(stop))
        call.at(round=done.index + 1, waits_for="")

    def _groups(self, call: Call, recipe: Recipe, links: Sequence[Link]) -> Sequence[dict[str, Any] | None]:
        """How each rank joins the others. The first hosts the tracker, so the scheduler has no part in it."""
        if len(links) == 1:
            return [None]
        config, ports = recipe.collective, {}
        call.at(waits_for="two free ports in each worker's range (--ports)")
        for link in links:
            ports[link] = [0, 0]
            if link.info.rank_ports:
                ports[link] = call.result(call.request(link, Session.free_ports, link.info.rank_ports, 2))
        host, port = config.tracker_host_ip or links[0].info.host, config.tracker_port or ports[links[0]][1]
        common = config.get_comm_config(
            call.result(call.run(links[0], [], boost.start_tracker, len(links), host, port))
        )
        routes = {link.name: f"is at {link.info.host}" for link in links}
        routes[links[0].name] += f", with the tracker on port {common['dmlc_tracker_port']}"
        call.at(routes=routes, waits_for="")
        own = [getattr(config, "worker_port", None) or ports[link][0] for link in links]
        return [common | {"dmlc_task_id": f"{n:06d}", "dmlc_worker_port": port} for n, port in enumerate(own)]


def _settings(recipe: Recipe) -> dict[str, Any]:
    """What must be the same for a fit to go on from a checkpoint."""
    settings = {name: value for name, value in recipe.params.items() if name != "verbosity"}
    settings |= {
        "eval_metric": recipe.metrics,
        "early_stopping_rounds": recipe.early_stopping_rounds,
        "callbacks": recipe.callbacks,
        "feature_weights": recipe.feature_weights,
        "xgb_model": recipe.base and recipe.base.booster.num_boosted_rounds(),
    }
    if recipe.objective is not None:
        settings["objective"] = recipe.objective
    return dict(jsonable(settings))


def _source_changed() -> InputError:
    return InputError("The data has changed since it was first placed, so the fit can't go on from where it was.")
