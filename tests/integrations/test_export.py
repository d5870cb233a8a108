"""`transform`, `to_xgboost` and `explain`, with shap and in a process that has no dtrain."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import matplotlib.pyplot
import numpy as np
import pandas as pd
import pytest
import xgboost
from harness import table
from scipy import sparse

import dtrain

FEATURES = ["placed", "city", "shop", "size%5Bkg%5D", "placed.month", "placed.day", "placed.weekday", "placed.hour"]


def test_transform_gives_the_boosters_features(model, orders, tmp_path):
    X, _ = orders
    frame = model.transform(X)
    assert list(frame) == model.get_feature_names_out().tolist() == FEATURES
    pd.testing.assert_series_equal(frame.city.astype(X.city.dtype), X.city)
    np.testing.assert_array_equal(frame["placed.weekday"], X.placed.dt.day_of_week)
    np.testing.assert_array_equal(frame["size%5Bkg%5D"].isna(), X["size[kg]"] == 0)
    pd.testing.assert_frame_equal(model.transform(X[:0]), frame[:0])
    X.to_parquet(tmp_path / "orders.parquet", index=False)
    pd.testing.assert_frame_equal(model.transform(tmp_path / "orders.parquet"), frame.reset_index(drop=True))
    lazy = model.transform(dd.from_pandas(X, 2)).compute(scheduler="sync")
    np.testing.assert_array_equal(model.to_xgboost().predict_proba(lazy), model.predict_proba(X))


def test_plain_estimator_serves_without_dtrain(model, orders, tmp_path):
    X, _ = orders
    X = X.assign(placed=X.placed.dt.tz_convert("Asia/Tokyo"), city=X.city.replace("Bern", "Lima")).iloc[:, ::-1]
    (tmp_path / "given").write_bytes(pickle.dumps((model.to_xgboost(), X)))
    manual = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
    (snippet,) = [block for block in re.findall(r"```python\n(.*?)```", manual, re.S) if "def prepare" in block]
    program = f"""
import pickle, sys
sys.modules["dtrain"] = sys.modules["dask"] = None
{snippet}
plain, X = pickle.load(open("given", "rb"))
frame = prepare(plain, X)
pickle.dump((frame, plain.predict_proba(frame), plain.labels_[plain.predict(frame)]), open("served", "wb"))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    frame, proba, labels = pickle.loads((tmp_path / "served").read_bytes())
    np.testing.assert_array_equal(frame.select_dtypes("number"), model.transform(X).select_dtypes("number"))
    np.testing.assert_array_equal(proba, model.predict_proba(X))
    np.testing.assert_array_equal(labels, model.predict(X))


@pytest.mark.parametrize("case", ["missing", "sparse", "linear", "ranker", "classes", "flags", "codes"])
def test_plain_estimator_predicts_the_same(solo, case):
    X, y = table(300, digits=0)
    arguments, kind, params = {}, dtrain.DaskXGBRegressor, {}
    match case:
        case "missing":
            params = {"missing": -1}
        case "sparse":
            X = sparse.csr_matrix(X)
        case "linear":
            X, params = X.to_numpy(), {"booster": "gblinear"}
        case "ranker":
            kind, arguments = dtrain.DaskXGBRanker, {"qid": np.arange(300) // 10}
        case "classes":
            kind, y = dtrain.DaskXGBClassifier, X.a.clip(-1, 1) + 1
        case "flags":
            X = X.assign(a=pd.Categorical(X.a > 0), b=pd.Categorical(X.b + 0.5))
        case "codes":
            X, params = X.assign(a=X.a.abs()), {"feature_types": ["c", "q", "q", "q"]}
    model = solo.fit(kind(n_estimators=3, **params), X, y, **arguments)
    plain = model.to_xgboost()
    assert type(plain).__module__ == xgboost.XGBModel.__module__
    np.testing.assert_allclose(plain.predict(model.transform(X)), model.predict(X), rtol=1e-6)
    if case == "missing":
        np.testing.assert_array_equal(plain.predict(X), model.predict(X))


def test_shap_explains_text_and_dates(model, orders):
    import shap

    matplotlib.use("agg")
    X = orders[0][:100]
    explained, ours = shap.TreeExplainer(model.to_xgboost())(model.transform(X)), model.explain(X, as_frame=True)
    assert [*explained.feature_names, "(bias)"] == list(ours) and ours.index.equals(X.index)
    np.testing.assert_allclose(explained.values, ours.iloc[:, :-1], atol=1e-5)
    np.testing.assert_array_equal(model.explain(X), ours)
    shap.plots.beeswarm(explained, show=False)
    texts = (frame := model.transform(X)).select_dtypes("category").astype("string").fillna("(missing)")
    explained.data = frame.assign(**texts).to_numpy()  # as the manual advises
    shap.plots.scatter(explained[:, "placed.hour"], color=explained, show=False)
    axes = shap.plots.scatter(explained[:, "city"], show=False)
    assert {label.get_text() for label in axes.get_xticklabels()} == {"(missing)", "Bern", "Oslo", "Rome"}
    matplotlib.pyplot.figure()
    axes = shap.plots.waterfall(explained[1], show=False)
    assert any(f"{X.city.iloc[1]} = city" in label.get_text() for label in axes.figure.axes[0].get_yticklabels())
    matplotlib.pyplot.close("all")


def test_explain_names_each_class_of_a_collection(solo):
    X, _ = table(300, digits=0)
    model = solo.fit(dtrain.DaskXGBClassifier(n_estimators=2), X, X.a.clip(-1, 1).map({-1: "x", 0: "y", 1: "z"}))
    frame = model.explain(X, as_frame=True)
    np.testing.assert_array_equal(frame["y"][[*X, "(bias)"]], model.explain(X)[:, 1])
    for hold in (lambda collection: collection, solo.client.persist):
        lazy = solo.explain(model, hold(dd.from_pandas(X, 2)), as_frame=True)
        pd.testing.assert_frame_equal(solo.client.compute(lazy).result().reset_index(drop=True), frame)
