import json
import random
import subprocess
import sys

import pytest
import xgboost
from harness import cli

import dtrain
from dtrain.policy.leak import trend

pytestmark = pytest.mark.long


def leak():
    sys.ballast = [*getattr(sys, "ballast", []), b"x" * (1 << 20)]


@pytest.mark.parametrize("process", ["worker w0", "scheduler"])
def test_planted_leak_is_named(new_rig, process):
    client = new_rig(1).client
    plant = client.run_on_scheduler if process == "scheduler" else client.run
    with pytest.raises(dtrain.LeakDetected, match=rf"^The {process} grows by \S+ [kM]iB a fit.$") as caught:
        dtrain.soak(client=client, iterations=25, rows=1000, on_iteration=lambda done: plant(leak))
    assert [each.rss_bytes for each in caught.value.report.growth if each.leaks] == [pytest.approx(1 << 20, rel=0.2)]


def test_chaos_on_its_own_cluster(tmp_path):
    done = cli(
        "soak",
        "--chaos",
        "--fork",
        "--iterations",
        6,
        "--rows",
        40_000,
        "--json",
        "--markdown",
        tmp_path / "summary.md",
    )
    assert done.returncode == 0, done.stderr
    iterations = json.loads(done.stdout)["iterations"]
    assert any(each["fault"] for each in iterations)
    assert {"client", "scheduler", "worker soak-0", "rank soak-1"} <= iterations[0]["processes"].keys()
    assert "| scheduler |" in (tmp_path / "summary.md").read_text()


@pytest.mark.timeout(300)
def test_four_clients_under_every_fault_of_a_job(tmp_path):
    report = dtrain.soak(clients=4, chaos=True, iterations=5, rows=20_000)
    assert {"ok", "OutOfMemory", "TrainingFailed", "Cancelled", "killed"} <= report.turns.keys()
    assert list(report.checks) == ["Models", "Neighbours", "Starvation", "Leftovers"]
    assert len({report.iterations[0].processes[f"client {number}"].pid for number in range(4)}) == 4
    (saved := tmp_path / "run.json").write_text(json.dumps(report.to_dict()))
    assert cli("report", saved).returncode == 0 and "None of 4 clients starved" in (tmp_path / "run.html").read_text()


def test_a_model_that_differs_beside_others_is_named(rig):
    unsteady = xgboost.callback.LearningRateScheduler(lambda _: random.SystemRandom().uniform(0.1, 1))
    with pytest.raises(dtrain.TrainingFailed, match=r"client 0 \(placed\) gave other scores than it did alone"):
        dtrain.soak(scheduler_file=rig.file, clients=1, iterations=1, rows=500, params={"callbacks": [unsteady]})


def test_chaos_is_refused_on_anyone_elses_cluster(rig):
    with pytest.raises(dtrain.InputError, match="starts itself"):
        dtrain.soak(scheduler_file=rig.file, chaos=True)


@pytest.mark.filterwarnings("ignore")
def test_both_engines_on_a_users_file(new_rig, tmp_path):
    (path := tmp_path / "data.csv").write_text("x,y\n" + "1,a\n2,b\n" * 50)
    file = new_rig(1).file
    ours, stock = (
        dtrain.soak(path, "y", scheduler_file=file, iterations=2, engine=engine) for engine in ("dtrain", "stock")
    )
    assert ours.iterations[1].metric == pytest.approx(stock.iterations[1].metric, rel=1e-5)


NO_CLIENT = """
import gc, json, numpy as np, psutil, dtrain
X, process = np.random.rand(500, 4), psutil.Process()
for _ in range(200):
    dtrain.DaskXGBClassifier(n_estimators=1).fit(X, X[:, 0] > 0.5)
    gc.collect()
    print(json.dumps([process.memory_info().rss, process.num_threads(), process.num_fds(), len(process.children())]))
"""


@pytest.mark.timeout(900)
def test_200_fits_with_no_client_leave_the_process_level():
    done = subprocess.run([sys.executable, "-c", NO_CLIENT], capture_output=True, text=True, check=True)
    rss_bytes, threads, descriptors, children = zip(*map(json.loads, done.stdout.splitlines()[40:]), strict=True)
    print(f"{trend(rss_bytes).growth_per_fit:.0f} bytes a fit")
    assert trend(rss_bytes).growth_per_fit < 20 << 10
    assert (trend(threads).growth, trend(descriptors).growth, max(children), done.stderr) == (0, 0, 0, "")
