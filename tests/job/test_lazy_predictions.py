"""Predictions on collections that the workers read or hold are ordinary tasks."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from harness import HOG, eventually, table

import dtrain
from dtrain.job import supply

X, y = table(4000)
MODEL = xgboost.XGBClassifier(n_estimators=3).fit(X.values, y)
LAZY = da.random.default_rng(0).random((8000, 4), chunks=(1000, 4))
EXPECTED = MODEL.predict_proba(LAZY.compute(scheduler="sync"))


@pytest.fixture(autouse=True)
def _collect(rig):
    yield
    # A failed task's traceback holds its collection, and becomes garbage only once the client has let go of the task.
    eventually(lambda: gc.collect() >= 0 and not rig.held())


def test_nothing_is_computed_until_asked_and_the_graph_has_no_model(rig, trainer, tmp_path):
    def part(number):
        (tmp_path / str(number)).touch()
        return X[number::4]

    large = xgboost.XGBClassifier(n_estimators=200).fit(X, y)
    frame = dd.from_map(part, range(4), meta=X[:0])
    predicted = trainer.predict(large, frame)
    assert not list(tmp_path.iterdir())
    frame.assign(p=predicted).to_parquet(tmp_path / "out", compute_kwargs={"scheduler": rig.client})
    written = pd.read_parquet(tmp_path / "out").sort_index()
    np.testing.assert_array_equal(written.p, large.predict(X))
    sizes = rig.client.run_on_scheduler(
        lambda dask_scheduler: [len(__import__("pickle").dumps(t.run_spec)) for t in dask_scheduler.tasks.values()]
    )
    assert 0 < sum(sizes) < 5000


def test_margins_go_with_their_partitions(rig, trainer):
    scores = trainer.predict(MODEL, LAZY, output_margin=True, base_margin=LAZY[:, 0])
    values = LAZY.compute(scheduler="sync")
    expected = MODEL.predict(values, output_margin=True, base_margin=values[:, 0])
    np.testing.assert_allclose(scores.compute(), expected, atol=1e-6)
    recut = trainer.predict(MODEL, LAZY, output_margin=True, base_margin=LAZY[:, 0].rechunk(3000))
    np.testing.assert_allclose(recut.compute(), expected, atol=1e-6)


@pytest.mark.parametrize("origin", ["client", "workers", "both"])
@pytest.mark.parametrize("margin", [None, "column", "name"])
def test_scores_pair_with_their_frame_whose_index_repeats(rig, trainer, origin, margin):
    table = X.assign(m=X.a / 2, key=y)
    frame = dd.from_map(lambda n: table[n * 1000 : (n + 1) * 1000], range(4), meta=table[:0])
    if origin == "client":
        frame = dd.from_pandas(table, npartitions=4)
    elif origin == "both":
        frame = frame.merge(pd.DataFrame({"key": [0, 1]}), on="key")
    frame, model = frame.reset_index(drop=True), xgboost.XGBRegressor(n_estimators=2).fit(X, y)
    scores = trainer.predict(model, frame, base_margin={"column": frame.m, "name": "m"}.get(margin))
    paired = frame.assign(score=scores, difference=scores - frame.a).compute(scheduler=rig.client)
    expected = model.predict(paired[list(X)], base_margin=margin and paired.m)
    np.testing.assert_allclose(
        [scores.compute(), paired.score, paired.difference + paired.a], [expected] * 3, atol=1e-6
    )


def test_scores_of_the_clients_rows_combine_with_their_frame_and_its_arrays(rig):
    shuffled, booster = X.sample(frac=1, random_state=0), xgboost.train({}, xgboost.DMatrix(X.values, y), 2)
    frame, expected = dd.from_pandas(shuffled, npartitions=4, sort=False), booster.inplace_predict(shuffled.values)
    paired = frame.assign(score=dtrain.predict(rig.client, booster, frame))
    np.testing.assert_array_equal(paired.compute(scheduler=rig.client).score, expected)
    differences = dtrain.predict(rig.client, booster, frame.values) - frame.a.values
    np.testing.assert_array_equal(differences.compute(scheduler=rig.client), expected - shuffled.a)


def test_dask_computes_them_again_after_every_worker_has_been_replaced(rig, trainer):
    waiting, held = trainer.predict_proba(MODEL, LAZY), rig.client.persist(trainer.predict_proba(MODEL, LAZY) + 0)
    from_client = trainer.predict_proba(MODEL, da.from_array(X.values, (1000, 4)))
    np.testing.assert_array_equal(held.compute(scheduler=rig.client), EXPECTED)
    gc.collect()
    rig.launcher.stop(rig.names, gently=False)
    rig.heal()
    np.testing.assert_array_equal(waiting.compute(), EXPECTED)
    np.testing.assert_array_equal(held.compute(scheduler=rig.client), EXPECTED)
    np.testing.assert_array_equal(from_client.compute(), MODEL.predict_proba(X.values))


def test_task_that_waits_for_a_rank_can_be_cancelled_and_goes_on_when_there_is_one(rig, trainer):
    def hold(done):
        reached.set()
        return go_on.wait()

    def someone_queues(dask_worker):
        return any(session.is_queued for session in dask_worker.extensions["dtrain"].sessions.values())

    reached, go_on, scores = threading.Event(), threading.Event(), trainer.predict_proba(MODEL, LAZY)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(trainer.fit, dtrain.DaskXGBClassifier(**HOG), *table(), on_round=hold)
            assert reached.wait(60)
            unwanted = rig.client.compute(scores + 1)
            eventually(lambda: any(rig.client.run(someone_queues).values()))
            unwanted.cancel()
            for address in rig.addresses().values():
                assert rig.client.submit(abs, -1, workers=[address], pure=False).result(30) == 1
            wanted = rig.client.compute(scores)
        finally:
            go_on.set()
    np.testing.assert_array_equal(wanted.result(60), EXPECTED)


@pytest.mark.parametrize("where", ["trainer", "solo"])
def test_client_forgets_the_model_with_the_prediction(request, where):
    trainer = request.getfixturevalue(where)
    trainer.predict(MODEL, LAZY).compute()
    trainer.predict(MODEL, trainer.client.persist(dd.from_pandas(X, npartitions=2))).compute()
    own = supply._kept[os.getpid(), trainer.client.id]
    eventually(lambda: gc.collect() >= 0 and not own)


def test_wrong_columns_are_refused_at_once_and_wrong_cells_when_computed(trainer):
    with pytest.raises(dtrain.InputError, match="takes 4 columns"):
        trainer.predict(MODEL, LAZY[:, :3])
    with pytest.raises(dtrain.InputError, match="holds inf"):
        trainer.predict(MODEL, da.full((99, 4), np.inf)).compute()


@pytest.mark.parametrize(("frozen", "error"), [(False, dtrain.TrainingFailed), (True, dtrain.FitStalled)])
def test_rank_that_dies_or_freezes_fails_the_task_and_not_the_worker(rig, frozen, error):
    def strike():
        while not done.wait(0.3):
            for rank in (rank for name in rig.names for rank in rig.ranks(name)):
                rank.suspend() if frozen else rank.kill()

    pids, done = [rig.process(name).pid for name in rig.names], threading.Event()
    slow = xgboost.XGBRegressor(n_estimators=300, max_depth=8).fit(X.values, y)
    with rig.trainer(stall_timeout=1.5) as trainer:
        values = trainer.explain(slow, da.random.default_rng(0).random((300_000, 4), chunks=(100_000, 4)))
        (striker := threading.Thread(target=strike)).start()
        try:
            with pytest.raises(error, match="rank"):
                values.compute()
        finally:
            done.set()
            striker.join()
    for rank in (rank for name in rig.names for rank in rig.ranks(name)):
        rank.kill()
    assert [rig.process(name).pid for name in rig.names] == pids


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_scores_of_the_clients_rows_outlive_their_own_collection(rig, trainer, method):
    scores = getattr(trainer, method)(MODEL, dd.from_pandas(X, npartitions=3))
    parts = list(np.ravel(scores.to_delayed()))
    del scores
    gc.collect()
    rig.client.run_on_scheduler(bool)
    found = np.concatenate(rig.client.gather(rig.client.compute(parts)))
    np.testing.assert_array_equal(found, getattr(MODEL, method)(X.values))
