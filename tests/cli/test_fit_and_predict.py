import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xgboost
from harness import ROWS, cli, eventually, table

X, y = table()


@pytest.fixture
def folder(tmp_path):
    X.assign(y=y)[:3000].to_csv(tmp_path / "small.csv", index=False)
    return tmp_path


def ok(*arguments, cwd):
    done = cli(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


def test_headerless_tsv_on_a_cluster(rig, folder):
    pd.concat([y, X], axis=1).to_csv(folder / "train.tsv", sep="\t", header=False, index=False)
    X.to_csv(folder / "bare.tsv.gz", sep="\t", header=False, index=False)
    done = ok(
        "fit",
        "train.tsv",
        "--label",
        0,
        "--scheduler-file",
        rig.file,
        "-p",
        "n_estimators=3",
        "--ranks",
        3,
        "--json",
        cwd=folder,
    )
    report = json.loads(done.stdout)
    assert (report["status"], report["rows"], len(report["workers"])) == ("ok", ROWS, 3)
    assert "Task: classify" in done.stderr
    ok("predict", "model.json", "train.tsv", "-o", "with.csv", cwd=folder)
    ok(
        "predict",
        "model.json",
        "bare.tsv.gz",
        "-o",
        "without.parquet",
        "--explain",
        "--scheduler-file",
        rig.file,
        cwd=folder,
    )
    expected = xgboost.XGBClassifier(n_estimators=3).fit(X, y).predict_proba(X)
    for scores in (pd.read_csv(folder / "with.csv"), explained := pd.read_parquet(folder / "without.parquet")):
        assert list(scores)[:3] == ["prediction", "proba_0", "proba_1"]
        np.testing.assert_allclose(scores[["proba_0", "proba_1"]], expected, atol=1e-6)
    np.testing.assert_allclose(1 / (1 + np.exp(-explained.filter(like="shap_").sum(axis=1))), expected[:, 1], atol=1e-5)


def test_config_file_makes_a_whole_command(rig, folder):
    done = cli("fit", "--scheduler-file", rig.file, cwd=folder)
    assert done.returncode == 2
    sample = done.stderr.split("\n\n", 1)[1].replace("train.csv", "small.csv").replace("target", "y")
    (folder / "dtrain.toml").write_text(sample + "\n[predict]\nkeep = 'a'\n")
    report = json.loads(ok("fit", "--scheduler-file", rig.file, "-p", "max_depth=3", "--json", cwd=folder).stdout)
    assert (report["params"]["n_estimators"], report["params"]["max_depth"]) == (500, 3)
    assert xgboost.Booster(model_file=folder / "model.json").num_boosted_rounds() == report["best_round"] + 1 < 480
    assert ok("predict", "model.json", "small.csv", cwd=folder).stdout.startswith("a,prediction,")


def test_regression_weights_and_dropped_rows_and_columns(folder):
    frame = X[:2000].assign(w=np.arange(2000) % 3, leak=X.a, target=X.a.where(X.index % 10 > 0) * 2)
    frame.to_parquet(folder / "data.parquet")
    options = ["--label", "target", "--weight", "w", "--drop", "leak", "--drop-unlabeled", "--valid", "data.parquet"]
    done = ok("fit", "data.parquet", *options, "-p", "n_estimators=3", "-o", "m.ubj", cwd=folder)
    assert "Task: regress" in done.stderr and "no label: 200" in done.stderr
    kept = frame.dropna()
    plain = xgboost.XGBRegressor(n_estimators=3).fit(kept[list(X)], kept.target, sample_weight=kept.w)
    np.testing.assert_allclose(
        xgboost.Booster(model_file=folder / "m.ubj").inplace_predict(X), plain.predict(X), atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "objective"),
    [
        (["--label", "y", "--group", "q", "--drop", "high"], "rank:ndcg"),
        (["--lower-bound", "low", "--upper-bound", "high"], "survival:aft"),
    ],
)
def test_ranking_and_survival(folder, options, objective):
    frame = X.assign(y=y, q=X.index % 50, low=np.exp(X.a), high=np.where(y, np.inf, np.exp(X.a)))
    frame[:999].to_csv(folder / "data.csv", index=False)
    report = json.loads(
        ok("fit", "data.csv", *options, "--valid-fraction", 0.3, "-p", "n_estimators=2", "--json", cwd=folder).stdout
    )
    assert report["params"]["objective"] == objective and report["rounds"][-1]["metrics"]["validation_0"]


def test_text_in_a_csv_is_never_a_formula(folder):
    frame = pd.DataFrame({"x": [0, 1] * 20, "=note": ["@SUM(A1)", "-1.5"] * 20, "y": ["=1+1", "-2"] * 20})
    frame.to_parquet(folder / "data.parquet")
    ok("fit", "data.parquet", "--label", "y", cwd=folder)
    lines = (
        ok("predict", "model.json", "data.parquet", "--keep", "=note", cwd=folder).stdout.replace('"', "").splitlines()
    )
    assert [line.split(",")[:2] for line in lines[:3]] == [
        ["'=note", "prediction"],
        ["'@SUM(A1)", "'=1+1"],
        ["-1.5", "-2"],
    ]
    ok("predict", "model.json", "data.parquet", "--keep", "=note", "-o", "out.parquet", cwd=folder)
    assert pd.read_parquet(folder / "out.parquet").iloc[0, :2].tolist() == ["@SUM(A1)", "=1+1"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("fit absent.csv --label y", 2, "No such file: absent.csv"),
        ("fit small.csv", 2, "--label"),
        ("fit small.csv --label nope", 2, "No column 'nope'"),
        ("fit small.csv --label y -p depth=3", 2, "no parameter 'depth'"),
        ("fit small.csv --label y --memory lots", 2, "memory is 'lots'"),
        ("fit small.csv --label y --valid bad.csv", 2, "bad.csv, row 3, column 'a'"),
        ("fit small.csv --label y --scheduler-file absent.json", 3, "absent.json"),
        ("fit small.csv --label y --scheduler-file stale.json", 3, "left over"),
        ("fit small.csv --label a -p objective=reg:logistic", 1, "label must be in"),
        ("fit small.csv --label y --memory 50MiB", 5, "50.00 MiB"),
        ("fit small.csv --label y -p n_estimators=9999999 --timeout 1s", 6, "time limit"),
        ("predict small.csv small.csv", 2, "isn't a whole XGBoost model"),
        ("predict plain.json bad.csv", 2, "row 3, column 'a'"),
    ],
)
def test_failure_is_typed_and_leaves_the_output_alone(folder, arguments, code, message):
    (folder / "stale.json").write_text('{"address": "tcp://127.0.0.1:1"}')
    (folder / "bad.csv").write_text("a,b,c,d,y\n1,1,1,1,0\nx,1,1,1,1\n")
    xgboost.XGBClassifier(n_estimators=1).fit(X[:99], y[:99]).save_model(folder / "plain.json")
    (folder / "out").write_text("precious")
    before, is_fit = sorted(folder.iterdir()), arguments.startswith("fit")
    done = cli(*arguments.split(), "-o", "out", *["--json"] * is_fit, cwd=folder)
    assert done.returncode == code and message in done.stderr and "Traceback" not in done.stderr
    assert not is_fit or f"{json.loads(done.stdout)['status']}: " in done.stderr
    assert (sorted(folder.iterdir()), (folder / "out").read_text()) == (before, "precious")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_gives_the_usual_exit_and_a_checkpoint(rig, folder, number, code):
    arguments = ["fit", "small.csv", "--label", "y", "--scheduler-file", rig.file, "--checkpoint", "kept", "-p"]
    command = [sys.executable, "-m", "dtrain", *arguments, "n_estimators=9999999"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        eventually((folder / "kept").exists, 60)
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode == code and "--resume kept" in errors and "Traceback" not in errors
    assert not (folder / "model.json").exists()


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dtrain", "fit", "--help"], capture_output=True, text=True
    )
    assert "--scheduler-file" in done.stdout
    assert not {"numpy", "dask", "xgboost"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
