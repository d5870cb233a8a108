"""A client, a scheduler and three workers, each with its own address and folder. `make test-hosts` runs these."""

import json
import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import xgboost
from harness import eventually, table
from hosts.network import ADDRESSES, WORKERS, Network

from dtrain.cluster.launch import Launcher
from dtrain.policy.reach import RELAYED
from dtrain.soaking.iteration import higgs_shaped

STALL, SLACK = 6, 2
SIZED_FIT = ["fit", "--label", "y", "--scheduler-file", "scheduler.json", "--json", "--stall-timeout", STALL]
FIT = [*SIZED_FIT, "--ranks", 3]  # the hosts share this machine, so their workers would merge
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
    report = json.loads(built.dtrain("client", *FIT, "small.parquet", "-p", "n_estimators=2", "--workers", 3))
    assert len(report["workers"]) == 3


def trees(network, model_file):
    return xgboost.Booster(model_file=network.folder / "client" / model_file).get_dump()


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


def test_workers_on_the_same_cores_merge_to_one_rank_with_the_same_model(network):
    fit = ["small.parquet", "-p", "n_estimators=20", "-o"]
    network.dtrain("client", *FIT, *fit, "spread.json")
    assert len(json.loads(network.dtrain("client", *SIZED_FIT, *fit, "merged.json"))["workers"]) == 1
    assert trees(network, "merged.json") == trees(network, "spread.json")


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
    trainer.fit(dtrain.DaskXGBClassifier(callbacks=[Raise()]), "small.parquet", "y", ranks=3)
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


REFUSE = "meta l4proto tcp reject with tcp reset"


def shut_out_client(network, verdict="drop"):
    for name in WORKERS:
        network.block(name, "client", verdict)


def processes(network, host):
    """All that `cluster up` or `join` started on a host, with their children."""
    started = Launcher(network.folder / host / "scheduler.json").running.values()
    return [each for process in started for each in [process, *process.children(recursive=True)]]


@pytest.mark.parametrize("verdict", ["drop", REFUSE])
def test_client_that_reaches_only_the_scheduler_gets_the_same_model(network, verdict):
    fit = [*FIT, "small.parquet", "-p", "n_estimators=2", "-o"]
    direct = json.loads(network.dtrain("client", *fit, "direct.json"))
    shut_out_client(network, verdict)
    relayed = json.loads(network.dtrain("client", *fit, "relayed.json"))
    assert (RELAYED in direct["notes"], RELAYED in relayed["notes"], len(relayed["workers"])) == (False, True, 3)
    assert trees(network, "direct.json") == trees(network, "relayed.json")
    assert "3 of them only through the scheduler" in network.dtrain("client", "doctor", "--json")


RELAY_5M_ROWS = """
import threading, time, numpy as np, dtrain
X, delays, done = np.random.default_rng(0).random((5_000_000, 10), np.float32), [], threading.Event()
def ask(client):
    while not done.wait(0.02):
        began = time.monotonic()
        client.nthreads()
        delays.append(time.monotonic() - began)
connect = lambda: dtrain.Trainer(scheduler_file="scheduler.json")
with connect() as trainer, connect() as other:
    threading.Thread(target=ask, args=[other.client], daemon=True).start()
    with trainer.place(X, X[:, 0]) as data:
        model = trainer.fit(dtrain.DaskXGBRegressor(n_estimators=1, max_depth=2), data, ranks=3)
        assert len(trainer.predict(model, data)) == len(X)
    done.set()
print(len(delays), max(delays))
"""


def test_scheduler_stays_small_and_answers_others_while_it_relays_5m_rows(network):
    shut_out_client(network)
    (scheduler,) = processes(network, "scheduler")
    before, carried = scheduler.memory_info().rss, network.traffic_bytes("scheduler")
    Path(f"/proc/{scheduler.pid}/clear_refs").write_text("5")  # which resets the peak
    with network.python("client", "-c", RELAY_5M_ROWS) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    gain = (int(Path(f"/proc/{scheduler.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10) - before
    answers, slowest_seconds = map(float, output.split())
    print(f"The scheduler gained {gain / 2**20:.1f} MiB, and gave {answers:.0f} answers within {slowest_seconds:.3f} s")
    assert network.traffic_bytes("scheduler") - carried > 2 * 5_000_000 * 10 * 4
    assert gain < 100 << 20 and answers and slowest_seconds < STALL


@pytest.mark.parametrize(
    ("host", "blow", "status", "words"),
    [
        ("two", None, "FitStalled", "frozen or cut off"),
        ("scheduler", signal.SIGSTOP, "ClusterUnavailable", "scheduler"),
        ("two", signal.SIGKILL, "WorkerLost", "was lost"),
    ],
)
def test_faults_end_a_relayed_fit_as_they_end_a_direct_one(network, host, blow, status, words):
    struck = []

    def fault():
        if blow is None:
            return network.run("switch", f"ip link set {host}0 down")
        # A worker is the child of its nanny, which starts another.
        own = [x for x in processes(network, host) if host == "scheduler" or "--multiprocessing-fork" in x.cmdline()]
        struck.append(own[0])
        return own[0].send_signal(blow)

    shut_out_client(network)
    try:
        report, seconds = failed_fit(network, fault)
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in struck:
                process.resume()
    assert report["status"] == status and words in report["message"], report["message"]
    assert RELAYED in report["notes"] and seconds < STALL + SLACK
