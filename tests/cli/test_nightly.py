"""What unattended jobs need: a named settings file, a base model, credentials for storage, and tidy logs."""

import json
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xgboost
from click.testing import CliRunner
from fsspec.implementations.local import LocalFileSystem
from harness import table

import dtrain
from dtrain.cli.main import dtrain as command
from dtrain.report import terminal

SECRET = "s3cr3t-token"


class Vault(LocalFileSystem):
    """Local files behind a token, with errors that quote it, as those of some remote stores do."""

    protocol = "vault"

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(path.removeprefix("vault://"))

    def unstrip_protocol(self, name):
        return f"vault://{name}"

    def info(self, path, **options):
        if self.storage_options.get("token") != SECRET:
            raise RuntimeError(f"Access is denied to {self.storage_options}")
        return super().info(path, **options)

    def _open(self, path, *arguments, **options):
        self.info(path)
        if "broken" in path:
            raise RuntimeError(f"GET vault://host/broken?signature=abcd failed for {SECRET}")
        return super()._open(path, *arguments, **options)


fsspec.register_implementation("vault", Vault, clobber=True)


@pytest.fixture(autouse=True)
def _by_value():
    """Replace the suite's fixture, since a file system's class can't be pickled by value."""


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = table(300, digits=0)
    X.assign(y=y).to_csv("rows.csv", index=False)
    return X, y


def run(*arguments):
    return CliRunner().invoke(command, list(arguments), catch_exceptions=False).stdout


def test_named_config_and_base_model(rig, rows, tmp_path):
    Path("dtrain.toml").write_text("this isn't read")
    Path("night.toml").write_text(
        f'data = "vault://{tmp_path}/rows.csv"\nlabel = "y"\nscheduler-file = "{rig.file}"\n'
        f'[params]\nn_estimators = 2\n[storage-options]\ntoken = "{SECRET}"\n'
    )
    run("--config", "night.toml", "fit", "--task", "regress")
    report = run("fit", "--config", "night.toml", "--base-model", "model.json", "--json")
    expected = xgboost.XGBRegressor(n_estimators=4).fit(*rows).predict(rows[0])
    np.testing.assert_allclose(xgboost.Booster(model_file="model.json").inplace_predict(rows[0]), expected, atol=1e-5)
    jobs = run("jobs", json.loads(report)["id"], "--json", "--config", "night.toml")
    assert "rows.csv" in jobs and SECRET not in report + jobs
    with pytest.raises(dtrain.InputError, match=r"Can't read absent\.toml"):
        run("cluster", "status", "--config", "absent.toml")


@pytest.mark.parametrize(("name", "on_workers"), [("rows.zip", False), ("*.csv", True)])
def test_storage_options_open_files(solo, tmp_path, name, on_workers):
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.write("rows.csv")
    files = dtrain.Files(f"vault://{tmp_path}/{name}", storage_options={"token": SECRET}, on_workers=on_workers)
    with solo.place(files, "y") as data:
        assert data.rows == 300 and SECRET not in repr(files)


@pytest.mark.parametrize(
    ("name", "token"), [("rows.csv", f"old-{SECRET}"), ("broken.csv", SECRET), ("absent.csv?signature=abcd", SECRET)]
)
def test_errors_show_no_secret(solo, tmp_path, name, token):
    Path("broken.csv").write_text("a,y\n1,2\n")
    with pytest.raises(dtrain.InputError, match=name.split("?")[0]) as caught:
        solo.place(dtrain.Files(f"vault://{tmp_path}/{name}", storage_options={"token": token}), "y")
    assert SECRET not in str(caught.value) and "abcd" not in str(caught.value)


def test_log_line_of_a_finished_phase_has_no_time_left(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_LINE_EVERY_SECONDS", -1)
    display = terminal.Terminal()
    display.phase("place", 1)
    display.advance(1, "300 rows")
    assert capsys.readouterr().err == "place: 100%  300 rows\n"
