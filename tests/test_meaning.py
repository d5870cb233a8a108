"""Parameters mean what they do in XGBoost, for the caller's columns; and the layout doesn't change the model."""

import importlib
import zipfile

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from harness import ROWS, eventually, table
from hypothesis import given
from hypothesis import strategies as st

import dtrain
from dtrain import DaskXGBClassifier, DaskXGBRanker, DaskXGBRegressor, InputError
from dtrain.core.batch import Batch, rebatch, standard_spans

X, y = table(3000)
DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(3000) % 700, "D")
# The booster's features are day, a, b, and then the day's four parts.
WIDE = pd.DataFrame({"key": [f"k{n}" for n in range(3000)], "day": DAYS, "a": X.a, "b": X.b})
TARGET = X.a + X.b + X.a * X.b + DAYS.day_of_week / 3 + DAYS.month / 4


def splits(model):
    """The columns that each tree splits on."""
    trees = model.get_booster().trees_to_dataframe().dropna(subset="Split")
    return [set(features.str.split(".").str[0]) for _, features in trees.groupby("Tree").Feature]


@pytest.mark.parametrize("constraint", [(0, 0, -1), "(0,0,-1,0)", [0, 0, -1], {"a": -1}, {"key": 1, "a": -1}])
def test_monotone_constraint_follows_the_callers_columns(solo, constraint):
    model = solo.fit(DaskXGBRegressor(n_estimators=9, monotone_constraints=constraint), WIDE, TARGET)
    by_a, by_b = (model.predict(WIDE.assign(**{c: 1.0})) - model.predict(WIDE.assign(**{c: -1.0})) for c in "ab")
    assert by_a.max() <= 0 and by_b.mean() > 1


def test_monotone_date_is_monotone_in_all_its_parts_also_when_trained_further(solo):
    model = solo.fit(DaskXGBRegressor(n_estimators=5, monotone_constraints={"day": 1}), WIDE, TARGET)
    model = solo.fit(DaskXGBRegressor(n_estimators=5), WIDE, TARGET, xgb_model=model)
    steps = np.diff(model.predict(WIDE[:700].assign(a=0.0, b=0.0)))
    assert steps.min() >= 0 and steps.max() > 0


@pytest.mark.parametrize("groups", [[[0, 1, 2], [3]], "[[1, 2], [3]]", [["key", "day", "a"], ["b"]]])
def test_interaction_constraint_follows_the_callers_columns(solo, groups):
    used = splits(solo.fit(DaskXGBRegressor(n_estimators=20, interaction_constraints=groups), WIDE, TARGET))
    assert {"day", "a"} in used and all(columns <= {"day", "a"} or columns == {"b"} for columns in used)


def test_feature_weights_follow_the_callers_columns(solo):
    model = DaskXGBRegressor(n_estimators=9, colsample_bytree=0.15, feature_weights=[9, 1e-6, 1e-6, 1])
    assert set().union(*splits(solo.fit(model, WIDE, TARGET))) == {"b"}


def test_constraint_follows_the_new_order_of_columns_when_training_further(solo):
    base = solo.fit(DaskXGBRegressor(n_estimators=1, learning_rate=0), WIDE, TARGET)
    further = DaskXGBRegressor(n_estimators=9, monotone_constraints=(-1,))
    solo.fit(further, WIDE[["b", "key", "a", "day"]], TARGET, xgb_model=base)
    assert (further.predict(WIDE.assign(b=1.0)) <= further.predict(WIDE.assign(b=-1.0))).all()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotone_constraints": (0, 0, 0, 0, 1)}, "X has 4 columns"),
        ({"monotone_constraints": {"a": 2}}, "1, -1 or 0"),
        ({"interaction_constraints": [["a", "z"]]}, "No column 'z'"),
        ({"feature_weights": [1, 1, 1]}, "3 entries, but X has 4"),
    ],
)
def test_parameter_that_misses_the_columns_is_refused(solo, params, message):
    with pytest.raises(InputError, match=message):
        solo.fit(DaskXGBRegressor(**params), WIDE, TARGET)


def test_missing_value_holds_for_a_loaded_model_and_when_it_is_changed(solo):
    holed = X.assign(a=X.a.where(y == 1, -999))
    plain = xgboost.XGBRegressor(n_estimators=3, missing=-999).fit(holed, TARGET + 50 * (1 - y))
    (loaded := DaskXGBRegressor(missing=-999)).load_model(plain.get_booster().save_raw())
    np.testing.assert_array_equal(loaded.predict(holed), plain.predict(holed))
    np.testing.assert_array_equal(loaded.set_params(missing=0).predict(X), plain.set_params(missing=0).predict(X))


def test_loaded_objective_keeps_its_own_parameters(solo):
    plain = xgboost.XGBRegressor(n_estimators=2, objective="reg:quantileerror", quantile_alpha=0.9).fit(X, TARGET)
    (loaded := DaskXGBRegressor(n_estimators=2)).load_model(plain.get_booster().save_raw())
    solo.fit(loaded, X, TARGET, xgb_model=loaded)
    np.testing.assert_allclose(loaded.predict(X), plain.fit(X, TARGET, xgb_model=plain).predict(X), atol=1e-5)


@pytest.mark.parametrize("metric", ["rmse", "auc"])
def test_updater_is_honoured(trainer, metric):
    fine, truth = table(digits=5)
    model = DaskXGBRegressor(n_estimators=2, max_depth=3, updater="grow_colmaker", eval_metric=metric)
    trainer.fit(model, fine, truth, eval_set=[(fine, truth)])
    plain = xgboost.train({"updater": "grow_colmaker", "max_depth": 3}, xgboost.DMatrix(fine, truth), 2)
    np.testing.assert_allclose(model.predict(fine), plain.inplace_predict(fine), atol=1e-5)


def test_new_categories_are_refused_for_training_further_and_noted_in_evaluation(solo):
    old, new = (X.assign(word=np.array(list(words))[X.index % len(words)]) for words in ("pq", "pqz"))
    base = solo.fit(DaskXGBClassifier(n_estimators=1), old, y, eval_set=[(new, y)])
    assert "'word' has 1,000 cells with a category not seen" in base.report_.notes[0]
    with pytest.raises(InputError, match="'word' has 1,000 cells with a category that xgb_model"):
        solo.fit(DaskXGBClassifier(n_estimators=1), new, y, xgb_model=base)


def test_global_config_reaches_the_rank_for_one_fit(solo):
    class Peek(xgboost.callback.TrainingCallback):
        def after_training(self, model):
            model.set_attr(seen=str(xgboost.get_config()["verbosity"]))
            return model

    def seen(**params):
        return (
            solo.fit(DaskXGBClassifier(n_estimators=1, callbacks=[Peek()], **params), X, y).get_booster().attr("seen")
        )

    with xgboost.config_context(verbosity=0):
        assert seen() == "0"
    assert [seen(), seen(verbosity=0), seen()] == ["1", "0", "1"]


def test_rank_uses_the_code_that_its_worker_has_now(new_rig, tmp_path, monkeypatch):
    rig = new_rig(1)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def fit(goal, archive=None):
        (path := tmp_path / "uploaded_loss.py").write_text(f"def loss(y, p): return p - {goal}, p * 0 + 1\n")
        if archive:
            with zipfile.ZipFile(tmp_path / archive, "w") as zipped:
                zipped.write(path, path.name)
        rig.client.upload_file(str(tmp_path / archive if archive else path))
        module = importlib.reload(importlib.import_module("uploaded_loss"))
        return trainer.fit(DaskXGBRegressor(n_estimators=20, objective=module.loss), data)

    with rig.trainer() as trainer, trainer.place(X, y) as data:
        trainer.fit(DaskXGBRegressor(n_estimators=1), data)  # so that the rank is older than the module
        models = [fit(1), fit(7), fit(4, "losses.zip")]
        assert [model.predict(X).mean() for model in models] == pytest.approx([1, 7, 4], abs=0.1)
        assert trainer.fit(models[-1], data).report_.matrix == "cached"


@given(st.lists(st.integers(1, 30_000), min_size=1, max_size=5), st.sampled_from([1, 200]))
def test_standard_spans_are_where_a_stream_is_cut(sizes, width):
    pieces = [Batch(None, np.empty((size, width), np.bool_, order="F"), {}, {}) for size in sizes]
    assert [len(span) for span in standard_spans(sum(sizes), width, sparse=False)] == [b.rows for b in rebatch(pieces)]


@pytest.mark.parametrize("ranking", [False, True])
def test_partitions_and_busy_workers_leave_a_sampled_model_the_same(rig, trainer, tmp_path, ranking):
    features, labels = table(digits=5)
    frame = features.assign(word=np.array(list("pqr"))[np.arange(ROWS) // 25_000], y=labels, q=np.arange(ROWS) % 999)
    for number, rows in enumerate([slice(7), slice(7, 45_000), slice(45_000, None)]):
        frame[rows].iloc[:, :: -1 if number else 1].to_parquet(tmp_path / f"{number}.parquet")

    def trees(rows):
        model = (DaskXGBRanker if ranking else DaskXGBClassifier)(n_estimators=3, subsample=0.5, random_state=1)
        return trainer.fit(model, rows, "y", **({"qid": "q"} if ranking else {})).get_booster().get_dump()

    expected = trees(frame)
    for name in rig.names[:2]:  # a worker with no rank is the last to be chosen
        for rank in rig.ranks(name):
            rank.kill()
        eventually(lambda: not rig.ranks(name))  # noqa: B023
        assert trees(frame) == expected
    assert trees(dtrain.Files(tmp_path, on_workers=True)) == expected
    for partitions in (2, 7):
        held = rig.client.persist(dd.from_pandas(frame, npartitions=partitions))
        assert trees(held) == expected
        rig.client.cancel(held)


@pytest.mark.parametrize("grouped", [False, True])
def test_fold_stops_early_on_a_part_of_its_training_rows(solo, grouped):
    def validate(labels):
        model = DaskXGBRegressor(learning_rate=0.8, early_stopping_rounds=2)
        return solo.cross_validate(model, X, labels, folds=3, groups=X.index % 6 if grouped else None)

    result = validate(TARGET)
    for fold in (0, 2):  # nothing about a fold's own labels may reach its model
        held = result.folds == fold
        other = validate(TARGET.where(~held, -TARGET))
        np.testing.assert_array_equal(other.predictions[held], result.predictions[held])
        assert result.scores["rmse"][fold] == pytest.approx(np.sqrt(np.mean((result.predictions - TARGET)[held] ** 2)))
    assert all(fit.best_round == len(fit.rounds) - 3 for fit in result.report.fits)


def test_training_further_with_sampling_gives_the_same_model_each_time(solo):
    base = solo.fit(DaskXGBRegressor(n_estimators=2), X, TARGET)
    models = [solo.fit(DaskXGBRegressor(n_estimators=2, subsample=0.5), X, TARGET, xgb_model=base) for _ in range(2)]
    np.testing.assert_array_equal(*(model.predict(X) for model in models))
