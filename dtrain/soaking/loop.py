"""Runs the iterations, measures after each, and gives the verdict."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from typing import Any, Literal

import psutil

from dtrain.core.schema import Task
from dtrain.errors import DtrainError, InputError, LeakDetected, TrainingFailed
from dtrain.limits import size
from dtrain.policy import endurance
from dtrain.report.facts import Iteration
from dtrain.report.records import SoakReport
from dtrain.soaking.bench import Bench
from dtrain.soaking.client import ClientProcess
from dtrain.soaking.crowd import Crowd
from dtrain.soaking.iteration import Outcome, Turn, Workload, higgs_shaped

_CHAOS_STALL_SECONDS = 3  # and one more for each client, since they may all share one machine's cores
_ITERATIONS, _ITERATIONS_WITH_CLIENTS = 100, 12


def soak(
    X: Any = None,
    y: Any = None,
    *,
    iterations: int | None = None,
    rows: int = 100_000,
    task: Task | None = None,
    params: Mapping[str, Any] | None = None,
    roles: Mapping[str, Any] | None = None,
    engine: Literal["dtrain", "stock"] = "dtrain",
    fork: bool = False,
    chaos: bool = False,
    clients: int | None = None,
    max_growth: int | str = "100KiB",
    on_iteration: Callable[[Iteration], object] | None = None,
    **connection: Any,
) -> SoakReport:
    """Repeat connect, place, fit, predict and release. Raises `LeakDetected`, with the report, on a leak.

    `connection` takes a Trainer's arguments. If it names no cluster, the soak starts one of real
    processes. Without X, it makes up `rows` rows. With `clients`, that many processes run mixed jobs at once in
    each iteration. There are 100 iterations unless told otherwise, or 12 with `clients`.
    """
    report = SoakReport(engine=engine, clients=clients or 0)
    try:
        most_bytes = size("max_growth", max_growth)
        own = connection.get("client") is None and connection.get("scheduler_file") is None
        if chaos and not own:
            raise InputError("Faults are injected only into a cluster that the soak starts itself. Name no scheduler.")
        if chaos and engine == "stock":
            raise InputError("xgboost.dask hangs on these faults, so chaos can't be used with the stock engine.")
        if clients is not None and clients < 1:
            raise InputError(f"clients is {clients}; it must be 1 or more.")
        if clients and (fork or engine == "stock"):
            raise InputError("Clients are lasting processes that run dtrain, so they take no fork or stock engine.")
        if iterations is None:
            iterations = _ITERATIONS_WITH_CLIENTS if clients else _ITERATIONS
        if X is None:
            X, y = higgs_shaped(rows)
        given = {**({} if y is None else {"label": y}), **(roles or {})}
        with ExitStack() as stack:
            workload = Workload(connection, X, given, task, {"n_estimators": 2, **(params or {})})
            workload = workload.for_stock() if engine == "stock" else workload
            stall_seconds = _CHAOS_STALL_SECONDS + report.clients if chaos else math.inf
            bench = Bench(stack, workload, own=own, most_stall_seconds=stall_seconds)
            runner = Crowd(stack, bench, clients, chaos, report) if clients else _OneClient(bench, fork, chaos, report)
            for index in range(iterations):
                report.iterations.append(done := runner.run(index))
                if on_iteration is not None:
                    on_iteration(done)
        _judge(report, most_bytes)
    except BaseException as error:
        report.checks = {}  # they spoke of the iterations before this one
        report.fail(error)
        raise
    report.status = "ok"
    return report


def _judge(report: SoakReport, most_bytes: int) -> None:
    report.warm_up = endurance.warm_up(len(report.iterations))
    turns_per_iteration = sum(report.turns.values()) / len(report.iterations) if report.turns else 1
    report.growth = endurance.growth(report.iterations, most_bytes, turns_per_iteration)
    findings = [f"The {each.process} grows by {' and '.join(each.leaks)}." for each in report.growth if each.leaks]
    if slow := endurance.slowdown(report.iterations):
        findings.append(slow)
    if findings:
        raise LeakDetected(" ".join(findings))


class _OneClient:
    """Runs each iteration as one turn, in this process or in a new one."""

    def __init__(self, bench: Bench, fork: bool, chaos: bool, report: SoakReport) -> None:
        self._bench, self._fork, self._chaos, self._report = bench, fork, chaos, report
        self._first: dict[Turn, Outcome] = {}
        self._child: ClientProcess | None = None
        self._usual_seconds = 1.0

    def run(self, index: int) -> Iteration:
        began, bench = time.perf_counter(), self._bench
        # Left to itself, dtrain would give one machine one rank, and no fault would meet a collective.
        turn = Turn(ranks=len(bench.own.names) if bench.own and self._chaos and index % 4 < 2 else None)
        child = (lambda: psutil.Process(self._child.popen.pid if self._child else -1)) if self._fork else None
        is_calm = not (self._chaos and index % 2)  # every other one is, to show that the next fit works
        with nullcontext(list[str]()) if is_calm else bench.fault(self._usual_seconds, child) as faults:
            try:
                outcome = self._in_new_process(turn) if self._fork else bench.workload.run(turn)
            except DtrainError as error:
                outcome = error
        seconds = time.perf_counter() - began
        if faults:
            bench.heal()
        elif isinstance(outcome, DtrainError):
            raise outcome
        else:
            self._usual_seconds = seconds
        bench.check_nothing_left(index)
        fault = faults[0] if faults else None
        if isinstance(outcome, DtrainError):
            return Iteration(index, seconds, type(outcome).__name__, None, fault, bench.meter.take())
        self._report.metric = outcome.metric_name
        if bench.workload.is_repeatable and not outcome.agrees_with(self._first.setdefault(turn, outcome)):
            raise TrainingFailed(f"Iteration {index} gave another model than an earlier one, on the same data.")
        return Iteration(index, outcome.seconds, "ok", outcome.metric, fault, bench.meter.take())

    def _in_new_process(self, turn: Turn) -> Outcome | DtrainError:
        with closing(ClientProcess(self._bench.workload_file())) as self._child:
            self._child.begin(turn)
            return self._child.outcome()
