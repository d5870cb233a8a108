"""dtrain cluster and dtrain doctor, on real processes."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from distributed import Client
from harness import HOG, cli, eventually, table

import dtrain
from dtrain import DaskXGBClassifier
from dtrain.cluster import credentials
from dtrain.cluster.doctor import examine
from dtrain.cluster.launch import Launcher
from dtrain.cluster.status import status

pytestmark = pytest.mark.long

X, y = table()


def family(launcher):
    return [each for process in launcher.running.values() for each in [process, *process.children(recursive=True)]]


@pytest.fixture
def launcher(tmp_path):
    with Launcher(tmp_path / "scheduler.json") as launcher:
        yield launcher


def test_up_join_fit_status_doctor_down(launcher, tmp_path):
    def run(*arguments, code=0):
        done = cli(*arguments, cwd=tmp_path)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    (tmp_path / "dtrain.toml").write_text('workers = 2\n[cluster]\nmemory = "2GiB"\nthreads = 1\n')
    X.assign(y=y).to_parquet(tmp_path / "data.parquet")
    run("cluster", "up")
    assert "is running" in run("cluster", "up", code=2)
    run("cluster", "join", "--scratch", tmp_path / "scratch")
    fit = ["fit", "data.parquet", "--label", "y", "-p", "n_estimators=2", "--ranks", 2, "--json", "-q"]
    report = json.loads(run(*fit, "--scheduler-file", "scheduler.json"))
    assert [worker["budget_bytes"] for worker in report["workers"]] == [2 << 30] * 2
    shown = run("cluster", "status")
    assert shown.count("2.00 GiB") == 2 and "No fits." in shown
    assert {each["check"]: each["level"] for each in json.loads(run("doctor", "--json"))}["network"] == "ok"

    processes = family(launcher)
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}
    assert launcher.folder.stat().st_mode & 0o777 == 0o700
    assert (launcher.folder / credentials.KEY).stat().st_mode & 0o777 == 0o600
    address = credentials.read_address(launcher.scheduler_file)
    credentials.generate(tmp_path)
    strangers = [str(tmp_path / name) for name in (credentials.CERTIFICATE, credentials.KEY)]
    with pytest.raises(dtrain.ClusterUnavailable):
        security = credentials.client_security(str(launcher.folder / credentials.CERTIFICATE), *strangers)
        dtrain.Trainer(address, security=security, limits=dtrain.Limits(1))
    with pytest.raises(dtrain.ClusterUnavailable, match="needs TLS credentials"):
        dtrain.Trainer(address)
    own = [launcher.folder / name for name in (credentials.CERTIFICATE, credentials.KEY)]
    run("datasets", "--scheduler", address, "--tls-ca-file", own[0], "--tls-cert", own[0], "--tls-key", own[1])

    assert "scheduler" in run("cluster", "down")
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert "Can't read the scheduler file" in run("cluster", "status", code=3)


def test_foreground_stops_what_it_started(launcher, tmp_path):
    command = [sys.executable, "-m", "dtrain", "cluster", "up", "--foreground", "--workers", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        assert b"tls://127.0.0.1" in process.stderr.readline()
        process.send_signal(signal.SIGTERM)
    assert not launcher.running and not launcher.scheduler_file.exists()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["up", "--scheduler-file", "model.json"], 2, "would be written over"),
        (["up", "--interface", "nowhere0"], 2, "nowhere0"),
        (["up", "--scratch", "model.json/under"], 2, "scratch"),
        (["join"], 3, "Can't read the scheduler file"),
    ],
)
def test_refusals_leave_nothing(launcher, tmp_path, arguments, code, message):
    (tmp_path / "model.json").write_text("{}")
    done = cli("cluster", *arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr
    assert (tmp_path / "model.json").read_text() == "{}" and not launcher.running


def test_folder_of_another_user_is_refused(launcher, monkeypatch):
    launcher.folder.mkdir()
    monkeypatch.setattr("os.getuid", lambda: launcher.folder.stat().st_uid + 1)
    with pytest.raises(dtrain.InputError, match="belongs to another user"):
        launcher.start_scheduler()
    assert not list(launcher.folder.iterdir())


def test_status_shows_running_and_queued_fits_and_datasets(rig, trainer):
    data, seen = trainer.place(X, y, name="shown"), []
    second = threading.Thread(target=trainer.fit, args=(DaskXGBClassifier(n_estimators=1, **HOG), data))

    def look(done):
        second.start()
        seen.append(eventually(lambda: len((found := status(trainer.cluster)).calls) == 2 and found))
        return True

    trainer.fit(DaskXGBClassifier(**HOG), data, on_round=look)
    second.join()
    trainer.drop_dataset("shown")
    assert [call.state for call in seen[0].calls] == ["running", "queued"]
    assert [each.name for each in seen[0].datasets] == ["shown"]
    assert all(each.rank_rss_bytes for each in seen[0].processes[1:])


def test_doctor_names_each_fault_and_what_to_change(new_rig):
    rig = new_rig(0)
    rig.add("unlimited", memory="0")
    rig.add("small", memory="200MiB", scratch="/dev/shm")
    rig.add("frozen")
    rig.wait(["unlimited", "small", "frozen"])
    rig.process("frozen").suspend()
    with dtrain.Trainer(rig.client, device="cuda") as trainer:
        text = "\n".join(f"{each.level}: {each.text}" for each in examine(trainer.cluster))
    for expected in [
        "problem: Worker frozen doesn't answer",
        "Worker small sees no GPU",
        "warning: Worker unlimited may fill its host's memory",
        "Worker small has only",
        "is in RAM (tmpfs). Start it with --scratch",
    ]:
        assert expected in text


def test_scheduler_behind_a_proxy(rig):
    """The workers can't know the proxy's address, and the tracker doesn't need the scheduler's."""
    program = Path(__file__).with_name("proxy.py")
    port = rig.client.scheduler.address.rsplit(":", 1)[1]
    with subprocess.Popen([sys.executable, program, port], stdout=subprocess.PIPE, text=True) as proxy:
        try:
            with Client(f"tcp://127.0.0.1:{proxy.stdout.readline().strip()}"):
                assert len(DaskXGBClassifier(n_estimators=2).fit(X, y, ranks=3).report_.workers) == 3
        finally:
            proxy.kill()
