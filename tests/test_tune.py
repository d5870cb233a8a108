"""Searches, through the Trainer and the command."""

import json
import os
import signal

import numpy as np
import optuna
import pytest
from harness import cli, table
from sklearn.metrics import roc_auc_score

from dtrain import DaskXGBClassifier, InputError
from dtrain.report.load import load_report

X, y = table(3000)
VALID = table(1000, seed=1)


def test_best_model_is_the_best_trials_and_given_parameters_stay(sized):
    given = DaskXGBClassifier(n_estimators=8, max_depth=2, eval_metric="auc")
    search = sized.tune(given, X, y, trials=5, eval_set=[VALID], name="five")
    best, trials = search.best_estimator_, search.report.trials
    assert search.best_score_ == search.study.best_value == max(trial.score for trial in trials) and len(trials) == 5
    assert roc_auc_score(VALID[1], best.predict_proba(VALID[0])[:, 1]) == pytest.approx(search.best_score_, abs=1e-6)
    assert search.best_params_ == search.study.best_params and "max_depth" not in search.best_params_
    assert (best.max_depth, best.subsample, given.subsample) == (2, search.best_params_["subsample"], None)
    assert best.report_.phases["place"] == 0 and len(search.report.to_frame()) == 5


def test_failed_and_pruned_trials_are_recorded_and_the_search_goes_on(solo, tmp_path):
    class PruneTheLast(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 2

    study = optuna.create_study(pruner=PruneTheLast())
    space = lambda trial: {"max_depth": [-1, 2, 3][trial.number], "gamma": trial.suggest_float("gamma", 0, 1)}  # noqa: E731
    search = solo.tune(DaskXGBClassifier(n_estimators=9), X, y, trials=3, space=space, study=study)
    trials = sorted(search.report.trials, key=lambda trial: trial.number)
    assert [(trial.state, trial.rounds) for trial in trials] == [("failed", 0), ("complete", 9), ("pruned", 1)]
    assert [trial.state.name for trial in study.trials] == ["FAIL", "COMPLETE", "PRUNED"]
    search.report.save_html(tmp_path / "page.html")
    assert "max_depth" in trials[0].message and "1 pruned, 1 failed" in (tmp_path / "page.html").read_text()


def test_ctrl_c_keeps_the_best_so_far(sized):
    def space(trial):
        if trial.number == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return {"n_estimators": 2 if trial.number < 4 else 10**6, "early_stopping_rounds": 10**6}

    search = sized.tune(DaskXGBClassifier(), X, y, space=space)
    assert search.report.status == "KeyboardInterrupt" and search.best_estimator_.n_estimators == 2


def test_budget_ends_the_trials_that_are_running(solo):
    endless = DaskXGBClassifier(n_estimators=10**6, early_stopping_rounds=10**6)
    search = solo.tune(endless, X, y, budget="1s")
    assert search.report.status == "ok" and np.isfinite(search.best_score_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"max_depth": (5, 2)}}, "list of choices"),
        ({"space": {"gamma": (0, 2, "log")}}, "above zero"),
        ({"space": {"max_dept": (1, 2)}}, "Did you mean 'max_depth'"),
        ({"trials": 0}, "1 or more"),
        ({"valid_fraction": 1}, "between 0 and 1"),
    ],
)
def test_bad_search(solo, options, message):
    with pytest.raises(InputError, match=message):
        solo.tune(DaskXGBClassifier(), X, y, **options)


def test_command(tmp_path):
    X.assign(y=y).to_csv(tmp_path / "data.csv", index=False)
    search = ["--search", "max_depth=2..3", "--search", "eta=0.1..1.0..log", "--search", "max_bin=8,16"]
    done = cli(
        "tune", "data.csv", "--label", "y", "--trials", 3, "-p", "n_estimators=4", *search, "--json", cwd=tmp_path
    )
    report = json.loads(done.stdout)
    (model := DaskXGBClassifier()).load_model(tmp_path / "model.json")
    assert (
        report["best"]["score"] == min(trial["score"] for trial in report["trials"]) and "Best logloss" in done.stderr
    )
    assert report["best"]["params"]["max_bin"] in (8, 16) and model.get_booster().num_boosted_rounds() <= 4
    (tmp_path / "run.json").write_text(done.stdout)
    assert load_report(tmp_path / "run.json").to_dict() == report
