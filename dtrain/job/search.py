"""A search for good parameters: Optuna chooses each trial's, and the trials run side by side on rows placed once."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dtrain.core.spec import FitSpec
from dtrain.errors import ClusterUnavailable, DtrainError, InputError
from dtrain.job.boost import Follower
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.fit import Data, Fitted, fit
from dtrain.job.lanes import hold, side_by_side
from dtrain.policy import space as spaces
from dtrain.report.facts import Round, Trial, jsonable
from dtrain.report.recorder import Display, Silent
from dtrain.report.records import SearchReport

if TYPE_CHECKING:
    import optuna

_ROUNDS, _PATIENCE, _HELD_OUT = 1000, 20, 0.2
_HOPELESS_FAILURES = 5  # if the first so many trials all fail, the cause isn't their parameters
_USUAL_TRIALS = 50
_MOST_AT_ONCE = 8  # with more, the sampler would choose most trials before it had heard of any
_REPORT_EVERY = 5  # rounds between two scores that the pruner sees
_MAXIMISED = ("auc", "pre", "map", "ndcg", "ams", "interval-regression-accuracy")


@dataclass(frozen=True)
class Plan:
    """What to search. `compile` turns all of an estimator's parameters into what a fit trains."""

    params: Mapping[str, Any]
    compile: Callable[[Mapping[str, Any]], FitSpec]
    space: spaces.Space | None  # None: the usual one, less the parameters that are given
    trials: int | None
    seconds: float | None
    study: optuna.Study | None = None
    job_name: str | None = None


@dataclass(frozen=True)
class Found:
    fitted: Fitted  # the best trial's
    params: dict[str, Any]  # all of that trial's
    chosen: dict[str, Any]  # those of them that the search chose
    study: optuna.Study
    report: SearchReport
    cut_short_by: BaseException | None = None


def search(cluster: Cluster, plan: Plan, data: Data, evals: Sequence[Data], display: Display) -> Found:
    """Run the trials. After Ctrl-C or the loss of the cluster, return the best so far; the report's status says so."""
    plan = replace(plan, trials=_USUAL_TRIALS) if plan.trials is None and plan.seconds is None else plan
    running = _Search(cluster, plan, display)
    try:
        with ExitStack() as stack:
            (running.data, threads), *others = (hold(stack, cluster, each, display) for each in [data, *evals])
            running.evals = [dataset for dataset, _ in others]
            display.phase("search", plan.trials)
            numbers = itertools.takewhile(running.goes_on, itertools.count())
            lanes = min(threads // (running.spec.ranks or 1), plan.trials or threads, _MOST_AT_ONCE)
            side_by_side(running.run_trial, numbers, 1 if running.spec.on_gpu or cluster.on_gpu else lanes)
        running.report.status = "ok"
    except BaseException as error:
        running.report.fail(error)
        if running.best is None or not isinstance(error, KeyboardInterrupt | SystemExit | ClusterUnavailable):
            raise
        running.best = replace(running.best, cut_short_by=error)
        display.note(f"{type(error).__name__} ended the search. The best model so far has been kept.")
    finally:
        running.report.seconds = running.elapsed_seconds
        display.close()
    if running.best is None:
        running.report.fail(cause := running.first_error or InputError("No trial finished, so there is no model."))
        raise cause
    return running.best


class _Search:
    def __init__(self, cluster: Cluster, plan: Plan, display: Display) -> None:
        try:
            import optuna
        except ImportError:
            raise InputError("A search needs Optuna. Install dtrain's extra `tune`, or optuna itself.") from None
        if plan.trials is not None and plan.trials < 1:
            raise InputError(f"trials is {plan.trials}; it must be 1 or more.")
        self._cluster, self._plan, self._display, self._began = cluster, plan, display, time.monotonic()
        given = {name: value for name, value in plan.params.items() if value is not None}
        self._fixed = {"n_estimators": _ROUNDS, "early_stopping_rounds": _PATIENCE} | given
        self.spec = plan.compile(self._fixed)
        self._space = spaces.usual(given, linear=self.spec.is_linear) if plan.space is None else plan.space
        spaces.check(self._space)
        metric = str(self.spec.metrics[-1]) if self.spec.metrics else "ndcg" * (self.spec.task == "rank")
        maximises = metric.startswith(_MAXIMISED) and metric != "mape"
        self._study = plan.study or optuna.create_study(
            direction="maximize" if maximises else "minimize",
            sampler=optuna.samplers.TPESampler(seed=abs(self.spec.seed), n_startup_trials=6, constant_liar=True),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=25),
        )
        self._sign = -1 if self._study.direction.name == "MAXIMIZE" else 1
        self.report = SearchReport(maximises=self._sign < 0)
        self.data: Dataset
        self.evals: list[Dataset] = []
        self.best: Found | None = None
        self.first_error: DtrainError | None = None
        self._recording = threading.Lock()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._began

    def goes_on(self, number: int) -> bool:
        return number < (self._plan.trials or math.inf) and not (number and self._is_out_of_time())

    def _is_out_of_time(self) -> bool:
        return self.elapsed_seconds > (self._plan.seconds or math.inf)

    def run_trial(self, _: int, in_callers_thread: bool) -> None:
        with self._recording:
            trial = self._study.ask()
            params = self._fixed | (chosen := spaces.suggest(self._space, trial))
        was_pruned, fitted, message = False, None, ""

        def on_round(done: Round) -> bool:
            nonlocal was_pruned
            if done.index % _REPORT_EVERY == 0:
                trial.report(_last_score(done)[1], done.index)
                was_pruned = trial.should_prune()
            return was_pruned or self._is_out_of_time()

        display = _Relay(self._display, self._show) if in_callers_thread else Silent()
        try:
            spec = self._plan.compile(params)
            spec = spec if self.evals or spec.held_out or spec.split else replace(spec, held_out=(0, _HELD_OUT))
            follower = Follower(display, on_round, job_name=self._plan.job_name)
            fitted = fit(self._cluster, spec, self.data, self.evals, follower)
        except DtrainError as error:
            message, self.first_error = f"{type(error).__name__}: {error}".split("\n")[0], self.first_error or error
            failures = sum(each.state == "failed" for each in self.report.trials) + 1
            if isinstance(error, ClusterUnavailable) or (self.best is None and failures >= _HOPELESS_FAILURES):
                raise
        finally:
            with self._recording:
                self._record(trial, params, chosen, fitted, was_pruned, message)

    def _record(
        self,
        trial: optuna.Trial,
        params: dict[str, Any],
        chosen: dict[str, Any],
        fitted: Fitted | None,
        was_pruned: bool,
        message: str,
    ) -> None:
        from optuna.trial import TrialState

        report, final = self.report, fitted.report.final_round if fitted else None
        report.metric, score = _last_score(final) if final else (report.metric, math.nan)
        message = message or ("it was stopped" if fitted is None else "its score is NaN" * math.isnan(score))
        state = "failed" if math.isnan(score) else "pruned" if was_pruned else "complete"
        told = {"failed": TrialState.FAIL, "pruned": TrialState.PRUNED, "complete": TrialState.COMPLETE}[state]
        self._study.tell(trial, score if state == "complete" else None, told)
        rounds = len(fitted.report.rounds) if fitted else 0
        done = Trial(trial.number, state, score, rounds, self.elapsed_seconds, jsonable(chosen), message)
        report.trials.append(done)
        if fitted and state == "complete" and (report.best is None or self._sign * (score - report.best.score) < 0):
            self.best, report.best, report.fit = Found(fitted, params, chosen, self._study, report), done, fitted.report

    def _show(self) -> None:
        best = self.report.best
        self._display.advance(len(self.report.trials), f"best {self.report.metric} {best.score:.5g}" if best else "")


class _Relay(Display):
    """Shows the search's progress in place of one trial's."""

    def __init__(self, display: Display, show: Callable[[], None]) -> None:
        self._display, self._show = display, show

    def refresh(self, rss_bytes: Mapping[str, int]) -> None:
        self._show()
        self._display.refresh(rss_bytes)

    def note(self, text: str) -> None:
        self._display.note(text)


def _last_score(done: Round) -> tuple[str, float]:
    """Return the last metric of the last evaluation set, which is the one that early stopping follows too."""
    return list(list(done.metrics.values())[-1].items())[-1]
