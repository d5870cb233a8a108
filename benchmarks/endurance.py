"""Long runs: recovery again and again, a named dataset in heavy use, data beyond memory, and how soon faults end."""

import json
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import dtrain
from benchmarks.measure import MIB, Bench, cluster
from dtrain import DaskXGBClassifier
from dtrain.cluster.launch import Launcher
from dtrain.soaking.iteration import higgs_shaped


def run(bench: Bench) -> None:
    for case in (recovery, checkpoints, named, beyond_memory, faults):
        if bench.wants(case.__name__):
            print(f"{case.__name__}: {case()}", flush=True)


def _trainer(launcher: Launcher, **limits: Any) -> dtrain.Trainer:
    return dtrain.Trainer(scheduler_file=launcher.scheduler_file, limits=dtrain.Limits(**limits), workers=2)


def _replace(launcher: Launcher, name: str) -> None:
    launcher.stop([name], gently=False)
    launcher.start_worker(name, ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny"])


def _once_at(index: int, action: Callable[[], object]) -> Callable[[dtrain.Round], None]:
    pending = [action]

    def on_round(done: dtrain.Round) -> None:
        if done.index == index and pending:
            pending.pop()()

    return on_round


def recovery() -> str:
    X, y = higgs_shaped(100_000)
    differences, rng = [], random.Random(0)
    with cluster(nanny=False) as launcher, _trainer(launcher) as trainer:
        calm = trainer.fit(DaskXGBClassifier(n_estimators=60), X, y).predict_proba(X)
        for _ in range(20):
            strike = _once_at(rng.randrange(59), launcher.running[victim := rng.choice(["w0", "w1"])].kill)
            model = trainer.fit(DaskXGBClassifier(n_estimators=60), X, y, retries=1, on_round=strike)
            assert len(model.report_.recoveries) == 1
            differences.append(np.abs(model.predict_proba(X) - calm).max())
            _replace(launcher, victim)
    return f"{sum(each <= 1e-6 for each in differences)} of 20 equal; largest difference {max(differences):.1e}"


def checkpoints() -> str:
    """A rank's time between rounds goes to its checkpoints and its reports."""
    X, y = higgs_shaped(100_000)
    with cluster(nanny=False) as launcher, _trainer(launcher) as trainer:
        model = DaskXGBClassifier(n_estimators=1500, max_depth=8)
        report = trainer.fit(model, X, y, checkpoint=launcher.folder / "checkpoint").report_
    outside = report.phases["boost"] - sum(done.seconds for done in report.rounds)
    return f"{outside / report.seconds:.1%} of a {report.seconds:.0f} s fit is outside its rounds"


def _fit_command(launcher: Launcher, *arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "dtrain", "fit", "--scheduler-file", "scheduler.json", "--json", *arguments]
    done = subprocess.run(list(map(str, command)), cwd=launcher.scheduler_file.parent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def named() -> str:
    with cluster(nanny=False) as launcher:
        with _trainer(launcher) as trainer:
            trainer.place(*higgs_shaped(500_000), name="shared")
        reports = [_fit_command(launcher, "--dataset", "shared", "-p", "n_estimators=2") for _ in range(50)]
    cached, placing = sum(r["matrix"] == "cached" for r in reports), sum(r["phases"]["place"] for r in reports)
    rss = ", ".join(
        f"{process} {reports[4]['peak_rss_bytes'][process] / MIB:.1f} to {last / MIB:.1f}"
        for process, last in reports[-1]["peak_rss_bytes"].items()
    )
    return f"{cached} of 50 on the cached matrix; {placing} s placing; MiB in fits 5 and 50: {rss}"


def beyond_memory() -> str:
    rng, budget = np.random.default_rng(0), 500 * 10**6
    with cluster(nanny=False) as launcher:
        folder = launcher.scheduler_file.parent
        (folder / "data").mkdir()
        for part in range(20):
            x = rng.standard_normal((160, 320_000), np.float32)
            columns = {f"x{number}": column for number, column in enumerate(x)} | {"y": x[0] * x[1] + x[2] > 0}
            pq.write_table(pa.table(columns), folder / f"data/{part}.parquet", use_dictionary=False)
        size = sum(path.stat().st_size for path in (folder / "data").iterdir())
        fit = ["data", "--label", "y", "-p", "n_estimators=3"]
        small = _fit_command(launcher, *fit, "--memory", budget, "-o", "small.json")
        roomy = _fit_command(launcher, *fit, "-o", "roomy.json")
        same = (folder / "small.json").read_bytes() == (folder / "roomy.json").read_bytes()
        left = len(list(folder.glob("*/*/dtrain-cache-*/*")))
    used = max(sum(s["rss_bytes"].get(f"{kind} w0", 0) for kind in ("worker", "rank")) for s in small["memory"])
    return (
        f"{size / (2 * budget):.1f}x the budget; matrix {small['matrix']}; same model: {same}; "
        f"worker and rank {used // MIB} of {budget // MIB} MiB; client {small['peak_rss_bytes']['client'] // MIB} MiB; "
        f"{small['seconds']:.0f} s, against {roomy['seconds']:.0f} s in memory; {left} files left"
    )


def faults() -> str:
    """Seconds from a signal in round 2 to the error, with a stall limit of 2 s."""
    X, y = higgs_shaped(100_000)
    lines = []
    for victim, number, repeats in [
        *((victim, number, 3) for victim in ("worker", "rank") for number in (signal.SIGKILL, signal.SIGSTOP)),
        ("worker", signal.SIGTERM, 3),
        ("rank", signal.SIGSEGV, 3),
        ("client", signal.SIGINT, 3),
        ("scheduler", signal.SIGKILL, 1),
        ("scheduler", signal.SIGSTOP, 1),
    ]:
        with cluster(nanny=False) as launcher, _trainer(launcher, stall_timeout=2) as trainer:
            seconds = []
            for _ in range(repeats):
                seconds.append(_strike(trainer, launcher, victim, number, X, y))
                _replace(launcher, "w0") if victim == "worker" else None
        lines.append(f"  {victim} {number.name}: {seconds[0][0]} in {median(each for _, each in seconds):.2f} s")
    return "\n" + "\n".join(lines)


def _strike(trainer: dtrain.Trainer, launcher: Launcher, victim: str, number: int, *data: Any) -> tuple[str, float]:
    struck = []

    def strike() -> None:
        running = launcher.running
        found = {"worker": running["w0"], "rank": running["w0"].children()[0], "client": psutil.Process(), **running}
        struck.append(time.perf_counter())
        found[victim].send_signal(number)

    try:
        patient = dtrain.Trainer(trainer.client, limits=trainer.limits, workers=2, wait=30)
        patient.fit(DaskXGBClassifier(n_estimators=10**6), *data, on_round=_once_at(2, strike))
    except (dtrain.DtrainError, KeyboardInterrupt) as error:
        return type(error).__name__, time.perf_counter() - struck[0]
    raise AssertionError("The fit ended without an error.")
