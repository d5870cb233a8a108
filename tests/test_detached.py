"""Fits that go on without their submitter, and collecting them from elsewhere."""

import getpass
import json
import signal
import subprocess
import sys
import time

import distributed
import psutil
import pytest
import xgboost
from harness import cli, eventually, table

import dtrain
from dtrain import DaskXGBClassifier

pytestmark = pytest.mark.long

X, y = table()
X_valid, y_valid = table(2000, seed=1)


class Gate(xgboost.callback.TrainingCallback):
    """Slows a fit to ten rounds a second until a file exists, and then fails if the file says so."""

    def __init__(self, path):
        self.path = path

    def after_iteration(self, model, epoch, evals_log):
        if not self.path.exists():
            time.sleep(0.1)
        elif self.path.read_text():
            raise ZeroDivisionError("mine")


def gated(path):
    return DaskXGBClassifier(n_estimators=300, max_depth=2, callbacks=[Gate(path)])


def trees(model):
    return model.get_booster().get_dump()


def has_checkpoint(job):
    """A checkpoint is due every half second, and reaches the worker within a tick."""
    eventually(lambda: (job.info.round or 0) >= 15, 60)
    return job


def driving_worker(rig, job):
    return next(name for name, address in rig.addresses().items() if address == job.info.driven_at)


def drivers(rig, name):
    children = rig.process(name).children()
    return [each for each in children if is_alive(each) and "dtrain.detached_driver" in each.cmdline()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


SUBMIT_AND_DIE = """
import os, signal, sys, dtrain, harness
model = dtrain.DaskXGBClassifier(n_estimators=40, subsample=0.5, random_state=3, early_stopping_rounds=3)
trainer = dtrain.Trainer(scheduler_file=sys.argv[1])
job = trainer.submit(model, *harness.table(), eval_set=[harness.table(2000, seed=1)], ranks=2, name="orphan")
print(job.id, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_submitters_fit_equals_an_ordinary_one(rig, trainer, request):
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(request.path.parent)!r})" + SUBMIT_AND_DIE]
    job = trainer.job(subprocess.run([*command, rig.file], capture_output=True, text=True, timeout=60).stdout)
    model = job.result()
    usual = trainer.fit(DaskXGBClassifier(**model.get_params()), X, y, eval_set=[(X_valid, y_valid)], ranks=2)
    assert (model.subsample, trees(model), model.evals_result_) == (0.5, trees(usual), usual.evals_result_)
    assert trees(job.result(timeout=0)) == trees(model)
    report = model.report_
    assert (report.id, report.name, report.user, report.data) == (job.id, "orphan", getpass.getuser(), job.info.data)
    assert report.phases["place"] and sum(report.phases.values()) == pytest.approx(report.seconds)
    assert [each.status for each in trainer.jobs() if each.info.name == "orphan"] == ["ok"]
    with pytest.raises(dtrain.InputError, match="isn't detached"):
        trainer.job(usual.report_.id).result()


def test_what_can_be_known_at_once_is_raised_by_submit(rig, trainer, solo, tmp_path):
    model = DaskXGBClassifier(n_estimators=1)
    trainer.fit(DaskXGBClassifier(n_estimators=1, max_depth=1), X_valid, y_valid, checkpoint=tmp_path / "other")
    for match, submit in {
        "no parameter 'max_dept'": lambda: trainer.submit(DaskXGBClassifier(max_dept=3), X, y),
        "label": lambda: trainer.submit(model, X, y.where(y.index != 5)),
        "No column 'b'": lambda: trainer.submit(model, X, y, eval_set=[(X_valid[["a"]], y_valid)]),
        "Can't resume": lambda: trainer.submit(model, X_valid, y_valid, resume=tmp_path / "other"),
        "on_round": lambda: trainer.submit(model, X, y, on_round=print),
        "checkpoint on a worker": lambda: trainer.submit(model, X, y, checkpoint="kept"),
        "private one ends": lambda: solo.submit(model, X, y),
    }.items():
        with pytest.raises(dtrain.InputError, match=match):
            submit()
    assert not any(drivers(rig, name) for name in rig.names)


def test_a_failure_comes_back_with_its_checkpoint_and_report(trainer, tmp_path):
    with trainer.place(X_valid, y_valid) as data:
        job = trainer.submit(gated(gate := tmp_path / "gate"), data)
    with pytest.raises(TimeoutError, match="goes on"):
        has_checkpoint(job).result(timeout=0.1)
    gate.write_text("fail")
    with pytest.raises(dtrain.TrainingFailed, match="ZeroDivisionError: mine") as caught:
        job.result()
    assert (job.status, caught.value.report.id) == ("TrainingFailed", job.id) and caught.value.report.rounds
    gate.write_text("")
    resumed = trainer.submit(gated(gate), X_valid, y_valid, resume=caught.value.checkpoint).result()
    assert resumed.report_.rounds[0].index == caught.value.checkpoint.rounds > 0
    assert trees(resumed) == trees(trainer.fit(gated(gate), X_valid, y_valid))


def test_an_interrupted_hand_over_leaves_no_fit_behind(rig, trainer, monkeypatch):
    def interrupt(display, rss_bytes):
        if started := [each for name in rig.names for each in drivers(rig, name)]:
            children.extend(started)
            started[0].suspend()
            raise KeyboardInterrupt

    children = []
    monkeypatch.setattr("dtrain.report.recorder.Display.refresh", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.submit(DaskXGBClassifier(n_estimators=10**6), X_valid, y_valid)
    monkeypatch.undo()
    eventually(lambda: not is_alive(children[0]))
    assert trainer.job(caught.value.report.id).status == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("number", "error", "words"),
    [
        (signal.SIGKILL, dtrain.WorkerLost, "killed by SIGKILL"),
        pytest.param(signal.SIGSTOP, dtrain.FitStalled, "was frozen", marks=pytest.mark.long),
    ],
)
def test_a_killed_or_frozen_driver_leaves_its_last_checkpoint(rig, tmp_path, number, error, words):
    with rig.trainer(stall_timeout=5) as trainer:
        job = has_checkpoint(trainer.submit(gated(tmp_path / "gate"), X_valid, y_valid))
        (driver,) = drivers(rig, driving_worker(rig, job))
        driver.send_signal(number)
        with pytest.raises(error, match=words) as caught:
            job.result()
        assert caught.value.checkpoint.rounds and not is_alive(driver)
        assert trainer.job(job.id).status == caught.value.report.status == error.__name__


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_loss_of_the_driving_worker_is_listed(rig, trainer, tmp_path, number):
    job = trainer.submit(gated(tmp_path / "gate"), X_valid, y_valid, retries=1)
    (driver,) = drivers(rig, name := driving_worker(rig, job))
    rig.process(name).send_signal(number)
    with pytest.raises(dtrain.WorkerLost):
        job.result()
    assert job.status == "WorkerLost"
    eventually(lambda: not is_alive(driver) and name not in rig.launcher.running)


def test_retries_make_good_the_loss_of_any_other_worker(rig, trainer, tmp_path):
    arguments = {"eval_set": [(X_valid, y_valid)], "ranks": 3}
    job = has_checkpoint(trainer.submit(gated(gate := tmp_path / "gate"), X, y, retries=1, **arguments))
    rig.process(min(set(rig.names) - {driving_worker(rig, job)})).kill()
    gate.touch()
    model = job.result()
    assert [recovery.error for recovery in model.report_.recoveries] == ["WorkerLost"]
    assert trees(model) == trees(trainer.fit(gated(gate), X, y, **arguments))


def test_an_adaptive_cluster_keeps_the_worker_until_the_result_is_collected():
    local = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    local |= {"processes": False, "protocol": "tcp://", "threads_per_worker": 1, "memory_limit": 0}
    with distributed.LocalCluster(n_workers=0, **local) as cluster, dtrain.Trainer(cluster) as trainer:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=5)
        job = trainer.submit(DaskXGBClassifier(n_estimators=2), X_valid, y_valid)
        eventually(lambda: job.status == "ok", 60)
        time.sleep(1.5)  # three times what an idle worker is given
        assert len(trees(job.result())) == 2
        eventually(lambda: not cluster.scheduler.workers, 20)
        with pytest.raises(dtrain.WorkerLost, match="succeeded, but its result was lost"):
            job.result()


def test_a_result_that_is_too_large_to_keep_says_so(new_rig):
    with new_rig(1, environment={"DASK_DTRAIN__RESULTS_SIZE": "1KiB"}).trainer() as trainer:
        job = trainer.submit(DaskXGBClassifier(n_estimators=2), X_valid, y_valid)
        with pytest.raises(dtrain.InputError, match=r"succeeded, but .* at most 1.00 kiB \(dtrain.results-size\)"):
            job.result()


def test_detach_and_wait_on_a_tls_cluster(tmp_path):
    def run(*arguments, code=0):
        done = cli(*arguments, cwd=tmp_path)
        assert done.returncode == code, done.stderr
        return done

    X.assign(y=y).to_parquet(tmp_path / "data.parquet")
    fit = ["fit", "data.parquet", "--label", "y", "--valid-fraction", 0.2, "--scheduler-file", "scheduler.json"]
    run("cluster", "up", "--workers", 2)
    try:
        (job_id,) = run(*fit, "--ranks", 2, "--detach").stdout.splitlines()
        report = json.loads(run("wait", job_id, "-o", "waited.json", "--json", "--report", "page.html").stdout)
        assert (report["id"], report["status"], len(report["workers"])) == (job_id, "ok", 2)
        usual = json.loads(run(*fit, "--ranks", 2, "--json").stdout)
        assert (tmp_path / "waited.json").read_bytes() == (tmp_path / "model.json").read_bytes()
        assert "has ended: ok" in run("wait", usual["id"]).stderr
        assert "isn't detached" in run("wait", usual["id"], "-o", "none.json", code=2).stderr

        job_id = run(*fit, "-p", "n_estimators=999999", "-p", "max_depth=1", "--detach").stdout.strip()
        command = [sys.executable, "-m", "dtrain", "wait", job_id]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as waiter:
            next(line for line in waiter.stderr if "of 999,999" in line)
            waiter.send_signal(signal.SIGINT)
            assert "goes on" in waiter.stderr.read() and waiter.wait() == 130
        assert "has ended: Cancelled" in run("cancel", job_id).stderr
        assert "--resume kept" in run("wait", job_id, "--checkpoint", "kept", code=8).stderr
        assert dtrain.Checkpoint.load(tmp_path / "kept").rounds
    finally:
        run("cluster", "down")


@pytest.mark.parametrize(("more", "words"), [([], "private one ends"), (["--json"], "--json can't apply")])
def test_detach_refuses_what_cannot_apply(more, words):
    done = cli("fit", "data.csv", "--label", "y", "--detach", *more)
    assert (done.returncode, done.stdout) == (2, "") and words in done.stderr
