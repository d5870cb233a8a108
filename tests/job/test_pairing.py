"""Each row keeps its own label, weight and margin, whatever steps the collections share."""

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest

from dtrain import DaskXGBRegressor, InputError
from dtrain.read.collections import FEATURES
from dtrain.read.graphs import Evaluation, joint_graph

ROWS = 400
FRAME = pd.DataFrame({"a": np.arange(ROWS) % 20, "k": np.arange(ROWS) % 7, "spare": np.arange(ROWS)[::-1]})
FRAME["y"] = FRAME.a * 10.0
COLUMNS = ["a", "k"]


def scramble(part):
    return part.sample(frac=1).reset_index(drop=True)


def lookup(partitions):
    return dd.from_pandas(pd.DataFrame({"k": range(7), "z": range(7)}), npartitions=partitions)


STEPS = {
    "random order": lambda d: d.map_partitions(scramble),
    "random order, filtered": lambda d: (s := d.map_partitions(scramble))[s.spare > 50],
    "sample": lambda d: d.sample(frac=0.9),
    "random_split": lambda d: d.random_split([0.9, 0.1], shuffle=True)[0],
    "shuffle": lambda d: d.shuffle("k", ignore_index=True),
    "drop_duplicates": lambda d: d.drop_duplicates(),
    "sort_values": lambda d: d.sort_values("k"),
    "set_index": lambda d: d.assign(i=d.spare % 9).set_index("i"),
    "merge": lambda d: d.merge(lookup(3), on="k"),
    "merge, then sort": lambda d: d.merge(lookup(3), on="k").sort_values("z"),
    "delayed": lambda d: dd.from_delayed([dask.delayed(scramble)(p) for p in d.to_delayed()], meta=FRAME[:0]),
}
FORMS = {
    "frames": lambda d: (d[COLUMNS], d.y),
    "arrays": lambda d: (d[COLUMNS].to_dask_array(), d.y.values),
    "array and series": lambda d: (d[COLUMNS].values, d.y),
    "cut differently": lambda d: (d[COLUMNS].repartition(npartitions=2), d.y),
}


@pytest.fixture(scope="module")
def client():
    quiet = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with distributed.Client(n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", **quiet) as client:
        yield client


@pytest.fixture(params=["client", "workers"])
def frame(request, client, tmp_path):
    made = dd.from_pandas(FRAME, npartitions=4)
    if request.param == "client":
        return made
    made.to_parquet(tmp_path)
    return dd.read_parquet(tmp_path)


def exact():
    return DaskXGBRegressor(n_estimators=1, learning_rate=1, reg_lambda=0, max_depth=8)


def assert_learnt(model):
    np.testing.assert_allclose(model.predict(FRAME[COLUMNS].values), FRAME.y, atol=1e-3)


# Whether Dask sorts two arrays alike depends on its estimates, so those have a test of their own.
@pytest.mark.parametrize(
    ("step", "form"), [(s, f) for s in STEPS for f in FORMS if not ("array" in f and ("sort" in s or "index" in s))]
)
@pytest.mark.long
def test_rows_keep_their_labels(frame, step, form):
    X, y = FORMS[form](STEPS[step](frame))
    model = exact().fit(X, y)
    assert_learnt(model)
    assert model.score(X, y) == pytest.approx(1)


def test_weights_and_margins_stay_with_their_rows(frame):
    d = frame.map_partitions(lambda part: scramble(part.assign(y=part.y.where(part.k > 0, -999), m=part.spare * 1.0)))
    model = exact().fit(d[COLUMNS], d.y + d.m, sample_weight=(d.k > 0) * 1.0, base_margin=d.m)
    d = d[d.k > 0]
    predicted = model.predict(d[COLUMNS], base_margin=-d.y).compute()
    np.testing.assert_allclose(predicted, 0, atol=1e-2)
    d = frame.map_partitions(scramble)
    assert exact().fit(FRAME[COLUMNS], FRAME.y).score(d[COLUMNS], d.y * (d.k > 0), d.k) == pytest.approx(1)


def test_labels_in_memory_and_delayed_tables(frame):
    assert_learnt(exact().fit(frame[COLUMNS], FRAME.y.values))
    with pytest.raises(InputError, match="rows"):
        exact().fit(frame[COLUMNS], np.append(FRAME.y, 1))
    table = dask.delayed(scramble)(frame.repartition(npartitions=1).to_delayed()[0])
    assert_learnt(exact().fit(table[COLUMNS], table["y"]))


def test_a_random_step_of_an_array(client):
    made = da.from_array(FRAME.values, chunks=(100, 4)).map_blocks(np.random.permutation, dtype=float)
    for array in (made, made.persist().map_blocks(np.random.permutation, dtype=float)):
        assert_learnt(exact().fit(array[:, :2], array[:, 3]))


def test_arrays_that_are_shuffled_apart_on_disk_are_refused():
    d = dd.from_pandas(FRAME, npartitions=4).shuffle("k", shuffle_method="disk")
    with pytest.raises(InputError, match="persist the frame first"):
        joint_graph({FEATURES: d[COLUMNS].values, "label": d.y.values})


def test_arrays_that_dask_reads_in_other_partitions_are_paired_or_refused(client, tmp_path):
    wide = FRAME.assign(**{f"c{n}": np.arange(ROWS) / (n + 1) for n in range(10)})
    dd.from_pandas(wide, npartitions=6).to_parquet(tmp_path)
    d = dd.read_parquet(tmp_path)
    X, y = d.drop(columns="y").values, d.y.values
    assert X.npartitions != y.npartitions and exact().fit(X, y).score(X, y) == pytest.approx(1)
    d = d.groupby("spare").first(split_out=3)
    with pytest.raises(InputError, match="can't be paired"):
        exact().fit(d.drop(columns="y").values, d.y.values)


def test_arrays_that_are_sorted_apart_are_refused_unless_they_are_cut_alike(client):
    def cut_at(middle):
        return dd.from_pandas(FRAME, npartitions=4).set_index("k", divisions=[0, middle, 6])

    X = cut_at(3)[["a"]].values
    assert exact().fit(X, y := cut_at(3).y.values).score(X, y) == pytest.approx(1)
    with pytest.raises(InputError, match="can't be paired"):
        exact().fit(X, cut_at(4).y.values)


def test_a_shuffle_on_disk_is_replaced_in_frames_and_refused_in_arrays_for_several_hosts():
    d = dd.from_pandas(FRAME, npartitions=4).shuffle("k", shuffle_method="disk")
    joint_graph({FEATURES: d}).check_runs_on_several_hosts()
    with pytest.raises(InputError, match="one machine's disk"):
        joint_graph({FEATURES: d.values}).check_runs_on_several_hosts()


def test_the_client_computes_each_partition_once_and_only_when_it_is_read():
    seen = []
    d = dd.from_pandas(FRAME, npartitions=4).map_partitions(lambda p: seen.append(len(p)) or p, meta=FRAME[:0])
    run = Evaluation(joint_graph({FEATURES: d[COLUMNS], "label": d.y}))
    pairs = zip(run.partitions(FEATURES), run.partitions("label"), strict=True)
    assert [len(seen) for _ in pairs] == [1, 2, 3, 4]


def test_only_the_columns_in_use_are_read():
    asked = set()

    def read(number, columns=None):
        asked.update(columns or FRAME)
        return FRAME[columns or list(FRAME)]

    d = dd.from_map(read, range(2), meta=FRAME[:0])
    run = Evaluation(joint_graph({FEATURES: d.fillna(0)[COLUMNS], "label": d.y}))
    assert len(list(run.partitions(FEATURES))) == 2 and asked == {"a", "k", "y"}


def test_sorting_the_clients_rows_sends_no_task_to_the_scheduler(client):
    d = dd.from_pandas(FRAME + 1, npartitions=4).merge(lookup(3), on="k").sort_values("spare")
    before = client.cluster.scheduler.n_tasks
    assert joint_graph({FEATURES: d[COLUMNS], "label": d.y}).on_client
    assert client.cluster.scheduler.n_tasks == before


@pytest.mark.parametrize("partitions", [1, 3])
def test_a_join_with_the_clients_table_leaves_the_callers_futures_alone(client, tmp_path, partitions):
    dd.from_pandas(FRAME, npartitions=4).to_parquet(tmp_path)
    d = dd.read_parquet(tmp_path).merge(lookup(partitions), on="k")
    mine, persisted = client.scatter("mine", hash=False), d[COLUMNS].persist()
    model = exact().fit(d[COLUMNS], d.y)
    first, second = model.predict(d[COLUMNS]), model.predict(d[COLUMNS])
    assert len(d[COLUMNS].compute()) == len(persisted.compute()) == ROWS and mine.result() == "mine"
    for predicted in (first, second):
        np.testing.assert_allclose(np.sort(predicted.compute()), np.sort(FRAME.y), atol=1e-3)
