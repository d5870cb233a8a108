"""A client, a scheduler and three workers, each with its own address and folder. `make test-hosts` runs these."""

import json
import re
import shutil
import time

import pytest
import xgboost
from harness import eventually, table
from hosts.network import ADDRESSES, WORKERS, Network

from dtrain.soaking.iteration import higgs_shaped

STALL, SLACK = 6, 2
FIT = ["fit", "--label", "y", "--scheduler-file", "scheduler.json", "--json", "--stall-timeout", STALL]
pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("hosts"))
    folder, started = network.folder, []
    try:
        network.build()
        for name in ["scheduler", *WORKERS, "client"]:
            if name != "scheduler":
                shutil.copy(folder / "scheduler/scheduler.json", folder / name)
                shutil.copytree(
                    folder / "scheduler/scheduler.dtrain",
                    folder / name / "scheduler.dtrain",
                    ignore=shutil.ignore_patterns("*.json", "*.log"),
                )
            started.append(name)
            if name == "scheduler":
                network.dtrain(name, "cluster", "up", "--interface", "eth0", "--workers", 0)
            elif name != "client":
                options = ["--scratch", "scratch", "--threads", 1, "--memory", "2GiB", "--ports", "9000-9199"]
                network.dtrain(name, "cluster", "join", *options)
        X, y = table()
        X.assign(y=y).to_parquet(folder / "client/small.parquet")
        yield network
    finally:
        for name in reversed(started):
            network.dtrain(name, "cluster", "down")
        network.close()


@pytest.fixture
def network(built):
    """Whatever a test did, a fit on all three workers works after it."""
    yield built
    built.mend()
    report = json.loads(built.dtrain("client", *FIT, "small.parquet", "-p", "n_estimators=2"))
    assert len(report["workers"]) == 3


def failed_fit(network, fault):
    """The report of a fit that `fault` strikes while it boosts, and the seconds from then to the verdict."""
    (checkpoint := network.folder / "client/checkpoint").unlink(missing_ok=True)
    endless = ["small.parquet", "-p", "n_estimators=1000000", "--checkpoint", "checkpoint"]
    with network.python("client", "-m", "dtrain", *map(str, FIT + endless)) as process:
        eventually(lambda: checkpoint.exists() or process.poll() is not None, 60)
        fault()
        began = time.monotonic()
        return json.loads(process.stdout.readline()), time.monotonic() - began


def test_scheduler_carries_under_a_hundredth_of_the_data(network):
    X, y = higgs_shaped(600_000)
    X.assign(y=y).to_parquet(network.folder / "client/large.parquet")
    before = {name: network.traffic_bytes(name) for name in ADDRESSES}
    network.dtrain("client", *FIT, "large.parquet", "-p", "n_estimators=5")
    network.dtrain("client", "predict", "model.json", "large.parquet", "-o", "out.parquet", *FIT[3:5])
    carried = {name: network.traffic_bytes(name) - before[name] for name in ADDRESSES}
    print(carried)
    assert carried["client"] > 2 * X.size * 4 and carried["scheduler"] < 0.01 * X.size * 4


def test_host_cut_off(network):
    report, seconds = failed_fit(network, lambda: network.run("switch", "ip link set two0 down"))
    (name,) = [each["name"] for each in report["workers"] if ADDRESSES["two"] in each["address"]]
    assert report["status"] == "FitStalled" and report["message"].startswith(f"Worker {name} stalled")
    assert seconds < STALL + SLACK
    survivors = json.loads(network.dtrain("client", *FIT, "small.parquet", "-p", "n_estimators=2"))
    assert list(survivors["workers_left_out"]) == [name]


def names_both_ends(message):
    return ADDRESSES["one"] in message and ADDRESSES["two"] in message and re.search(r"port \d+", message)


def test_link_between_two_ranks_blocked_while_boosting(network):
    report, seconds = failed_fit(network, lambda: network.block("one", "two"))
    assert report["status"] == "FitStalled" and names_both_ends(report["message"]), report["message"]
    assert seconds < STALL + SLACK


def test_link_blocked_from_the_start_is_found_by_doctor_and_long_before_the_stall_limit(network):
    network.block("one", "two")
    findings = json.loads(network.dtrain("client", "doctor", "--json", code=3))
    problems = [each["text"] for each in findings if each["level"] == "problem"]
    assert problems and all(map(names_both_ends, problems))
    report = json.loads(network.dtrain("client", *FIT, "small.parquet", "--stall-timeout", 120, code=6))
    assert names_both_ends(report["message"]) and report["seconds"] < 30, report["message"]


RAISES = """
import dtrain, xgboost
class Raise(xgboost.callback.TrainingCallback):
    def before_training(self, model):
        return self.check({early}) or model
    def after_iteration(self, model, epoch, evals_log):
        return self.check(epoch == 3)
    def check(self, now):
        if now and xgboost.collective.get_rank() == 1:
            raise ArithmeticError("planted")
with dtrain.Trainer(scheduler_file="scheduler.json") as trainer:
    trainer.fit(dtrain.DaskXGBClassifier(callbacks=[Raise()]), "small.parquet", "y")
"""


@pytest.mark.parametrize("early", [False, True])
def test_error_in_one_rank_wins_over_its_peers_errors(network, early):
    with network.python("client", "-c", RAISES.format(early=early)) as process:
        assert re.search(r"TrainingFailed: Worker \S+ failed .*ArithmeticError: planted", process.communicate()[1])


@pytest.mark.skipif(not hasattr(xgboost.collective.Config, "worker_port"), reason="this XGBoost can't fix the port")
def test_fits_need_only_the_documented_ports(network):
    for name in WORKERS:
        network.run(name, "nft add table ip wall")
        network.run(name, "nft add chain ip wall in { type filter hook input priority 0 ; }")
        network.run(name, "nft add rule ip wall in iif eth0 tcp flags == syn tcp dport != 9000-9199 drop")
    network.dtrain("client", "doctor")
    for _ in range(3):
        report = json.loads(network.dtrain("client", *FIT, "small.parquet", "-p", "n_estimators=2"))
        assert len(report["workers"]) == 3
