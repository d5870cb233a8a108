"""On real GPUs, through dask-cuda. `make test-gpu` runs these, and skips them where there is none."""

import time

import numpy as np
import pytest
import xgboost
import xgboost.dask
from harness import eventually, table

import dtrain
from dtrain import DaskXGBClassifier
from dtrain.soaking.iteration import higgs_shaped
from dtrain.system import gpu

pytestmark = [pytest.mark.skipif(not gpu.visible(), reason="no GPU is visible"), pytest.mark.timeout(600)]
X, y = table(200_000)


@pytest.fixture(scope="module")
def cuda():
    with dtrain.Trainer(device="cuda") as trainer:
        yield trainer


@pytest.mark.parametrize("with_text", [False, True])
def test_same_model_as_plain_xgboost(cuda, with_text):
    features = X.assign(word=np.where(X.b > 0, "p", "q")).astype({"word": "category"}) if with_text else X
    model = cuda.fit(DaskXGBClassifier(n_estimators=5, eval_metric="auc"), features, y, eval_set=[(features, y)])
    plain = xgboost.XGBClassifier(n_estimators=5, device="cuda", enable_categorical=True).fit(features, y)
    np.testing.assert_allclose(cuda.predict_proba(model, features), plain.predict_proba(features), atol=1e-4)
    assert any(process.startswith("gpu ") for process in model.report_.rounds[0].rss_bytes)


def test_inputs_on_the_gpu(cuda):
    import cudf
    import cupy
    import dask_cudf

    expected = cuda.fit(DaskXGBClassifier(n_estimators=2), X, y).predict_proba(X)
    frame, series = cudf.from_pandas(X), cudf.from_pandas(y)
    spread = [dask_cudf.from_cudf(each, npartitions=3) for each in (frame, series)]
    for features, label in [(frame, series), (cupy.asarray(X), cupy.asarray(y)), spread, cuda.client.persist(spread)]:
        model = cuda.fit(DaskXGBClassifier(n_estimators=2), features, label)
        np.testing.assert_allclose(np.asarray(cuda.predict_proba(model, features)), expected, atol=1e-6)


def test_out_of_gpu_memory_gives_it_all_back(cuda):
    class Hog(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            import cupy

            self.held = [cupy.zeros(1 << 30, "u1") for _ in range(10_000)]

    before = [device.used_bytes() for device in gpu.visible()]
    with pytest.raises(dtrain.OutOfMemory, match=r"GPU of worker .* allocating [\d,]+ bytes"):
        cuda.fit(DaskXGBClassifier(callbacks=[Hog()]), X, y)
    eventually(lambda: all(d.used_bytes() < b + (64 << 20) for d, b in zip(gpu.visible(), before, strict=True)))
    assert cuda.fit(DaskXGBClassifier(n_estimators=1), X, y).report_.status == "ok"


def test_soak_watches_gpu_memory():
    report = dtrain.soak(iterations=12, device="cuda")
    assert any(each.process.startswith("gpu ") for each in report.growth)


def test_loss_beside_stock_with_the_times_printed(cuda):
    import dask.dataframe as dd

    features, labels = higgs_shaped(2_000_000)
    accuracy = {}
    with cuda.client.as_current():
        for package in (dtrain, xgboost.dask) * 2:
            began = time.perf_counter()
            parts = [dd.from_pandas(each, chunksize=250_000) for each in (features, labels)]
            predicted = package.DaskXGBClassifier(device="cuda").fit(*parts).predict(parts[0])
            accuracy[package] = np.mean(np.asarray(cuda.client.compute(predicted).result()) == labels)
            print(f"{package.__name__}: {time.perf_counter() - began:.2f} s")
    assert accuracy[dtrain] == pytest.approx(accuracy[xgboost.dask], abs=0.002)
