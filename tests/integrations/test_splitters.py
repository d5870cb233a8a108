"""Cross-validation and validation on listed rows: those of scikit-learn's splitters, and those split by time."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from click.testing import CliRunner
from harness import table
from sklearn import model_selection

import dtrain
from dtrain.cli.main import dtrain as command


def plain_scores(X, y, splits):
    scores, folds = np.full(len(X), np.nan), np.full(len(X), -1)
    for number, (train, test) in enumerate(splits):
        model = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(X.iloc[train], y.iloc[train])
        scores[test], folds[test] = model.predict_proba(X.iloc[test])[:, 1], number
    return scores, folds


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.TimeSeriesSplit(2, gap=100),
        model_selection.StratifiedShuffleSplit(2, train_size=0.4, test_size=0.3, random_state=0),
        model_selection.GroupKFold(2),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_splitter_gives_xgboosts_folds(trainer, splitter):
    X, y = table(digits=0)
    X = X.clip(-2, 2)  # every value is then in every fold
    groups = np.arange(len(X)) % 501 if isinstance(splitter, model_selection.GroupKFold) else None
    data = trainer.place(X, y.map({0: "no", 1: "yes"}), qid=groups)
    result = trainer.cross_validate(dtrain.DaskXGBClassifier(n_estimators=3), data, folds=splitter)
    scores, folds = plain_scores(X, y, splitter.split(X, y, groups))
    np.testing.assert_array_equal(result.folds, folds)
    np.testing.assert_allclose(result.proba[:, 1], scores, atol=1e-5)
    np.testing.assert_array_equal(pd.isna(result.predictions), folds < 0)


@pytest.mark.parametrize("groups", [None, np.arange(1000) // 200])
def test_early_stopping_keeps_to_the_training_rows(solo, groups):
    X, _ = table(1000)
    y = np.repeat([2.0, 100.0, 3.0], [400, 300, 300])
    model = dtrain.DaskXGBRegressor(n_estimators=3, early_stopping_rounds=1)
    result = solo.cross_validate(model, X, y, groups=groups, folds=[(range(400), range(700, 1000))])
    metrics = result.report.fits[0].rounds[0].metrics
    assert (metrics["validation_0"]["rmse"], metrics["validation_1"]["rmse"]) == (1, 0)


@pytest.mark.parametrize(
    ("folds", "words"),
    [([([0, 0], [1])], "twice"), ([([0], [])], "no rows"), ([([0], [99])], "bounds"), ([], "no split"), (2.5, "float")],
)
def test_bad_splits_are_refused(solo, folds, words):
    with pytest.raises(dtrain.InputError, match=words):
        solo.cross_validate(dtrain.DaskXGBRegressor(), *table(20), folds=folds)


def test_commands_split_by_time(rig, tmp_path, monkeypatch):
    def run(*arguments):
        shared = ["rows.csv", "--label", "y", "--task", "regress", "-p", "n_estimators=1", "--json"]
        cluster = ["--scheduler-file", str(rig.file)]
        return json.loads(CliRunner().invoke(command, [*arguments, *shared, *cluster], catch_exceptions=False).stdout)

    monkeypatch.chdir(tmp_path)
    month = np.random.default_rng(0).permutation(np.repeat([1, 2, 3, 4], [70, 10, 10, 10]))
    pd.DataFrame({"day": [f"2024-0{m}-15" for m in month], "shop": "a", "y": month}).to_csv("rows.csv", index=False)
    run("cv", "--time-column", "day", "--folds", "3", "-o", "scores.csv")
    scores = pd.read_csv("scores.csv", skip_blank_lines=False)
    np.testing.assert_array_equal(scores.fold.fillna(-1), month - 2)
    assert (scores.prediction[month == 2] == 1).all() and scores.prediction[month == 1].isna().all()
    report = run("fit", "--time-column", "day", "--valid-fraction", "0.3")
    assert report["rounds"][0]["metrics"]["validation_0"]["rmse"] == pytest.approx(np.sqrt((1 + 4 + 9) / 3))
    with pytest.raises(dtrain.InputError, match="4 distinct values"):
        run("cv", "--time-column", "day", "--folds", "4")
    with pytest.raises(dtrain.InputError, match="dates or numbers"):
        run("cv", "--time-column", "shop")
