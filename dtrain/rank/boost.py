"""The call that trains, and the tracker that rank 0 hosts for it."""

from __future__ import annotations

import inspect
import io
import json
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from xgboost import collective
from xgboost.callback import EarlyStopping, TrainingCallback

from dtrain.core.batch import Array
from dtrain.core.checkpoint import History, Progress
from dtrain.core.model import probabilities
from dtrain.core.spec import FitSpec
from dtrain.core.wire import unpack
from dtrain.net.messages import Failure
from dtrain.rank import metrics
from dtrain.rank.failure import failure
from dtrain.rank.state import Rank, View
from dtrain.system import gpu

_CHECKPOINT_SHARE = 0.005  # the share of boosting time that checkpoints may take


@dataclass(frozen=True)
class RoundDone:
    index: int
    seconds: float
    metrics: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Raised:
    """A callback raised, and the ranks are stopping."""

    rank: int
    failure: Failure


def start_tracker(rank: Rank, ranks: int, host: str, port: int) -> dict[str, Any]:
    rank.tracker = xgboost.RabitTracker(ranks, host, port, sortby="task")
    rank.tracker.start()
    time.sleep(0.001)  # lets its thread begin; if it hasn't, `worker_args` sleeps for 100 ms
    return dict(rank.tracker.worker_args())


def boost(
    rank: Rank,
    spec: FitSpec,
    keys: Sequence[str],
    resume: Progress | None,
    lockstep: bool,
    view: View,
    threads: int,
    group: Mapping[str, Any] | None,
) -> Progress | None:
    """Train with the ranks of `group`, or alone. The first rank returns the result.

    `keys` are those of the training matrix and then of the evaluation sets. With `lockstep`, the driver says after
    each round whether to stop.
    """
    if has_user_code := spec.callbacks or spec.objective or spec.has_custom_metric:
        rank.note_user_modules()  # now as well as at the end, since a file may be replaced during the fit
    train, *evals = (rank.matrices[key].matrix for key in keys)
    train.set_info(feature_weights=np.empty(0) if spec.weights_by_feature is None else spec.weights_by_feature)
    own_margin = train.get_base_margin()
    params = {**spec.params, **spec.constraints, "nthread": threads, "device": "cuda" if spec.on_gpu else "cpu"}
    if named := [metric for metric in spec.metrics if not callable(metric)]:
        params["eval_metric"] = named
    base = spec.base.booster if spec.base else None
    start, corrected = resume.load_booster() if resume else base, False
    if start is not None and isinstance(train, xgboost.QuantileDMatrix):
        params |= {"tree_method": "hist", "max_bin": spec.max_bin}  # not the base model's
        corrected = _correct_margins(rank, start, view, train, threads)
    with xgboost.config_context(verbosity=0):
        # XGBoost settles the order of the metrics, which includes those of a model that is trained further.
        configured = _metric_settings(xgboost.Booster(dict(params), [train], base))
    if start is not None:  # XGBoost 3.2 seeds the process's generator only for a new booster
        xgboost.Booster({"seed": spec.seed, "nthread": 1}, [train]).save_config()
    rounds = _Rounds(rank, spec, evals, configured, resume, lockstep)
    # The communicator stays open until the rank is tidied. Closing it waits for the peers, and fails if anything else
    # has connected to one of their ports, neither of which must cost the fit its result.
    if group is not None:  # `coll_cfg.worker_port` may be a function, to be called here
        rank.communicator = collective.CommunicatorContext(**{k: v() if callable(v) else v for k, v in group.items()})
        with redirect_stdout(io.StringIO()):  # it announces each rank
            rank.communicator.__enter__()
    booster = xgboost.train(
        dict(params),
        train,
        spec.rounds - rounds.done,
        evals=[(matrix, f"validation_{number}") for number, matrix in enumerate(evals)],
        obj=None if spec.objective is None else _objective(rank, spec.objective, is_native=spec.native is not None),
        verbose_eval=False,
        xgb_model=start,
        callbacks=[rounds],
    )
    if corrected:
        train.set_base_margin(own_margin.reshape(train.num_row(), -1) if own_margin.size else own_margin)
    if has_user_code:
        rank.note_user_modules()
    result = rounds.result(booster)  # on every rank, since it may take an allreduce
    return result if collective.get_rank() == 0 else None


def _correct_margins(rank: Rank, start: xgboost.Booster, view: View, train: xgboost.DMatrix, threads: int) -> bool:
    """Correct the base margin if `start`, with its other cuts, scores the binned matrix wrongly. Return True if so."""
    start.set_param({"nthread": threads, "device": "cpu"})
    options: dict[str, Any] = {"validate_features": False}
    true = np.concatenate(
        [
            start.inplace_predict(block.x, predict_type="margin", base_margin=block.roles.get("margin"), **options)
            for block in rank.blocks(view)
        ]
    )
    # Predict with copies, since a booster caches its scores of a matrix.
    if np.array_equal(true, start.copy().predict(train, output_margin=True, **options)):
        return False
    train.set_base_margin(np.zeros_like(true))
    train.set_base_margin(true - start.copy().predict(train, output_margin=True, **options))
    return True


def _metric_settings(booster: xgboost.Booster) -> tuple[list[dict[str, Any]], str]:
    """Return a booster's metrics in its own order, and whether its default metric is turned off."""
    learner = json.loads(booster.save_config())["learner"]
    return learner["metrics"], learner["learner_train_param"]["disable_default_eval_metric"]


def _set_metrics(booster: xgboost.Booster, configured: list[dict[str, Any]], no_default: str) -> None:
    """Replace a booster's metrics, where `set_param` could only add to them."""
    config = json.loads(booster.save_config())
    config["learner"]["metrics"] = configured
    config["learner"]["learner_train_param"]["disable_default_eval_metric"] = no_default
    booster.load_config(json.dumps(config))


def _objective(rank: Rank, function: Callable[..., Any], *, is_native: bool) -> Callable[[Array, xgboost.DMatrix], Any]:
    """Mark an objective as the user's code, and adapt one in scikit-learn's style."""
    takes_weight = "sample_weight" in inspect.signature(function).parameters

    def objective(scores: Array, matrix: xgboost.DMatrix) -> Any:
        if is_native:
            with rank.pipe.user_code("the custom objective"):
                return function(scores, matrix)
        label, weight = matrix.get_label(), matrix.get_weight()
        if weight.size and not takes_weight:
            raise TypeError("The data has weights, but the custom objective takes no `sample_weight`.")
        with rank.pipe.user_code("the custom objective"):
            return function(label, scores, **({"sample_weight": weight} if weight.size else {}))

    return objective


class _Rounds(TrainingCallback):
    """Runs all of a fit's callbacks as one, since XGBoost would skip those after the first that asks to stop."""

    def __init__(
        self,
        rank: Rank,
        spec: FitSpec,
        evals: Sequence[xgboost.DMatrix],
        configured: tuple[list[dict[str, Any]], str],
        resume: Progress | None,
        lockstep: bool,
    ) -> None:
        super().__init__()
        self._pipe, self._threads, self._spec, self._lockstep = rank.pipe, rank.threads, spec, lockstep
        grouped = spec.task == "rank"  # its metrics are means over groups, which XGBoost pools rightly
        self._evaluations = [
            metrics.Evaluation(rank.pipe, matrix, grouped=grouped, is_native=bool(spec.native)) for matrix in evals
        ]
        self._custom = [m for m in spec.metrics if callable(m)]
        self._metrics, self._no_default = configured
        names = [metric["name"] for metric in self._metrics]
        self._pooled = {name: place for place, name in enumerate(names) if name in metrics.POOLED and not grouped}
        patience, maximize = spec.early_stopping_rounds, spec.native.maximize if spec.native else None
        self._stopping = [EarlyStopping(rounds=patience, maximize=maximize)] if patience else []
        self.done = self._first = resume.rounds if resume else 0
        self._history: History = resume.history if resume else {}
        self._began = self._checkpoint_due = 0.0
        self._already_stopped = False  # the fit that is being resumed had already stopped early

    def progress(self, booster: xgboost.Booster) -> Progress:
        history = {name: {metric: list(log) for metric, log in logs.items()} for name, logs in self._history.items()}
        return Progress(self.done, pickle.dumps(booster), history)

    def result(self, booster: xgboost.Booster) -> Progress:
        """Return the finished fit, with the booster's metrics set as plain XGBoost would have them."""
        if self._pooled:
            _set_metrics(booster, self._metrics, self._no_default)
        return self.progress(booster)

    def before_training(self, model: Any) -> Any:
        if self._pooled:
            _set_metrics(model, [metric for metric in self._metrics if metric["name"] not in self._pooled], "1")
        gpu.configure(model, self._spec.on_gpu)
        if "updater" in self._spec.params:  # XGBoost forgets it whenever another parameter is set without it
            model.set_param("updater", self._spec.params["updater"])
        model.set_attr(best_iteration=None, best_score=None)
        # Callbacks count rounds from the model's length at the start, so show them that model.
        origin = model.num_boosted_rounds() - self._first
        for callback in [*self._spec.callbacks, *self._stopping]:
            with self._running(callback):
                model = callback.before_training(model)
            if isinstance(callback, EarlyStopping):
                callback.starting_round = origin
                for index in range(self._first):
                    past = {name: {m: [log[index]] for m, log in logs.items()} for name, logs in self._history.items()}
                    self._already_stopped = callback.after_iteration(model, index, past)  # type: ignore[arg-type]
        self._began = time.perf_counter()
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self._pipe.round = self.done
        self._threads.follow()
        if self._already_stopped or not self._spec.callbacks:
            return self._already_stopped
        return self._agree(self._run_hook(self._spec.callbacks, "before_iteration", model))

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        pipe, leads = self._pipe, collective.get_rank() == 0
        scores = {}
        for number, evaluation in enumerate(self._evaluations):
            name, logs = self._spec.eval_name(number), evals_log.get(f"validation_{number}", {})
            scores[name] = self._evaluate(model, evaluation, {metric: log[-1] for metric, log in logs.items()})
            for metric, value in scores[name].items():
                self._history.setdefault(name, {}).setdefault(metric, []).append(value)
        stop = self._run_hook([*self._spec.callbacks, *self._stopping], "after_iteration", model)
        if self._spec.callbacks:
            # Applying a callback's new parameter takes an allreduce, which a checkpoint must not begin alone.
            model.save_config()
        self.done += 1
        pipe.steps += 1
        if leads:
            now = time.perf_counter()
            pipe.post(RoundDone(self.done - 1, now - self._began, scores))
            if now >= self._checkpoint_due and not stop and self.done < self._spec.rounds:
                pipe.post(self.progress(model))
                self._checkpoint_due = now + max((time.perf_counter() - now) / _CHECKPOINT_SHARE, 0.5)
            if self._lockstep:
                pipe.send()
                stop |= unpack(pipe.receive())
        if self._spec.callbacks or self._spec.has_custom_metric or self._lockstep:
            stop = self._agree(stop)
        self._began = time.perf_counter()
        return stop

    def after_training(self, model: Any) -> Any:
        for callback in self._spec.callbacks:
            with self._running(callback):
                model = callback.after_training(model)
        return model

    def _evaluate(
        self, model: xgboost.Booster, evaluation: metrics.Evaluation, native: dict[str, Any]
    ) -> dict[str, float]:
        ordered = [(name, float(value)) for name, value in native.items()]
        matrix = evaluation.matrix
        if self._pooled:
            if self._spec.params.get("objective") == "multi:softmax":
                predicted = probabilities(model.predict(matrix, output_margin=True), multiclass=True)
            else:
                predicted = model.predict(matrix)
            for name, place in self._pooled.items():
                ordered.insert(place, (name, evaluation.pooled(name, predicted)))
        scores = dict(ordered)
        if self._spec.has_custom_metric:
            predicted = model.predict(matrix, output_margin=self._spec.objective is not None)
            if self._spec.native and self._spec.native.metric:
                return scores | evaluation.native(self._spec.native.metric, predicted)
            apply = evaluation.prepare_custom(predicted)
            for metric in self._custom:
                name = getattr(metric, "__name__", type(metric).__name__)
                scores[name] = apply(metric, name)
        return scores

    def _running(self, callback: TrainingCallback) -> Any:
        return self._pipe.user_code(f"the callback {type(callback).__name__}")

    def _run_hook(self, callbacks: Sequence[TrainingCallback], hook: str, model: xgboost.Booster) -> bool:
        stop = False
        for callback in callbacks:
            try:
                with self._running(callback):
                    stop |= bool(getattr(callback, hook)(model, self.done, self._history))
            except Exception as error:
                if (cause := failure(error, self.done)).kind != "raised":
                    raise
                # Stopping in step, rather than being killed, keeps the matrices for the next trial.
                self._pipe.post(Raised(collective.get_rank(), cause))
                self._pipe.send()
                return True
        return stop

    @staticmethod
    def _agree(stop: bool) -> bool:
        """Stop on all ranks if any wants to; otherwise the rest would wait for it for ever."""
        return bool(metrics.total(np.array([stop], np.int32))[0])
