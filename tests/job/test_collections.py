import asyncio

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
import xgboost
from harness import ROWS, table
from tornado.iostream import IOStream, SSLIOStream

import dtrain
from dtrain import DaskXGBClassifier, DaskXGBRanker, DaskXGBRegressor, InputError

X, y = table()
EXPECTED = xgboost.XGBClassifier(n_estimators=3).fit(X, y).predict_proba(X)


@pytest.fixture
def client(rig):
    with distributed.Client(scheduler_file=str(rig.file)) as client:
        yield client


@pytest.fixture
def bytes_received(monkeypatch):
    """Returns how much this process has read from Dask's connections. The kernel's counters leave sockets out."""
    sizes = []
    for kind in (IOStream, SSLIOStream):

        def counted(stream, buffer, read=kind.read_from_fd):
            sizes.append(size := read(stream, buffer))
            return size

        monkeypatch.setattr(kind, "read_from_fd", counted)
    return lambda: sum(filter(None, sizes))


def frames(X=X, y=y, rows=7000):
    return dd.from_pandas(X, chunksize=rows), dd.from_pandas(y, chunksize=rows)


def from_files(folder, X=X, sizes=(0, 54_000, 3000, 3000, 0)):
    bounds = np.cumsum([0, *sizes])
    for number in range(len(sizes)):
        X.assign(y=y)[bounds[number] : bounds[number + 1]].to_parquet(folder / f"{number}.parquet")
    frame = dd.read_parquet(folder)
    return frame[list(X)], frame["y"]


KINDS = {
    "from_pandas": lambda X, folder: frames(X),
    "steps on top": lambda X, folder: (
        (frames(X)[0] + (frames(X)[0].a.min() - X.a.min())).repartition(npartitions=2),
        frames(X)[1],
    ),
    "cut differently": lambda X, folder: (frames(X, rows=42_000)[0], frames(X, rows=30_000)[1]),
    "arrays": lambda X, folder: (da.from_array(X.values, chunks=(9000, 3)), da.from_array(y.values, chunks=5000)),
    "persisted": lambda X, folder: dask.persist(*frames(X)),
    "persisted arrays": lambda X, folder: (
        da.from_array(X.values, chunks=(9000, 3)).persist(),
        da.from_array(y.values, chunks=5000),
    ),
    "half persisted": lambda X, folder: (frames(X)[0].persist(), frames(X)[1]),
    "skewed files": lambda X, folder: from_files(folder, X),
}


@pytest.mark.parametrize("kind", KINDS)
def test_collections_give_the_plain_model(client, tmp_path, kind):
    dX, dy = KINDS[kind](X, tmp_path)
    model = DaskXGBClassifier(n_estimators=3).fit(dX, dy, eval_set=[(dX, dy)], ranks=3)
    rows = [worker.rows for worker in model.report_.workers]
    assert sum(rows) == ROWS and len(rows) == 3 and max(rows) < 0.5 * ROWS
    proba, predicted = model.predict_proba(dX), model.predict(dX)
    assert isinstance(proba, da.Array) and isinstance(predicted, da.Array if "arrays" in kind else dd.Series)
    np.testing.assert_allclose(proba.compute(), EXPECTED, atol=1e-6)
    np.testing.assert_allclose((proba[:, 1] * 2).compute(), 2 * EXPECTED[:, 1], atol=1e-6)
    np.testing.assert_array_equal(predicted.compute(), EXPECTED.argmax(axis=1))
    assert model.score(dX, dy) == pytest.approx((EXPECTED.argmax(axis=1) == y).mean())


@pytest.fixture(scope="module")
def unrounded(solo):
    """Features with more distinct values than there are bins, and the scores of their fit from pandas."""
    features = X + np.random.default_rng(1).uniform(-0.04, 0.04, X.shape).astype(np.float32)
    return features, solo.fit(DaskXGBClassifier(n_estimators=3), features, y).predict_proba(features)


@pytest.mark.parametrize("kind", KINDS)
def test_collections_give_the_model_of_the_same_rows_in_pandas(client, tmp_path, unrounded, kind):
    features, expected = unrounded
    dX, dy = KINDS[kind](features, tmp_path)
    model = DaskXGBClassifier(n_estimators=3).fit(dX, dy)
    np.testing.assert_allclose(model.predict_proba(dX).compute(), expected, atol=1e-6)


def test_predictions_keep_a_shuffled_index_with_repeats_and_own_their_keys(rig, client):
    shuffled = X.set_axis(np.random.default_rng(0).integers(0, 999, ROWS))
    model = DaskXGBRegressor(n_estimators=2).fit(X, y)
    predicted = model.predict(dd.from_pandas(shuffled, npartitions=12, sort=False))
    pd.testing.assert_series_equal(predicted.compute(), pd.Series(model.predict(X), shuffled.index, name="prediction"))
    dX = frames()[0]
    np.testing.assert_array_equal(dX.assign(p=model.predict(dX)).compute().p, model.predict(X))
    assert rig.held()
    del predicted
    rig.assert_clean()


def test_no_rows_pass_through_the_scheduler(rig, client):
    def peak():
        status = client.run_on_scheduler(lambda: __import__("pathlib").Path("/proc/self/status").read_text())
        return int(status.split("VmHWM:")[1].split()[0]) << 10

    big = pd.DataFrame(np.random.default_rng(0).random((2_000_000, 4), np.float32))
    for data in (big[:1000], big):
        client.run_on_scheduler(lambda: __import__("pathlib").Path("/proc/self/clear_refs").write_text("5"))
        before = peak()
        dX, dy = frames(data, (data[0] * 4).astype(int), 50_000)
        model = DaskXGBClassifier(n_estimators=1).fit(dX, dy)
        assert model.predict_proba(dX).compute().shape == (len(data), 4)
        assert len(model.predict(dX).compute()) == len(data)
        client.cancel([dX, dy])
    assert peak() - before < 8 << 20


def test_rows_that_workers_make_never_reach_the_client(client, bytes_received):
    made = da.random.default_rng(0).random((1_000_000, 20), chunks=(100_000, 20), dtype=np.float32)
    with dtrain.Trainer(client) as trainer, trainer.place(made, made[:, 0]) as data:
        assert sum(data.rows_by_worker.values()) == 1_000_000
    assert bytes_received() < made.nbytes / 20
    fetched = made.blocks[0].compute()  # the count does see rows that arrive
    assert bytes_received() > max(0.8 * fetched.nbytes, made.nbytes / 20)


def test_mismatched_partitions_are_refused(client):
    for dX, dy in [
        (frames(rows=42_000)[0].persist(), frames(rows=30_000)[1].persist()),
        (frames()[0], frames()[1].shuffle(on_index=True, shuffle_method="tasks")),
    ]:
        with pytest.raises(InputError, match=r"rows|order"):
            DaskXGBClassifier().fit(dX, dy)


def test_error_in_the_users_graph(client):
    broken = frames()[0].persist().map_partitions(lambda part: 1 / 0, meta=X[:0])
    with pytest.raises(InputError, match="ZeroDivisionError"):
        DaskXGBClassifier().fit(broken, frames()[1])


def test_categories_and_queries_across_partitions_on_workers(client, solo):
    frame = X.assign(y=y, word=np.array(list("pqr"))[np.arange(ROWS) // 20_001], q=np.arange(ROWS) % 300)
    model = DaskXGBRanker(n_estimators=2).fit(dd.from_pandas(frame, npartitions=5).persist(), "y", qid="q")
    expected = solo.fit(DaskXGBRanker(n_estimators=2), frame, "y", qid="q")
    np.testing.assert_allclose(model.predict(frame), expected.predict(frame), atol=1e-6)


def test_files_read_by_the_workers(trainer, tmp_path):
    from_files(tmp_path)
    files = dtrain.Files(tmp_path, on_workers=True)
    model = trainer.fit(DaskXGBClassifier(n_estimators=3), files, "y")
    np.testing.assert_allclose(trainer.predict_proba(model, files), EXPECTED, atol=1e-6)
    with pytest.raises(InputError, match="No such file"):
        trainer.fit(model, dtrain.Files(tmp_path / "absent", on_workers=True), "y")


def test_asynchronous_client(rig):
    async def main():
        async with distributed.Client(scheduler_file=str(rig.file), asynchronous=True) as client:
            dX, dy = frames()
            model = await DaskXGBClassifier(n_estimators=3).fit(client.persist(dX), dy)
            return await client.compute(await model.predict_proba(dX))

    np.testing.assert_allclose(asyncio.run(main()), EXPECTED, atol=1e-6)


def test_fit_inside_a_task(new_rig):
    def task(X, y):
        return DaskXGBClassifier(n_estimators=3).fit(X, y).predict_proba(X)

    client = new_rig().client
    np.testing.assert_allclose(client.submit(task, *client.scatter([X, y])).result(), EXPECTED, atol=1e-6)
