"""Clients and workers of different releases work together exactly when their protocol is the same."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import eventually, table
from net.fingerprint import fingerprint

import dtrain
from dtrain.version import PROTOCOL, difference, versions

FINGERPRINTS = {1: "ae4bcd1e81cd"}  # by protocol


@pytest.fixture
def release(tmp_path):
    """Makes a changed copy of the package, and returns a function that runs Python with that copy."""

    def make(*changes):
        copy = shutil.copytree(Path(dtrain.__file__).parent, tmp_path / "dtrain")
        for file, old, new in changes:
            text = (copy / file).read_text()
            assert old in text
            (copy / file).write_text(text.replace(old, new))
        (tmp_path / "fingerprint.py").write_text(Path(__file__).with_name("fingerprint.py").read_text())

        def python(*arguments):
            command, environment = [sys.executable, *map(str, arguments)], {**os.environ, "PYTHONPATH": str(tmp_path)}
            return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100)

        return python

    return make


def test_protocol_number_changes_with_the_messages():
    found = fingerprint()
    assert FINGERPRINTS.get(PROTOCOL) == found, (
        f'What crosses the wire has changed. Raise PROTOCOL in dtrain/version.py, and add its fingerprint "{found}" to '
        "FINGERPRINTS. `python tests/net/fingerprint.py` lists the forms, to compare with another commit's."
    )


@pytest.mark.parametrize(
    "change",
    [
        ("net/messages.py", "class Terms:\n", "class Terms:\n    added: int\n"),
        ("core/slots.py", "class Slot:\n", "class Slot:\n    added: int\n"),
        ("rank/score.py", "def score(rank: Rank, ", "def score(rank: Rank, added: int, "),
    ],
)
def test_fingerprint_sees_a_changed_message_argument_or_request(release, change):
    done = release(change)("-c", "import fingerprint; print(fingerprint.fingerprint())")
    assert done.returncode == 0 and done.stdout.strip() != fingerprint(), done.stderr


def test_difference_names_only_what_must_match():
    assert difference({**versions(), "dtrain": "9"}) is None
    assert (
        difference({**versions(), "python": "2.7"})
        == f"has python 2.7, but this client has python {versions()['python']}"
    )
    older = {name: version for name, version in versions().items() if name != "protocol"}
    assert difference(older).startswith("has protocol 0 (dtrain ")


def test_another_release_of_the_same_protocol_trains_under_its_own_monitor(rig, trainer, release, tmp_path):
    X, y = table(500)
    X.assign(y=y).to_parquet(tmp_path / "train.parquet")
    python = release(
        ("version.py", '__version__ = "', '__version__ = "9'),
        ("worker/session.py", "    # Lifecycle", "    # A changed comment"),
        ("net/scheduler_side.py", "# Dask would open a span", "# Dask opens a span"),
    )
    trainer.jobs()
    done = python("-m", "dtrain", "fit", "train.parquet", "--label", "y", "--scheduler-file", rig.file, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["versions"]["dtrain"].startswith("9") and trainer.job(report["id"]).status == "ok"
    handlers = rig.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.handlers))
    assert sum(name.endswith(" monitor") for name in handlers) > 1


@pytest.mark.long
def test_another_protocol_cant_train_but_can_look_and_cancel(rig, trainer, release, tmp_path):
    X, y = table(500)
    X.assign(y=y).to_parquet(tmp_path / "train.parquet")
    python = release(("version.py", f"PROTOCOL = {PROTOCOL}", "PROTOCOL = 999"))
    differs = f"has protocol {PROTOCOL} (dtrain {dtrain.__version__}), but this client has protocol 999"

    def cli(*arguments, code=0):
        done = python("-m", "dtrain", *arguments, "--scheduler-file", rig.file)
        assert done.returncode == code and differs in " ".join((done.stdout + done.stderr).split()), done
        return done.stdout

    with ThreadPoolExecutor() as pool:
        endless = dtrain.DaskXGBClassifier(n_estimators=1_000_000)
        fitting = pool.submit(trainer.fit, endless, X, y, name="theirs")
        (job,) = eventually(lambda: [x for x in trainer.jobs() if x.info.name == "theirs" and x.info.round], 60)
        try:
            cli("fit", "train.parquet", "--label", "y", code=3)
            cli("doctor", code=3)
            assert job.id in json.loads(cli("cluster", "status", "--json"))["calls"][0]["job"]
            assert job.id in cli("jobs", "--json")
            cli("cancel", job.id)
            assert isinstance(fitting.exception(30), dtrain.Cancelled)
        finally:
            job.cancel()
