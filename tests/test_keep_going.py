"""Checkpoints, recovery, named datasets, data beyond memory, cross-validation and search."""

import json
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import optuna
import pandas as pd
import pytest
import xgboost
from harness import ROWS, at_phase, cli, eventually, table
from sklearn.metrics import log_loss

import dtrain
from dtrain import DaskXGBClassifier, DaskXGBRegressor, InputError

X, y = table(digits=4)
VALID = table(2000, seed=1)


def interrupt_at(index):
    def on_round(done):
        if done.index == index:
            raise KeyboardInterrupt

    return on_round


def same(first, second):
    np.testing.assert_allclose(first.predict_proba(X), second.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("from_file", [False, True])
def test_resume_keeps_history_and_early_stopping(trainer, solo, tmp_path, from_file):
    def model(rounds=100):
        return DaskXGBClassifier(n_estimators=rounds, learning_rate=1, max_depth=8, early_stopping_rounds=4)

    whole = trainer.fit(model(), X, y, eval_set=[VALID])
    cut = whole.best_iteration + 3  # two rounds of patience are already spent
    path = tmp_path / "checkpoint"
    trainer.fit(model(cut), X, y, eval_set=[VALID], checkpoint=path)
    resumed = solo.fit(model(), X, y, eval_set=[VALID], resume=path if from_file else dtrain.Checkpoint.load(path))
    assert [done.index for done in resumed.report_.rounds] == [cut, cut + 1]
    assert resumed.best_iteration == whole.best_iteration
    assert resumed.evals_result()["validation_0"]["logloss"] == pytest.approx(
        whole.evals_result()["validation_0"]["logloss"]
    )
    same(resumed, whole)
    again = solo.fit(model(), X, y, eval_set=[VALID], resume=path, checkpoint=path)
    assert solo.fit(model(), X, y, eval_set=[VALID], resume=path).report_.rounds == []
    same(again, whole)


def test_error_carries_a_checkpoint_that_fits_only_the_same_fit(trainer):
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.fit(DaskXGBClassifier(n_estimators=6), X, y, on_round=interrupt_at(3))
    checkpoint = pickle.loads(pickle.dumps(caught.value.checkpoint))
    assert 1 <= checkpoint.rounds <= 4
    same(
        trainer.fit(DaskXGBClassifier(n_estimators=6), X, y, resume=checkpoint),
        trainer.fit(DaskXGBClassifier(n_estimators=6), X, y),
    )
    with pytest.raises(InputError, match="'max_depth' changed"):
        trainer.fit(DaskXGBClassifier(max_depth=2), X, y, resume=checkpoint)
    with pytest.raises(InputError, match="data isn't the same"):
        trainer.fit(DaskXGBClassifier(), X, y ^ (y.index == 777), resume=checkpoint)


def test_killed_client_resumes_from_its_file(rig, tmp_path):
    X.assign(y=y).to_parquet(tmp_path / "data.parquet")
    arguments = ["fit", "data.parquet", "--label", "y", "--scheduler-file", rig.file, "-p", "max_depth=2", "-p"]
    command = [sys.executable, "-m", "dtrain", *arguments, "n_estimators=999999", "--checkpoint", "kept", "-q"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        eventually((tmp_path / "kept").exists, 60)
        process.kill()
    rounds = dtrain.Checkpoint.load(tmp_path / "kept").rounds + 3
    assert cli(*arguments, f"n_estimators={rounds}", "--resume", "kept", cwd=tmp_path).returncode == 0
    (resumed := DaskXGBClassifier()).load_model(tmp_path / "model.json")
    with rig.trainer() as trainer:
        same(resumed, trainer.fit(DaskXGBClassifier(n_estimators=rounds, max_depth=2), X, y))


@pytest.mark.parametrize(("seed", "placed", "frozen"), [(0, False, False), (1, True, False), (2, False, True)])
def test_recovery_gives_the_undisturbed_model(rig, seed, placed, frozen):
    victim, at = rig.process(f"w{seed}"), [random.Random(seed).randrange(11)]

    def strike(done):
        if done.index in at:
            at.clear()
            victim.suspend() if frozen else victim.kill()

    with rig.trainer(stall_timeout=1.5 if frozen else 60) as trainer:
        calm = trainer.fit(DaskXGBClassifier(n_estimators=12), X, y)
        data = [trainer.place(X, y)] if placed else [X, y]
        try:
            model = trainer.fit(DaskXGBClassifier(n_estimators=12), *data, eval_set=[VALID], on_round=strike, retries=1)
        finally:
            frozen and victim.resume()
        same(model, calm)
        assert [each.error for each in model.report_.recoveries] == ["FitStalled" if frozen else "WorkerLost"]
        assert [done.index for done in model.report_.rounds] == list(range(12))
        assert sorted(worker.rows > 0 for worker in model.report_.workers) == [True, True]
        assert len(trainer.predict(model, data[0])) == ROWS


@pytest.mark.parametrize("placed", [False, True])
def test_recovery_refuses_a_source_that_has_changed(rig, trainer, placed):
    values = X.to_numpy(copy=True)

    def strike():
        values[5, 0] += 1
        rig.process("w0").kill()

    data = [trainer.place(values, y)] if placed else [values, y]
    with at_phase("boost", strike), pytest.raises(InputError, match="has changed"):
        trainer.fit(DaskXGBClassifier(), *data, retries=1)


def test_named_dataset_serves_other_processes(rig, trainer, tmp_path):
    X.assign(y=y).to_csv(tmp_path / "data.csv", index=False)
    where = ["--scheduler-file", rig.file]
    assert cli("place", tmp_path / "data.csv", "--label", "y", "--name", "[b]ig", *where).returncode == 0
    (tmp_path / "data.csv").unlink()
    with pytest.raises(InputError, match="already a dataset"):
        trainer.place(X, y, name="[b]ig")
    model = trainer.fit(DaskXGBClassifier(n_estimators=2), trainer.dataset("[b]ig"))
    same(model, trainer.fit(DaskXGBClassifier(n_estimators=2), X, y))
    arguments = ["--dataset", "[b]ig", "-p", "n_estimators=2", "--ranks", 3, "--json"]
    report = json.loads(cli("fit", *arguments, *where, cwd=tmp_path).stdout)
    assert (report["matrix"], report["rows"], report["phases"]["place"]) == ("cached", ROWS, 0)
    assert "[b]ig     60,000" in cli("datasets", *where).stdout
    trainer.place(X[:9], y[:9], name="[b]ig", replace=True)
    assert [(info.name, info.rows) for info in trainer.datasets()] == [("[b]ig", 9)]
    assert cli("datasets", "--drop", "[b]ig", *where).stdout == "No datasets.\n"


def test_named_dataset_expires_only_when_unused(rig, trainer):
    data = trainer.place(X, y, name="brief", expires_after=2)
    trainer.fit(DaskXGBClassifier(n_estimators=3), data, on_round=lambda done: __import__("time").sleep(1))
    assert trainer.dataset("brief").rows == ROWS
    rig.assert_clean()
    with pytest.raises(InputError, match="may have expired"):
        trainer.dataset("brief")


def test_named_dataset_that_has_lost_a_worker(rig, trainer):
    trainer.place(X, y, name="frail")
    rig.launcher.stop(["w2"], gently=False)
    with pytest.raises(dtrain.WorkerLost, match="w2"):
        trainer.dataset("frail")
    assert not trainer.datasets()[0].whole
    trainer.drop_dataset("frail")


@pytest.mark.long
def test_matrix_too_large_for_memory_goes_to_disk_and_leaves_no_file(new_rig, solo):
    rig = new_rig()
    rng = np.random.default_rng(0)
    values = rng.integers(0, 4, (600_000, 120), np.int8).astype(np.float16)
    values[::2, 5] = np.nan
    labels = values[:, 0] + rng.random(len(values)) > 2

    def cached():
        return list(rig.folder.glob("*/*/*/dtrain-cache-*/*"))

    def model(rounds=2):
        return DaskXGBClassifier(n_estimators=rounds, max_depth=3)

    with rig.trainer() as trainer:
        usual = trainer.fit(model(), values, labels)
        idle = trainer.fit(model(), values[:9], labels[:9]).report_.rounds[0].rss_bytes
    budget = max(idle.get(f"worker {name}", 0) + idle.get(f"rank {name}", 0) for name in rig.names) + (170 << 20)
    with rig.trainer(memory=budget) as trainer, trainer.place(values, labels) as data:
        fitted = trainer.fit(model(), data)
        assert fitted.report_.matrix == "on disk" and "from its disk" in fitted.report_.notes[0] and cached()
        np.testing.assert_allclose(fitted.predict_proba(values[:9999]), usual.predict_proba(values[:9999]), atol=1e-6)
        with pytest.raises(dtrain.WorkerLost):
            trainer.fit(model(999), data, on_round=lambda done: rig.process("w0").kill())
        left = cached()
        rig.heal()
        trainer.fit(model(), values[:9], labels[:9])
    assert all("w0" in path.parts for path in left)
    eventually(lambda: not cached())


@pytest.mark.parametrize("kind", ["plain", "stratified", "grouped"])
def test_cross_validation_equals_fitting_each_fold_by_hand(trainer, kind):
    features, labels = table()
    groups = np.array(list("pqrstu"))[np.arange(ROWS) % 6] if kind == "grouped" else None
    result = trainer.cross_validate(
        DaskXGBClassifier(n_estimators=3), features, labels, folds=3, stratified=kind == "stratified", groups=groups
    )
    assert [fit.phases["place"] for fit in result.report.fits] == [0, 0, 0]
    for fold in range(3):
        held = result.folds == fold
        plain = xgboost.XGBClassifier(n_estimators=3).fit(features[~held], labels[~held])
        np.testing.assert_allclose(result.proba[held], plain.predict_proba(features[held]), atol=1e-6)
        assert result.scores["logloss"][fold] == pytest.approx(log_loss(labels[held], result.proba[held]), abs=1e-6)
        assert held.sum() == pytest.approx(ROWS / 3, abs=8)
        assert kind != "stratified" or labels[held].sum() == pytest.approx(labels.sum() / 3, abs=4)
        assert kind != "grouped" or len(set(groups[held])) == 2


def test_more_folds_than_groups(trainer):
    with pytest.raises(InputError, match="too few rows or groups"):
        trainer.cross_validate(DaskXGBRegressor(n_estimators=1), X, y, folds=3, groups=y)


def test_cv_command(tmp_path):
    X.assign(y=X.a * 2)[:500].to_csv(tmp_path / "data.csv", index=False)
    done = cli(
        "cv", "data.csv", "--label", "y", "--folds", 3, "--early-stop", 2, "--json", "-o", "oof.csv", cwd=tmp_path
    )
    out_of_fold = pd.read_csv(tmp_path / "oof.csv")
    errors = ((out_of_fold.prediction - X.a[:500] * 2) ** 2).groupby(out_of_fold.fold).mean() ** 0.5
    assert json.loads(done.stdout)["scores"]["rmse"] == pytest.approx(errors.tolist(), rel=1e-4)


def test_pruned_and_failed_trials_cost_the_next_one_nothing(trainer):
    matrices = []

    def objective(trial):
        def on_round(done):
            trial.report(done.metrics["validation_0"]["logloss"], done.index)
            if trial.should_prune():
                raise optuna.TrialPruned
            if trial.number == 2:
                raise ArithmeticError

        model = DaskXGBClassifier(n_estimators=6, learning_rate=trial.suggest_float("rate", 0.001, 1, log=True))
        matrices.append(trainer.fit(model, data, eval_set=[valid], on_round=on_round).report_.matrix)
        return model.evals_result()["validation_0"]["logloss"][-1]

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=optuna.pruners.MedianPruner(3))
    with trainer.place(X, y) as data, trainer.place(*VALID) as valid:
        study.optimize(objective, n_trials=12, catch=ArithmeticError)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED", "FAIL"}
    assert matrices == ["built"] + ["cached"] * (len(matrices) - 1) and len(matrices) > 3


@pytest.mark.parametrize("lacking", ["format", "rounds", "history", "data", "params"])
def test_damaged_checkpoint_is_named(trainer, tmp_path, lacking):
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.fit(DaskXGBClassifier(n_estimators=6), X, y, on_round=interrupt_at(3))
    caught.value.checkpoint.save(tmp_path / "whole")
    with zipfile.ZipFile(tmp_path / "whole") as whole, zipfile.ZipFile(tmp_path / "damaged", "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, whole.read(name).replace(f'"{lacking}": '.encode(), b'"other": '))
    with pytest.raises(InputError, match=f"damaged: '{lacking}'"):
        dtrain.Checkpoint.load(tmp_path / "damaged")
