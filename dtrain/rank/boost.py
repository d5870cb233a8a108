"""The job that trains, and the tracker that rank 0 hosts for it."""

from __future__ import annotations

import inspect
import io
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import xgboost
from xgboost import collective
from xgboost.callback import EarlyStopping, TrainingCallback

from dtrain import gpu
from dtrain.data.batch import Array
from dtrain.messages import Failure
from dtrain.rank import metrics
from dtrain.rank.failure import failure
from dtrain.rank.model import probabilities
from dtrain.rank.state import Rank, View
from dtrain.wire import unpack

History: TypeAlias = dict[str, dict[str, list[float]]]  # by evaluation set and metric, as in XGBoost

_CHECKPOINT_SHARE = 0.005  # of the time spent boosting


@dataclass(frozen=True)
class Boosting:
    """What every rank does alike."""

    params: Mapping[str, Any]
    rounds: int
    train: str  # the keys of cached matrices
    evals: Sequence[str]
    metrics: Sequence[str | Callable[..., Any]] = ()  # in the user's order; the last decides early stopping
    objective: Callable[..., Any] | None = None
    callbacks: Sequence[TrainingCallback] = ()
    early_stopping_rounds: int | None = None
    feature_weights: Array | None = None
    base: xgboost.Booster | None = None  # a model to add trees to
    resume: Progress | None = None
    lockstep: bool = False  # wait after each round for the client's word

    @property
    def on_gpu(self) -> bool:
        return gpu.wanted(self.params.get("device"))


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


@dataclass(frozen=True)
class Progress:
    """All that is needed to go on from the end of a round."""

    rounds: int
    booster: bytes = field(repr=False)  # pickled, which unlike a saved model keeps its configuration
    history: History = field(repr=False)


def start_tracker(rank: Rank, ranks: int, host: str, port: int) -> dict[str, Any]:
    rank.tracker = xgboost.RabitTracker(ranks, host, port, sortby="task")
    rank.tracker.start()
    time.sleep(0.001)  # lets its thread begin; if it hasn't, `worker_args` sleeps for 100 ms
    return dict(rank.tracker.worker_args())


def boost(rank: Rank, job: Boosting, view: View, threads: int, group: Mapping[str, Any] | None) -> Progress | None:
    """Train with the ranks of `group`, or alone. The first rank returns the result."""
    train = rank.matrices[job.train].matrix
    train.set_info(feature_weights=np.empty(0) if job.feature_weights is None else job.feature_weights)
    own_margin = train.get_base_margin()
    evals = [rank.matrices[key].matrix for key in job.evals]
    params = {**job.params, "nthread": threads, "device": "cuda" if job.on_gpu else "cpu"}
    if job.base is not None and isinstance(train, xgboost.QuantileDMatrix):
        params |= {"tree_method": "hist", "max_bin": params.get("max_bin", 256)}  # not the base model's
        _correct_margins(rank, job.base, view, train, threads)
    rounds = _Rounds(rank, job, evals, view)
    start = pickle.loads(job.resume.booster) if job.resume else job.base
    # Left open if anything raises: closing it would wait for peers, and break their allreduce.
    communicator = None
    if group is not None:  # `coll_cfg.worker_port` may be a function, to be called here
        communicator = collective.CommunicatorContext(**{k: v() if callable(v) else v for k, v in group.items()})
        with redirect_stdout(io.StringIO()):  # it announces each rank
            communicator.__enter__()
    leads = collective.get_rank() == 0
    booster = xgboost.train(
        params | rounds.metric_params,
        train,
        job.rounds - rounds.done,
        evals=[(matrix, f"validation_{number}") for number, matrix in enumerate(evals)],
        obj=None if job.objective is None else _objective(rank, job.objective),
        verbose_eval=False,
        xgb_model=start,
        callbacks=[rounds],
    )
    if communicator is not None:
        communicator.__exit__()
    if rank.tracker is not None:
        rank.tracker.wait_for()
        rank.tracker = None
    if job.base is not None:
        train.set_base_margin(own_margin.reshape(train.num_row(), -1) if own_margin.size else own_margin)
    return rounds.progress(booster) if leads else None


def _correct_margins(rank: Rank, base: xgboost.Booster, view: View, train: xgboost.DMatrix, threads: int) -> None:
    """A model with other cuts scores a binned matrix wrongly. Add the difference as a base margin."""
    base.set_param({"nthread": threads})
    true = np.concatenate(
        [
            base.inplace_predict(b.x, predict_type="margin", base_margin=b.roles.get("margin"), validate_features=False)
            for b in rank.blocks(view)
        ]
    )
    train.set_base_margin(np.zeros_like(true))
    train.set_base_margin(true - base.copy().predict(train, output_margin=True, validate_features=False))


def _objective(rank: Rank, function: Callable[..., Any]) -> Callable[[Array, xgboost.DMatrix], Any]:
    """Adapt an objective in scikit-learn's style."""
    takes_weight = "sample_weight" in inspect.signature(function).parameters

    def objective(scores: Array, matrix: xgboost.DMatrix) -> Any:
        label, weight = matrix.get_label(), matrix.get_weight()
        if weight.size and not takes_weight:
            raise TypeError("The data has weights, but the custom objective takes no `sample_weight`.")
        with rank.channel.user_code("the custom objective"):
            return function(label, scores, **({"sample_weight": weight} if weight.size else {}))

    return objective


class _Rounds(TrainingCallback):
    """The only callback that XGBoost sees. It stops at the first that says so; here all get their say."""

    def __init__(self, rank: Rank, job: Boosting, evals: Sequence[xgboost.DMatrix], view: View) -> None:
        super().__init__()
        self._channel, self._job, self._schema = rank.channel, job, view.schema
        grouped = view.schema.task == "rank"  # its metrics are means over groups, which XGBoost pools rightly
        self._evaluations = [metrics.Evaluation(matrix, grouped=grouped) for matrix in evals]
        self._pooled = [m for m in job.metrics if m in metrics.POOLED and not grouped]
        self._custom = [m for m in job.metrics if callable(m)]
        native = [m for m in job.metrics if isinstance(m, str) and m not in self._pooled]
        self.metric_params: dict[str, Any] = {"eval_metric": native} if native else {}
        if self._pooled:
            self.metric_params["disable_default_eval_metric"] = True
        self._stopping = [EarlyStopping(rounds=job.early_stopping_rounds)] if job.early_stopping_rounds else []
        self.done = self._first = job.resume.rounds if job.resume else 0
        self._history: History = job.resume.history if job.resume else {}
        self._began = self._checkpoint_due = 0.0
        self._over = False  # the fit that is being resumed had already stopped early

    def progress(self, booster: xgboost.Booster) -> Progress:
        history = {name: {metric: list(log) for metric, log in logs.items()} for name, logs in self._history.items()}
        if self._job.on_gpu:  # the client may have no GPU
            booster = booster.copy()
            gpu.configure(booster, on_gpu=False)
        return Progress(self.done, pickle.dumps(booster), history)

    def before_training(self, model: Any) -> Any:
        gpu.configure(model, self._job.on_gpu)
        model.set_attr(best_iteration=None, best_score=None)
        # Callbacks count rounds from the model's length at the start, so show them that model.
        origin = model.num_boosted_rounds() - self._first
        for callback in [*self._job.callbacks, *self._stopping]:
            with self._running(callback):
                model = callback.before_training(model)
            if isinstance(callback, EarlyStopping):
                callback.starting_round = origin
                for index in range(self._first):
                    past = {name: {m: [log[index]] for m, log in logs.items()} for name, logs in self._history.items()}
                    self._over = callback.after_iteration(model, index, past)  # type: ignore[arg-type]
        self._began = time.perf_counter()
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self._channel.round = self.done
        if self._over or not self._job.callbacks:
            return self._over
        return self._agree(self._ask(self._job.callbacks, "before_iteration", model))

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        channel, leads = self._channel, collective.get_rank() == 0
        scores = {}
        for number, evaluation in enumerate(self._evaluations):
            name = f"validation_{number}"
            scores[name] = self._evaluate(model, evaluation, {m: log[-1] for m, log in evals_log.get(name, {}).items()})
            for metric, value in scores[name].items():
                self._history.setdefault(name, {}).setdefault(metric, []).append(value)
        stop = self._ask([*self._job.callbacks, *self._stopping], "after_iteration", model)
        if self._job.callbacks:
            # Applying a callback's new parameter takes an allreduce, which a checkpoint must not begin alone.
            model.save_config()
        self.done += 1
        channel.steps += 1
        if leads:
            now = time.perf_counter()
            channel.post(RoundDone(self.done - 1, now - self._began, scores))
            if now >= self._checkpoint_due and not stop and self.done < self._job.rounds:
                channel.post(self.progress(model))
                self._checkpoint_due = now + max((time.perf_counter() - now) / _CHECKPOINT_SHARE, 0.5)
            if self._job.lockstep:
                channel.send()
                stop |= unpack(channel.receive())
        if self._job.callbacks or self._custom or self._job.lockstep:
            stop = self._agree(stop)
        self._began = time.perf_counter()
        return stop

    def after_training(self, model: Any) -> Any:
        for callback in self._job.callbacks:
            with self._running(callback):
                model = callback.after_training(model)
        return model

    def _evaluate(
        self, model: xgboost.Booster, evaluation: metrics.Evaluation, native: dict[str, Any]
    ) -> dict[str, float]:
        scores = {name: float(value) for name, value in native.items()}
        matrix = evaluation.matrix
        if self._pooled:
            if self._job.params.get("objective") == "multi:softmax":
                predicted = probabilities(model.predict(matrix, output_margin=True), multiclass=True)
            else:
                predicted = model.predict(matrix)
            scores |= {str(name): evaluation.pooled(str(name), predicted) for name in self._pooled}
            order = [name for name in self._job.metrics if name in scores]
            if len(order) == len(scores):
                scores = {str(name): scores[str(name)] for name in order}
        if self._custom:
            apply = evaluation.prepare_custom(model.predict(matrix, output_margin=self._job.objective is not None))
            for metric in self._custom:
                name = getattr(metric, "__name__", type(metric).__name__)
                with self._channel.user_code(f"the metric {name}"):
                    scores[name] = apply(metric)
        return scores

    def _running(self, callback: TrainingCallback) -> Any:
        return self._channel.user_code(f"the callback {type(callback).__name__}")

    def _ask(self, callbacks: Sequence[TrainingCallback], hook: str, model: xgboost.Booster) -> bool:
        stop = False
        for callback in callbacks:
            try:
                with self._running(callback):
                    stop |= bool(getattr(callback, hook)(model, self.done, self._history))
            except Exception as error:
                if (cause := failure(error, self.done)).kind != "raised":
                    raise
                # Stopping in step, rather than being killed, keeps the matrices for the next trial.
                self._channel.post(Raised(collective.get_rank(), cause))
                self._channel.send()
                return True
        return stop

    @staticmethod
    def _agree(stop: bool) -> bool:
        """Stop on all ranks if any wants to; otherwise the rest would wait for it for ever."""
        return bool(metrics.total(np.array([stop], np.int32))[0])
