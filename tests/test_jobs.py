"""The cluster's list of jobs, and cancelling one from another process."""

import getpass
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import pytest
from harness import HOG, cli, eventually, table

import dtrain
from dtrain import DaskXGBClassifier

X, y = table()


def boosting(trainer, name):
    """Wait for the job of this name to be under way with a checkpoint, and return it."""

    def find():
        return [job for job in trainer.jobs() if job.status == "running" and job.info.name == name and job.info.round]

    return eventually(find, 60)[0]


@contextmanager
def endless_command(rig, folder, *more):
    X.assign(y=y).to_parquet(folder / "data.parquet")
    arguments = ["fit", "data.parquet", "--label", "y", "--scheduler-file", rig.file, "-p", "n_estimators=999999"]
    command = [sys.executable, "-m", "dtrain", *arguments, "-p", "max_depth=2", "--job-name", "endless", *more]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_kind_of_job_is_listed_with_who_what_and_how_it_ended(trainer):
    model = DaskXGBClassifier(n_estimators=3, eval_metric="auc", early_stopping_rounds=9)
    with trainer.place(X, y) as data:
        report = trainer.fit(model, data, eval_set=[data], name="nightly").report_
    trainer.predict(model, X)
    placed, fitted, scored = (job.info for job in trainer.jobs()[-3:])
    assert [(job.kind, job.status) for job in (placed, fitted, scored)] == [
        (kind, "ok") for kind in ("place", "fit", "predict")
    ]
    assert (placed.rows, placed.data, scored.data) == (len(X), "a table in memory", "a table in memory")
    assert trainer.job(report.id).info == fitted
    for field in ("id", "name", "user", "host", "started", "data", "rows", "params"):
        assert getattr(fitted, field) == getattr(report, field)
    assert (fitted.name, fitted.user, fitted.host) == ("nightly", getpass.getuser(), socket.gethostname())
    assert (fitted.round, fitted.rounds, fitted.workers) == (3, 3, len(report.workers))
    assert (fitted.params["eval_metric"], fitted.params["early_stopping_rounds"]) == (["auc"], 9)
    assert timedelta(0) <= datetime.now(UTC) - datetime.fromisoformat(fitted.started) < timedelta(minutes=5)


@pytest.mark.parametrize("error", [ZeroDivisionError("mine"), KeyboardInterrupt()], ids=repr)
def test_a_failure_leaves_its_error(rig, trainer, error):
    def fail(done):
        raise error

    with pytest.raises(type(error)) as caught:
        trainer.fit(DaskXGBClassifier(), X, y, on_round=fail)
    job = trainer.job(caught.value.report.id)
    assert (job.status, job.info.message) == (type(error).__name__, str(error))
    lines = [line for line in rig.launcher.log("scheduler").read_text().splitlines() if job.id in line]
    assert len(lines) == 1 and lines[0].endswith(f"ended: {job.status}")


def test_a_fit_that_recovers_is_one_job(rig, trainer):
    struck = []

    def strike(done):
        if done.index == 2 and not struck:
            struck.append(rig.process("w1").kill())

    report = trainer.fit(DaskXGBClassifier(n_estimators=5), X, y, on_round=strike, retries=1, name="hardy").report_
    assert report.recoveries
    assert [job.status for job in trainer.jobs() if job.info.name == "hardy"] == ["ok"]


def test_cancel_stops_another_process_and_says_who_asked(rig, trainer, tmp_path):
    with endless_command(rig, tmp_path, "--checkpoint", "kept") as process:
        job = boosting(trainer, "endless")
        eventually((tmp_path / "kept").exists)
        assert job.info.data == str(tmp_path / "data.parquet")
        assert "has ended: Cancelled" in cli("cancel", job.id, "--scheduler-file", rig.file).stderr
        said = process.communicate(timeout=20)[1]
    assert process.returncode == 8 and f"by '{getpass.getuser()} on {socket.gethostname()}'" in said
    assert "--resume kept" in said and not (tmp_path / "model.json").exists()
    assert "had already ended" in cli("cancel", job.id, "--scheduler-file", rig.file).stderr


def test_a_queued_job_names_those_ahead_and_is_cancelled_alone(rig, trainer):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(trainer.fit, DaskXGBClassifier(n_estimators=10**6, **HOG), X, y, name="first")
        running = boosting(trainer, "first")
        try:
            with rig.trainer(timeout=4) as hasty, pytest.raises(dtrain.FitTimeout, match=f"job {running.id} .'first'"):
                hasty.fit(DaskXGBClassifier(), X, y)
            second = pool.submit(trainer.fit, DaskXGBClassifier(), X, y, name="second")
            (queued,) = eventually(lambda: [j for j in trainer.jobs() if j.status == "queued" and j.info.rows])
            queued.cancel()
            assert isinstance(second.exception(10), dtrain.Cancelled)
            assert (queued.info.name, queued.status, running.status) == ("second", "Cancelled", "running")
        finally:
            running.cancel()
        assert isinstance(first.exception(10), dtrain.Cancelled)


def test_a_job_whose_client_is_suspended_or_killed_is_not_running(rig, trainer, tmp_path):
    with endless_command(rig, tmp_path, "--stall-timeout", "5") as process:
        job = boosting(trainer, "endless")
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: trainer.job(job.id).status == "FitStalled", 20)
    eventually(lambda: trainer.job(job.id).status == "Cancelled")


def test_names_stay_text(rig, trainer):
    name = "<b>[red]%s{0}"
    job = trainer.job(trainer.fit(DaskXGBClassifier(n_estimators=1), X, y, name=name).report_.id)
    assert "<b>[red]" not in job._repr_html_() and "&lt;b&gt;[red]" in job._repr_html_()
    where = ["--scheduler-file", rig.file]
    assert name in cli("jobs", *where).stdout.splitlines()[-1]
    assert f"Name: {name}\n" in cli("jobs", job.id, *where).stdout
    assert json.loads(cli("jobs", "--json", *where).stdout)[-1] == asdict(job.info)
    for bad in ("two\nlines", "\x1b[2J", "x" * 101, 7):
        with pytest.raises(dtrain.InputError, match="one line of text"):
            trainer.fit(DaskXGBClassifier(), X, y, name=bad)
    with pytest.raises(dtrain.InputError, match="no job 'nope'"):
        trainer.job("nope")


def test_jobs_are_listed_with_no_worker(new_rig):
    with new_rig(workers=0).trainer() as trainer, ThreadPoolExecutor() as pool:
        waiting = pool.submit(trainer.fit, DaskXGBClassifier(), X, y)
        (job,) = eventually(trainer.jobs)
        assert (job.status, job.info.rounds) == ("queued", 100)
        job.cancel()
        assert isinstance(waiting.exception(10), dtrain.Cancelled)
