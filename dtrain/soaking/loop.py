"""Runs the iterations, measures after each, and gives the verdict."""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil
from distributed import Client

from dtrain.core.schema import Task
from dtrain.core.wire import pack
from dtrain.errors import DtrainError, InputError, LeakDetected, TrainingFailed
from dtrain.limits import Limits, size
from dtrain.policy import endurance
from dtrain.report.facts import Iteration
from dtrain.report.records import SoakReport
from dtrain.soaking.chaos import OwnCluster
from dtrain.soaking.iteration import Outcome, Workload, higgs_shaped
from dtrain.soaking.meter import Meter
from dtrain.system import gpu
from dtrain.trainer import Trainer

_CHAOS_STALL_SECONDS = 3
_CLEAN_UP_SECONDS = 5
_MAY_VARY = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode", "rate_drop")


def soak(
    X: Any = None,
    y: Any = None,
    *,
    iterations: int = 100,
    rows: int = 100_000,
    task: Task | None = None,
    params: Mapping[str, Any] | None = None,
    roles: Mapping[str, Any] | None = None,
    engine: Literal["dtrain", "stock"] = "dtrain",
    fork: bool = False,
    chaos: bool = False,
    max_growth: int | str = "100KiB",
    on_iteration: Callable[[Iteration], object] | None = None,
    **connection: Any,
) -> SoakReport:
    """Repeat connect, place, fit, predict and release. Raises `LeakDetected`, with the report, on a leak.

    `connection` takes a Trainer's arguments. If it names no cluster, the soak starts one of real
    processes. Without X, it makes up `rows` rows.
    """
    report = SoakReport(engine=engine)
    try:
        most_bytes = size("max_growth", max_growth)
        own = connection.get("client") is None and connection.get("scheduler_file") is None
        if chaos and not own:
            raise InputError("Faults are injected only into a cluster that the soak starts itself. Name no scheduler.")
        if chaos and engine == "stock":
            raise InputError("xgboost.dask hangs on these faults, so chaos can't be used with the stock engine.")
        if X is None:
            X, y = higgs_shaped(rows)
        given = {**({} if y is None else {"label": y}), **(roles or {})}
        with ExitStack() as stack:
            workload = Workload(connection, X, given, task, {"n_estimators": 2, **(params or {})})
            runner = _Runner(stack, workload.for_stock() if engine == "stock" else workload, own, fork, chaos, report)
            for index in range(iterations):
                report.iterations.append(done := runner.run(index))
                if on_iteration is not None:
                    on_iteration(done)
        _judge(report, most_bytes)
    except BaseException as error:
        report.fail(error)
        raise
    report.status = "ok"
    return report


def _judge(report: SoakReport, most_bytes: int) -> None:
    report.warm_up = endurance.warm_up(len(report.iterations))
    report.growth = endurance.growth(report.iterations, most_bytes)
    findings = [f"The {each.process} grows by {' and '.join(each.leaks)}." for each in report.growth if each.leaks]
    if slow := endurance.slowdown(report.iterations):
        findings.append(slow)
    if findings:
        raise LeakDetected(" ".join(findings))


class _Runner:
    def __init__(
        self, stack: ExitStack, workload: Workload, own: bool, fork: bool, chaos: bool, report: SoakReport
    ) -> None:
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dtrain-soak-")))
        self._fork, self._chaos, self._report = fork, chaos, report
        connection = dict(workload.connection)
        on_gpu = gpu.wanted(connection.get("device"))
        self._own = OwnCluster(self._folder, connection.get("workers"), on_gpu) if own else None
        if self._own is not None:
            stack.enter_context(self._own.launcher).start_scheduler()
            connection |= {"scheduler_file": self._own.launcher.scheduler_file, "workers": None}
        if chaos:
            limits = connection.get("limits") or Limits()
            connection["limits"] = replace(limits, stall_timeout=min(limits.stall_timeout, _CHAOS_STALL_SECONDS))
        observer = stack.enter_context(Trainer(**connection))
        if isinstance(connection.get("client"), Client) or hasattr(connection.get("client"), "scheduler_address"):
            connection |= {"client": observer.client.scheduler.address, "security": observer.client.security}
        self._meter = Meter(observer.cluster)
        self._workload = replace(workload, connection=connection)
        if fork:
            (self._folder / "workload").write_bytes(pack(self._workload).data)
        if self._own is not None:
            self._own.heal(self._meter.workers)
        self._first: Outcome | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._usual_seconds = 1.0

    def run(self, index: int) -> Iteration:
        began, own = time.perf_counter(), self._own
        child = (lambda: psutil.Process(self._child.pid if self._child else -1)) if self._fork else None
        # Every other iteration is calm, to show that the next fit works.
        chaos: AbstractContextManager[list[str]] = nullcontext([])
        if own and self._chaos and index % 2:
            chaos = own.fault(self._usual_seconds, child)
        with chaos as faults:
            try:
                outcome: Outcome | BaseException = self._in_new_process() if self._fork else self._workload.run()
            except DtrainError as error:
                outcome = error
        seconds = time.perf_counter() - began
        if not faults:
            if isinstance(outcome, BaseException):
                raise outcome
            self._usual_seconds = seconds
        if own is not None:
            if faults:
                own.heal(self._meter.workers)
            if not self._workload.stock:
                self._check_nothing_left(index)
        fault = faults[0] if faults else None
        if isinstance(outcome, BaseException):
            return Iteration(index, seconds, type(outcome).__name__, None, fault, self._meter.take())
        self._check_model(index, outcome)
        return Iteration(index, outcome.seconds, "ok", outcome.metric, fault, self._meter.take())

    def _in_new_process(self) -> Outcome | BaseException:
        (result := self._folder / "result").unlink(missing_ok=True)
        command = [sys.executable, "-m", "dtrain.soaking", str(self._folder / "workload"), str(result)]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as self._child:
            _, errors = self._child.communicate()
        if self._child.returncode:
            return TrainingFailed(f"An iteration exited with {self._child.returncode}: {errors.decode()[-2000:]}")
        outcome: Outcome | BaseException = pickle.loads(result.read_bytes())
        return outcome

    def _check_nothing_left(self, index: int) -> None:
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        while keys := self._meter.keys():
            if time.monotonic() > deadline:
                raise LeakDetected(f"Iteration {index} left {keys} keys on the scheduler.")
            time.sleep(0.05)

    def _check_model(self, index: int, outcome: Outcome) -> None:
        self._first = first = self._first or outcome
        self._report.metric = outcome.metric_name
        params = self._workload.params
        is_random = params.keys() & set(_MAY_VARY) or params.get("tree_method") == "approx"
        repeatable = not self._workload.stock and not is_random
        if repeatable and not np.allclose(outcome.scores, first.scores, rtol=1e-5, atol=1e-5):
            raise TrainingFailed(f"Iteration {index} gave another model than the first, on the same data.")
