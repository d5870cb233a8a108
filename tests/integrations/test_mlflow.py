"""Logging to a real MLflow store in a temporary folder."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from harness import table

import dtrain
from dtrain.cli.main import dtrain as command

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # before MLflow is imported


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    import mlflow

    from dtrain.integrations.mlflow import autolog

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # a database takes seconds to create
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    autolog()
    yield mlflow
    autolog(disable=True)


def runs(mlflow):
    return {run.info.run_name: run for run in mlflow.search_runs(output_format="list", search_all_experiments=True)}


def test_logged_model_scores_raw_rows_with_only_its_requirements(mlflow, solo, orders, tmp_path):
    X, y = orders
    model = solo.fit(dtrain.DaskXGBClassifier(n_estimators=3, max_depth=4), X, y, eval_set=[(X, y)], name="nightly")
    run = runs(mlflow)["nightly"]
    assert run.info.status == "FINISHED" and run.data.params["max_depth"] == "4"
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "validation_0-logloss")
    assert [point.value for point in history] == model.evals_result()["validation_0"]["logloss"]
    assert run.data.metrics["peak_rss_bytes.client"] == model.report_.peak_rss_bytes["client"]
    assert mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/report.json") == model.report_.to_dict()
    folder = Path(mlflow.artifacts.download_artifacts(f"runs:/{run.info.run_id}/model", dst_path=tmp_path / "got"))
    listed = {line.split("==")[0] for line in (folder / "requirements.txt").read_text().split()}
    as_json = json.loads(X.to_json(orient="records", date_format="iso"))
    Path("rows").write_bytes(pickle.dumps((X, as_json)))
    others = {"dask", "distributed", "fsspec", "psutil", "cattrs", "more_itertools", "rich", "sklearn", "matplotlib"}
    assert "dtrain" not in listed
    program = f"""
import pickle, sys
sys.modules.update(dict.fromkeys({sorted(others - listed)}))
import mlflow.pyfunc, pandas
X, as_json = pickle.load(open("rows", "rb"))
labels = mlflow.pyfunc.load_model({str(folder)!r}).predict(X)
proba = mlflow.pyfunc.load_model({str(folder)!r}, model_config={{"output": "proba"}}).predict(pandas.DataFrame(as_json))
pickle.dump((labels, proba, sys.modules["dtrain"].__file__), open("served", "wb"))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    labels, proba, code = pickle.loads(Path("served").read_bytes())
    assert Path(code).is_relative_to(folder)
    np.testing.assert_array_equal(labels, model.predict(X))
    np.testing.assert_array_equal(proba, model.predict_proba(X))


def test_every_interface_and_ending_is_logged(mlflow, solo):
    def fail_in_second_round(done):
        if done.index == 1:
            raise KeyError("mine")

    dtrain.integrations.mlflow.autolog(log_models=False)
    X, y = table(200)
    model = dtrain.DaskXGBRegressor(n_estimators=3)
    model.client = solo.client
    with mlflow.start_run(run_name="mine"):
        mlflow.log_param("n_estimators", "three")
        model.fit(X, y)
        with pytest.raises(KeyError):
            model.fit(X, y, on_round=fail_in_second_round, name="failed")
    matrix = dtrain.DaskDMatrix(solo.client, X, y)
    dtrain.train(solo.client, {"eval_metric": "error@0.7"}, matrix, 2, evals=[(matrix, "train")], name="native")
    result = solo.cross_validate(model, X, y, folds=2, name="folds")
    found = runs(mlflow)
    assert found.keys() == {"mine", "failed", "native", "folds"}
    assert found["mine"].data.metrics["rounds"] == 3
    failed = found["failed"]
    assert failed.info.status == "FAILED" and failed.data.tags["dtrain.status"] == "KeyError"
    assert failed.data.tags["mlflow.parentRunId"] == found["mine"].info.run_id and failed.data.metrics["rounds"] >= 2
    assert "train-error_at_0.7" in found["native"].data.metrics
    assert found["folds"].data.metrics["mean-rmse"] == pytest.approx(np.mean(result.scores["rmse"]))


def test_broken_store_loses_no_model(mlflow, solo, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown:store")
    model = solo.fit(dtrain.DaskXGBRegressor(n_estimators=1), *table(50))
    assert model.report_.status == "ok" and "couldn't be logged to MLflow" in caplog.text
    table(50)[0].to_csv("rows.csv", index=False)
    with pytest.raises(dtrain.InputError, match="MLFLOW_TRACKING_URI"):
        CliRunner().invoke(command, ["fit", "rows.csv", "--label", "a", "--mlflow"], catch_exceptions=False)


def test_flag_logs_a_command(mlflow, rig):
    dtrain.integrations.mlflow.autolog(disable=True)
    table(50)[0].to_csv("rows.csv", index=False)
    arguments = ["fit", "rows.csv", "--label", "a", "-p", "n_estimators=2", "--job-name", "cli", "--mlflow", "--json"]
    done = CliRunner().invoke(command, [*arguments, "--scheduler-file", str(rig.file)], catch_exceptions=False)
    run = runs(mlflow)["cli"]
    assert run.data.tags["dtrain.job"] == json.loads(done.stdout)["id"] and run.outputs.model_outputs
