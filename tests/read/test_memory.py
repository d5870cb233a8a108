import logging

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
from harness import table
from scipy import sparse

from dtrain import DaskXGBClassifier, DaskXGBRegressor, InputError
from dtrain.core import profile

X, y = table(40_000)
X = X.assign(a=X.a.where(X.index > 17_000), n=(X.b * 3).astype(int), flag=X.c > 0)
X["word"] = pd.Series(np.array(["p", "q", "r"])[X.n % 3]).where(X.index > 17_000)
y = y ^ (X.word == "q")

FORMS = {
    "objects": lambda: (X.astype(object), list(y)),
    "nullable": lambda: (X.convert_dtypes(), y.astype("Int8")),
    "arrow-backed": lambda: (X.convert_dtypes(dtype_backend="pyarrow"), y.astype("int64[pyarrow]")),
    "categorical": lambda: (X.astype({"word": "category"}), y.astype("category")),
    "arrow": lambda: (pa.table(X), pa.array(y)),
    "reader": lambda: (pa.table(X.assign(y=y)).to_reader(999), "y"),
    "polars": lambda: (pl.from_pandas(X).cast({"word": pl.Enum(["p", "q", "r"])}), pl.Series(y)),
    "lazy": lambda: (pl.from_pandas(X).lazy(), y.to_frame()),
    "object array": lambda: (X.to_numpy(), y.to_numpy()),
}


@pytest.fixture(scope="module")
def model(solo):
    return solo.fit(DaskXGBClassifier(n_estimators=3), X, y)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_model_and_scores(solo, model, form):
    other = solo.fit(DaskXGBClassifier(n_estimators=3), *FORMS[form]())
    np.testing.assert_array_equal(other.predict_proba(X), model.predict_proba(X))
    np.testing.assert_array_equal(model.predict_proba(FORMS[form]()[0]), model.predict_proba(X))


def test_memmap(solo, tmp_path):
    np.save(tmp_path / "x.npy", X[["b", "c"]])
    mapped = solo.fit(DaskXGBClassifier(n_estimators=2), np.load(tmp_path / "x.npy", mmap_mode="r"), y)
    plain = xgboost.XGBClassifier(n_estimators=2).fit(X[["b", "c"]].values, y)
    np.testing.assert_allclose(
        mapped.predict_proba(X[["b", "c"]].values), plain.predict_proba(X[["b", "c"]].values), atol=1e-6
    )


def test_prediction_matches_columns_and_categories_by_name(model, caplog):
    expected = model.predict_proba(X)
    np.testing.assert_array_equal(model.predict_proba(X.iloc[:, ::-1].assign(extra=[[]] * len(X))), expected)
    np.testing.assert_array_equal(model.predict_proba(X[-1:]), expected[-1:])
    assert model.predict_proba(X[:0]).shape == (0, 2)
    with caplog.at_level(logging.WARNING):
        np.testing.assert_array_equal(
            model.predict_proba(X.assign(word="new")), model.predict_proba(X.assign(word=None))
        )
    assert "'word' has 40,000 cells with a category not seen" in caplog.text
    with pytest.raises(InputError, match="No column 'b'"):
        model.predict(X.drop(columns="b"))
    with pytest.raises(InputError, match="'b' holds text"):
        model.predict(X.assign(b="x"))


@pytest.mark.parametrize("integers", [False, True])
def test_accented_categories_and_awkward_names(solo, integers):
    plain = X.assign(n=X.n.astype("category")) if integers else X
    accented = plain.assign(word=X.word.map({"p": "é", "q": "ü", "r": "中"})).rename(columns={"b": "b<[1]"})
    models = [solo.fit(DaskXGBClassifier(n_estimators=3), frame, y) for frame in (plain, accented)]
    np.testing.assert_array_equal(models[0].predict_proba(plain), models[1].predict_proba(accented))


def test_wide_sparse_data_stays_sparse(rig):
    rng = np.random.default_rng(0)
    columns = np.column_stack([rng.integers(0, 5, 50_000), rng.integers(5, 100_000, (50_000, 4))])
    x = sparse.csr_matrix((rng.integers(0, 3, 250_000) * 1.0, (np.arange(250_000) // 5, columns.ravel())))
    labels = columns[:, 0] % 2
    with rig.trainer(memory="900MiB") as trainer:
        model = trainer.fit(DaskXGBClassifier(n_estimators=2, max_depth=2), sparse.csc_array(x), labels)
        scores = trainer.predict_proba(model, x)
    assert model.report_.matrix == "built"
    np.testing.assert_allclose(
        scores, xgboost.XGBClassifier(n_estimators=2, max_depth=2).fit(x, labels).predict_proba(x), atol=1e-6
    )


def test_epoch_seconds_are_named_and_dates_are_learned(solo):
    seconds = 1_700_000_000 + 10 * np.arange(2000)
    late = seconds > seconds[1003]
    assert (
        "Column 'at' has more digits"
        in solo.fit(DaskXGBClassifier(), pd.DataFrame({"at": seconds}), late).report_.notes[0]
    )
    dates = pd.DataFrame(
        {"at": pd.to_datetime(seconds[0] + 3600 * np.arange(9000), unit="s", utc=True).tz_convert("Asia/Tokyo")}
    )
    office = (dates["at"].dt.day_of_week < 5) & dates["at"].dt.hour.between(9, 16)
    model = solo.fit(DaskXGBClassifier(n_estimators=10), dates[:6000], office[:6000])
    assert model.score(dates[6000:], office[6000:]) == 1


def test_ids_are_left_out_unless_categorical(solo):
    frame = X.assign(id=[f"u{number}" for number in range(len(X))])
    report = solo.fit(DaskXGBClassifier(n_estimators=1), frame, y).report_
    assert "id" not in report.features and "Left out column 'id'" in report.notes[0]
    assert (
        "id"
        in solo.fit(DaskXGBClassifier(n_estimators=1), frame.astype({"id": "category"})[:99], y[:99]).report_.features
    )


def test_limits_are_refused_without_reading_everything(solo):
    def endless(make):
        first = make(np.arange(20_000))
        return pa.RecordBatchReader.from_batches(
            first.schema, (make(np.arange(n, n + 20_000)) for n in range(0, 10**12, 20_000))
        )

    with pytest.raises(InputError, match="more than 100,000 categories"):
        solo.fit(DaskXGBRegressor(), endless(lambda n: pa.record_batch({"w": (n // 2).astype(str), "y": n})), "y")
    with pytest.raises(InputError, match="more than 100,000 distinct"):
        solo.fit(DaskXGBClassifier(), endless(lambda n: pa.record_batch({"x": n, "y": n})), "y")
    with pytest.raises(InputError, match="limit for dense data"):
        solo.fit(DaskXGBRegressor(), np.zeros((2, profile.MAX_COLUMNS + 1)), [0, 1])
