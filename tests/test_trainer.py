import inspect
import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import xgboost
from harness import ROWS, eventually, table
from sklearn.metrics import log_loss, root_mean_squared_error

import dtrain
from dtrain import DaskXGBClassifier, DaskXGBRegressor, InputError
from dtrain.read.tables import Parts


def mixed(rows=ROWS, digits=1):
    X, y = table(rows, digits=digits)
    rng = np.random.default_rng(1)
    X["city"] = pd.Categorical(rng.choice(list("pqrstu"), rows), categories=list("utsrqpz"))
    X["word"] = rng.choice(["one", "two", "three", None], rows)
    X.loc[rng.random(rows) < 0.1, "a"] = np.nan
    return X, y ^ X.city.isin(["p", "s"]).astype(int), rng.uniform(0, 2, rows).round(1)


def test_same_model_on_one_two_and_three_ranks_and_merged(solo, trainer):
    X, y, weight = mixed(digits=6)
    fits = [(solo, None), (trainer, 2), (trainer, 3), (trainer, None)]
    models = [t.fit(DaskXGBClassifier(n_estimators=80), X, y, sample_weight=weight, ranks=ranks) for t, ranks in fits]
    assert [(len(m.report_.workers), m.report_.worker_count) for m in models] == [(1, 1), (2, 2), (3, 3), (1, 3)]
    for model in models[1:]:
        np.testing.assert_allclose(model.predict_proba(X), models[0].predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_same_as_plain_xgboost_on_few_distinct_values(trainer, classes, weighted):
    X, y, weight = mixed()
    y, weight = y + (classes - 2) * (X.d > 1), weight if weighted else None
    model = trainer.fit(DaskXGBClassifier(n_estimators=8), X, y, sample_weight=weight)
    coded = X.astype({"word": "category"})
    plain = xgboost.XGBClassifier(n_estimators=8, enable_categorical=True).fit(coded, y, sample_weight=weight)
    np.testing.assert_allclose(trainer.predict_proba(model, X), plain.predict_proba(coded), atol=1e-6)


def test_loss_is_within_noise_of_plain_on_skewed_weighted_and_rare_columns(trainer):
    rng, rows = np.random.default_rng(2), 120_000
    skewed, spiked = rng.lognormal(0, 3, rows), rng.normal(size=rows) * (rng.random(rows) < 0.03)
    rare, far = (rng.random(rows) < 0.001) * 1.0, 1e6 + rng.normal(size=rows) * 50
    X = np.column_stack([skewed, spiked, rare, far])
    y = np.sin(np.log(skewed)) + 3 * np.sin(3 * spiked) + 9 * rare + (far - 1e6) / 50 + rng.normal(size=rows) / 3
    weight, train, test = (rng.lognormal(size=rows) * (1 + 20 * (skewed > 50)), slice(80_000), slice(80_000, None))
    ours = trainer.fit(DaskXGBRegressor(n_estimators=40), X[train], y[train], sample_weight=weight[train])
    plain = xgboost.XGBRegressor(n_estimators=40).fit(X[train], y[train], sample_weight=weight[train])
    losses = [root_mean_squared_error(y[test], m.predict(X[test]), sample_weight=weight[test]) for m in (ours, plain)]
    assert losses[0] < 1.02 * losses[1]


@pytest.mark.parametrize("suffix", [".json", ".ubj"])
@pytest.mark.parametrize("integers", [False, True])
def test_plain_xgboost_loads_the_model_with_categories_in_any_order(trainer, tmp_path, suffix, integers):
    X, y, _ = mixed()
    if integers:
        X["zone"] = pd.Categorical((X.b * 2).round().astype(np.int32))
    model = DaskXGBClassifier(n_estimators=5, early_stopping_rounds=2)
    trainer.fit(model, X, y, eval_set=[(X, 1 - y)])  # so that the saved model is cut
    model.save_model(path := tmp_path / f"model{suffix}")
    other = X.astype({"word": "category"})
    for name in other.select_dtypes("category"):
        backwards = other[name].cat.categories[::-1].copy(deep=True)  # XGBoost 3.2 misreads a strided view
        other[name] = other[name].cat.reorder_categories(backwards)
    plain = xgboost.XGBClassifier()
    plain.load_model(path)
    np.testing.assert_allclose(plain.predict_proba(other), model.predict_proba(X), atol=1e-6)
    loaded = DaskXGBClassifier()
    loaded.load_model(path)
    np.testing.assert_array_equal(loaded.predict_proba(other), model.predict_proba(X))


@pytest.mark.parametrize("labels", [[9, 2, 5], ["é", "ü", "中"], [True, False], [0.5, -1.5], [2**60, 2**60 + 1]])
def test_labels_come_back_as_they_were(solo, tmp_path, labels):
    X = np.arange(300)[:, None] % len(labels)
    y = [labels[value] for value in X[:, 0]]
    solo.fit(DaskXGBClassifier(n_estimators=5), X, y).save_model(tmp_path / "model.json")
    model = DaskXGBClassifier()
    model.load_model(tmp_path / "model.json")
    assert model.classes_.tolist() == sorted(labels)
    assert solo.predict(model, X).tolist() == y
    assert type(model.predict(X).tolist()[0]) is type(labels[0])


def test_every_way_of_predicting_uses_the_best_round(trainer, tmp_path):
    (X, y), valid = table(), table(2000, seed=1)
    model = trainer.fit(
        DaskXGBClassifier(max_depth=9, learning_rate=1, early_stopping_rounds=3), X, y, eval_set=[valid]
    )
    losses = model.evals_result()["validation_0"]["logloss"]
    assert model.best_iteration == model.report_.best_round == np.argmin(losses) == len(losses) - 4
    scores = trainer.predict_proba(model, valid[0])[:, 1]
    assert log_loss(valid[1], scores) == pytest.approx(min(losses), abs=1e-6)
    model.save_model(tmp_path / "model.json")
    saved = xgboost.Booster(model_file=tmp_path / "model.json")
    np.testing.assert_array_equal(saved.predict(xgboost.DMatrix(valid[0])), scores)


def test_placed_data_keeps_its_matrix_between_fits(trainer):
    X, y = table()
    with trainer.place(X, y) as data, trainer.place(X, 1 - y) as other:
        fits = [(data, {}), (other, {}), (data, {"max_depth": 2}), (data, {"max_bin": 16}), (data, {})]
        models = [trainer.fit(DaskXGBClassifier(n_estimators=3, **params), on) for on, params in fits]
        assert [model.report_.matrix for model in models] == ["built", "built", "cached", "built", "cached"]
        np.testing.assert_array_equal(trainer.predict_proba(models[4], data), models[0].predict_proba(X))
    with pytest.raises(InputError, match="released"):
        trainer.fit(DaskXGBClassifier(), data)


def test_placed_evaluation_set_may_lie_on_other_workers(trainer):
    (X, y), (big_X, big_y) = table(500), table(seed=1)
    with trainer.place(X, y) as small, trainer.place(big_X, big_y) as big:
        model = trainer.fit(DaskXGBClassifier(n_estimators=3), small, eval_set=[small, big])
    for name, (features, truth) in {"validation_0": (X, y), "validation_1": (big_X, big_y)}.items():
        assert model.evals_result()[name]["logloss"][-1] == pytest.approx(
            log_loss(truth, model.predict_proba(features)), abs=1e-6
        )


def test_nothing_is_held_the_moment_a_fit_returns(rig, trainer):
    X, y = table()
    model = trainer.fit(DaskXGBClassifier(n_estimators=2), X, y, eval_set=[(X[:9], y[:9])])
    assert [item for item in rig.held() if item.startswith("dtrain") or item in ("turn", "job")] == []
    assert model.report_.residue == []


def test_key_that_the_cluster_still_holds_is_reported_as_residue(rig, trainer):
    keys = []

    def hold_the_task(done):
        keys.extend(
            eventually(lambda: rig.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks)))[:1]
        )
        rig.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.client_desires_keys(keys, "holder"))

    model = trainer.fit(DaskXGBClassifier(n_estimators=1), *table(99), on_round=hold_the_task)
    rig.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.client_releases_keys(keys, "holder"))
    assert model.report_.residue == [str(keys[0])]


def test_scheduler_never_imports_xgboost_or_dtrain(rig, trainer):
    trainer.predict(trainer.fit(DaskXGBClassifier(n_estimators=2), *table()), table()[0])
    assert rig.client.run_on_scheduler(lambda: {"xgboost", "dtrain"} & __import__("sys").modules.keys()) == set()


def test_report(trainer):
    X, y = table()
    seen = []
    model = trainer.fit(
        DaskXGBClassifier(n_estimators=50), X, y, eval_set=[(X, y)], on_round=lambda r: seen.append(r) or r.index == 4
    )
    report = model.report_
    assert model.get_booster().num_boosted_rounds() == 5
    assert seen == report.rounds
    assert [done.metrics["validation_0"]["logloss"] for done in seen] == model.evals_result()["validation_0"]["logloss"]
    processes = {"client", "scheduler", *(f"{kind} w{n}" for kind in ("worker", "rank") for n in range(3))}
    assert all(done.rss_bytes.keys() == processes and min(done.rss_bytes.values()) > 1e7 for done in seen)
    assert list(report.phases) == ["queue", "place", "matrix", "boost", "release"]
    assert sum(report.phases.values()) == pytest.approx(report.seconds)
    facts = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (facts["status"], facts["rows"], facts["features"]["a"]) == ("ok", ROWS, "numeric")
    assert sum(worker["rows"] for worker in facts["workers"]) == ROWS


@pytest.mark.parametrize("kind", [xgboost.XGBClassifier, xgboost.dask.DaskXGBClassifier])
def test_foreign_estimator_gives_a_dtrain_one(solo, kind):
    given = kind(n_estimators=3, max_depth=2)
    model = solo.fit(given, *table(500))
    assert type(model) is DaskXGBClassifier
    assert (model.max_depth, model.get_booster().num_boosted_rounds()) == (2, 3)


X, y = table(200)


@pytest.mark.parametrize(
    ("params", "features", "labels", "options", "message"),
    [
        ({"max_dept": 3}, X, y, {}, "no parameter 'max_dept'. Did you mean 'max_depth'"),
        ({"max_depth": -3}, X, y, {}, "max_depth"),
        ({"eval_metric": "awk"}, X, y, {}, "awk"),
        ({"tree_method": "gpu_hist"}, X, y, {}, 'tree_method="hist" with device="cuda"'),
        ({"early_stopping_rounds": 2}, X, y, {}, "needs an eval_set"),
        ({"monotone_constraints": {"z": 1}}, X, y, {}, "No column 'z'"),
        ({}, X, y[:199], {}, "200 rows, but y has 199"),
        ({}, X, None, {}, "no label"),
        ({}, X, "z", {}, "No column 'z'"),
        ({}, X, y.where(y.index != 7), {}, "row 7: the label is missing"),
        ({}, X, y * 0, {}, "two classes"),
        ({}, X, y[::-1], {}, "same order"),
        ({}, X.assign(b=X.b.where(X.index != 5, np.inf)), y, {}, "row 5, column 'b' holds inf"),
        ({}, X.assign(b=1e300), y, {}, "row 0, column 'b' holds 1e"),
        ({}, X.assign(b=[[1]] * 200), y, {}, "Column 'b'"),
        ({}, X.assign(b=[1, "x"] * 100), y, {}, "Column 'b'"),
        ({}, X[["a", "a"]], y, {}, "named 'a'"),
        ({}, X[:0], y[:0], {}, "no rows"),
        ({}, X[[]], y, {}, "no column"),
        ({}, X, y, {"sample_weight": -np.ones(200)}, "weight is negative"),
        ({}, X, y, {"sample_weight": np.zeros(200)}, "nothing to learn"),
        ({}, X, y, {"eval_set": [(X, y + 5)]}, "labels 5, 6"),
        ({}, X, y, {"eval_set": [(X[["a", "b"]], y)]}, "No column 'c', 'd'"),
        ({}, X, y, {"eval_set": (X, y)}, "must be a list"),
    ],
)
def test_bad_input(trainer, params, features, labels, options, message):
    with pytest.raises(InputError, match=message) as caught:
        trainer.fit(DaskXGBClassifier(**params), features, labels, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.report) == (InputError, str(caught.value), caught.value.report)


def test_embedded_cluster_needs_no_main_guard_and_opens_no_port(tmp_path):
    (script := tmp_path / "script.py").write_text(
        """
import numpy as np, psutil, dtrain
from dask.system import CPU_COUNT
def listening(_=None):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert not [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
X = np.random.rand(50_000, 2)
with dtrain.Trainer() as trainer:
    model = trainer.fit(dtrain.DaskXGBClassifier(n_estimators=2), X, X[:, 0] > 0.5, on_round=listening)
assert model.report_.workers[0].threads == CPU_COUNT and not psutil.Process().children()
print(model.predict([[0.9, 0.1]]))
"""
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[ True]\n", "")


def test_calls_share_one_reader_thread(solo):
    """Or each would leave its freed batches in another of glibc's arenas."""
    readers = []

    def parts():
        readers.append(threading.current_thread())
        yield np.ones((9, 2))

    for _ in range(8):
        solo.place(Parts(parts)).release()
    assert len(set(readers)) < 4


def test_trainer_closes_only_what_it_opened(rig):
    with dtrain.Trainer(rig.client) as borrowed, dtrain.Trainer(scheduler_file=rig.file) as own:
        data = borrowed.place(*table(100))
    assert (rig.client.status, own.client.status) == ("running", "closed")
    assert "released" in repr(data)


def test_help_shows_every_argument():
    def arguments(method):
        return list(inspect.signature(method).parameters.values())

    assert list(map(str, arguments(dtrain.Trainer.fit)[2:])) == list(map(str, arguments(DaskXGBClassifier.fit)[1:]))
    public = [method for name, method in vars(dtrain.Trainer).items() if callable(method) and name[0] != "_"]
    assert not [method for method in public if any(each.kind == each.VAR_KEYWORD for each in arguments(method))]
