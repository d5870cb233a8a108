"""scikit-learn's contract: cloning, searches in child processes, the fitted attributes and its estimator checks."""

import io
import os
import pickle

import joblib
import numpy as np
import pytest
import xgboost
from harness import cli, table
from joblib.externals.loky import get_reusable_executor
from sklearn.base import clone
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import dtrain


@pytest.fixture(scope="module", autouse=True)
def _end_children():
    yield
    get_reusable_executor().shutdown()


def test_attributes_describe_the_callers_columns(model, orders, tmp_path):
    model.save_model(tmp_path / "model.json")
    (loaded := dtrain.DaskXGBClassifier()).load_model(tmp_path / "model.json")
    for each in (model, loaded):
        assert each.feature_names_in_.tolist() == list(orders[0]) and each.n_features_in_ == 5
    gains = loaded.set_params(importance_type="total_gain").get_booster().get_score(importance_type="total_gain")
    starts = ["id", "placed", "city", "shop", "size"]
    expected = np.array([sum(gain for name, gain in gains.items() if name.startswith(start)) for start in starts])
    np.testing.assert_allclose(loaded.feature_importances_, expected / expected.sum(), rtol=1e-5)


def test_clone_keeps_the_client_and_a_pickle_does_not(solo):
    model = dtrain.DaskXGBRegressor()
    model.limits, model.client = dtrain.Limits(timeout=300), solo.client
    copy = clone(make_pipeline(model))[0]
    assert copy.limits == model.limits and copy.client is solo.client
    joblib.dump(copy, dumped := io.BytesIO())
    for saved in (pickle.dumps(copy), dumped.getvalue()):
        assert b"inproc" not in saved and b"distributed" not in saved


@pytest.mark.long
@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_children_refuse_a_cluster_that_they_cannot_reach(solo, rig, backend):
    model = dtrain.DaskXGBRegressor()
    model.client = solo.client if backend == "loky" else rig.client
    with joblib.parallel_config(backend=backend), pytest.raises(dtrain.ClusterUnavailable, match="threading"):
        cross_validate(model, *table(100), cv=2, n_jobs=2, error_score="raise")


@pytest.mark.parametrize("backend", ["loky", "threading", pytest.param("dask", marks=pytest.mark.long)])
def test_search_stays_on_the_current_cluster(rig, backend):
    X, y = table(300)
    with rig.trainer() as trainer, rig.client.as_current():
        before = {job.id for job in trainer.jobs()}
        model = make_pipeline(dtrain.DaskXGBRegressor(n_estimators=2))
        with joblib.parallel_config(backend=backend):  # the last fit is sent from one of joblib's threads
            cross_validate(model, X, y, cv=3, n_jobs=2, pre_dispatch=2, error_score="raise")
        assert sum(job.info.kind == "fit" for job in trainer.jobs() if job.id not in before) == 3


@pytest.mark.long
def test_search_stays_on_a_tls_cluster(tmp_path):
    assert cli("cluster", "up", cwd=tmp_path).returncode == 0
    try:
        with dtrain.Trainer(scheduler_file=tmp_path / "scheduler.json") as trainer:
            model = dtrain.DaskXGBRegressor(n_estimators=2)
            model.client = trainer.client
            found = cross_validate(model, *table(300), cv=2, n_jobs=2, return_estimator=True, error_score="raise")
            assert {each.report_.id for each in found["estimator"]} <= {job.id for job in trainer.jobs()}
            assert os.fsencode(tmp_path) not in pickle.dumps(found)
    finally:
        cli("cluster", "down", cwd=tmp_path)
    assert len(found["estimator"][0].predict(table(5)[0])) == 5


# These are in addition to the checks that XGBoost's own estimators fail.
@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["XGBClassifier", "XGBRegressor"])
def test_estimator_checks_pass_where_xgboosts_do(solo, name):
    def failures(estimator):
        results = check_estimator(estimator, on_fail=None, on_skip=None)
        return {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"}

    ours = getattr(dtrain, f"Dask{name}")(n_estimators=5)
    ours.client = solo.client
    excused = failures(getattr(xgboost, name)(n_estimators=5, n_jobs=1)).keys()
    unexpected = [f"{check}: {error!r}" for check, error in failures(ours).items() if check not in excused]
    assert not unexpected, "\n".join(unexpected)
