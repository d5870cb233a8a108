"""Parquet gives the features that pandas and Dask read from it."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import read

from dtrain import Files
from dtrain.read.encode import Encoder
from dtrain.read.files import FileSource

N = np.arange(12)
FRAME = pd.DataFrame({"x": N * 1.5, "id": N[::-1] * 7, "k": N % 3 * 5, "s": ["a b", "c/d"] * 6, "y": N % 4})


def assert_reads_as(paths, frame, label="y", **options):
    found, expected = read(paths, label, **options), read(frame, label)
    assert list(found.schema.features.items()) == list(expected.schema.features.items())
    assert {name: (known.dtype, set(known.names)) for name, known in found.schema.categories.items()} == {
        name: (known.dtype, set(known.names)) for name, known in expected.schema.categories.items()
    }
    for schema in (found.schema, expected.schema):  # a model of either scores both alike
        rows = [read(paths, schema=schema, **options).x, read(frame, schema=schema).x]
        np.testing.assert_array_equal(*(x[x[:, 0].argsort()] for x in rows))


FRAMES = {
    "named index": FRAME.set_index("id"),
    "two levels": FRAME.set_index(["id", "s"]),
    "unnamed index": FRAME.set_axis(N[::-1] ** 2),
    "named range": FRAME.rename_axis("row"),
    "index that is also a column": FRAME.set_index("id", drop=False),
    "dates as index": FRAME.set_axis(pd.date_range("2024", periods=12, name="day")),
    "types": FRAME.astype({"k": "Int8", "s": "category"}).assign(t=pd.date_range("2024", periods=12, tz="Asia/Tokyo")),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_frame_reads_back_as_in_pandas_and_dask(tmp_path, name):
    FRAMES[name].to_parquet(path := tmp_path / "one.parquet")
    assert_reads_as(path, pd.read_parquet(path))
    if name not in ("two levels", "index that is also a column"):
        dd.from_pandas(FRAMES[name], 2).to_parquet(tmp_path / "parts", write_metadata_file=True)
        assert_reads_as(tmp_path / "parts/*", dd.read_parquet(tmp_path / "parts").compute())


def test_columns_of_several_levels_are_named_as_in_a_frame(tmp_path):
    frame = FRAME.set_axis(pd.MultiIndex.from_product([["top"], FRAME.columns]), axis=1)
    frame.to_parquet(path := tmp_path / "one.parquet")
    assert_reads_as(path, pd.read_parquet(path), "top y")


def test_a_zone_that_only_pandas_metadata_has(tmp_path):
    table = pa.table(FRAMES["types"][["x", "t", "y"]])
    with pq.ParquetWriter(path := tmp_path / "one.parquet", table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"pandas": json.dumps(table.schema.pandas_metadata)})
    assert_reads_as(path, FRAMES["types"][["x", "t", "y"]])


def test_an_index_can_be_named_for_a_role_or_kept(tmp_path):
    FRAME.set_index(["y", "k", "id"]).to_parquet(path := tmp_path / "one.parquet")
    source = FileSource(Files(path), {"label": "y", "group": "k"}, keep=["id"])
    ((batch, kept),) = source.pieces_with_kept(Encoder())
    assert batch.names == ("x", "s") and kept["id"].to_pylist() == FRAME.id.tolist()
    np.testing.assert_array_equal([batch.roles["label"], batch.roles["group"]], [FRAME.y, FRAME.k])


@pytest.mark.parametrize("on_workers", [False, True])
@pytest.mark.parametrize("frame", [FRAME, FRAME.assign(k=["01", "02"] * 6), FRAME.assign(k=["01", "x"] * 6)])
def test_folders_are_the_columns_that_pandas_and_dask_read(tmp_path, frame, on_workers):
    frame.to_parquet(root := tmp_path / "run=5" / "table", partition_cols=["k", "s"])
    files = sorted(map(str, root.rglob("*.parquet")))
    for paths in (root, files, files[0]):
        assert_reads_as(paths, pd.read_parquet(paths), on_workers=on_workers)
    assert_reads_as(f"{root}/*/*/*.parquet", pd.read_parquet(files), on_workers=on_workers)
    for paths in (f"{root}/*/*/*.parquet", files[:2]) if frame is FRAME else ():  # Dask loses a value such as 01
        assert_reads_as(paths, dd.read_parquet(paths).compute(), on_workers=on_workers)


def test_an_index_that_became_a_folder_is_no_feature(tmp_path):
    FRAME.set_index("k").to_parquet(tmp_path, partition_cols=["k"])
    assert_reads_as(tmp_path, pd.read_parquet(tmp_path))


def test_one_file_of_a_table_is_scored_with_its_folders(tmp_path):
    FRAME.assign(k=[None, "b"] * 6).to_parquet(tmp_path, partition_cols=["k"])
    trained = read(tmp_path, "y")
    np.testing.assert_array_equal(trained.x[:, -1], [np.nan] * 6 + [0] * 6)
    np.testing.assert_array_equal(read(next(tmp_path.glob("k=b/*")), schema=trained.schema).x, trained.x[6:])


def test_folders_of_text_files_are_typed_as_cells_are(save, tmp_path):
    for year in (2020, 2021):
        save("x,y\n1,2\n", f"year={year}/part.csv")
    trained = read(tmp_path, "y")
    assert trained.x.tolist() == [[1, 2020], [1, 2021]]
    assert read(tmp_path / "*/*.csv", "y").schema.columns == ["x"]  # as in Dask
    np.testing.assert_array_equal(read(tmp_path / "*/*.csv", schema=trained.schema).x, trained.x)
