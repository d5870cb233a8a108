"""Reading is bounded in bytes: long text is decoded a little at a time, and its names have limits."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from reading import read

from dtrain import Files, InputError
from dtrain.core import batch, prepare
from dtrain.core.slots import cut
from dtrain.read import parquet
from dtrain.read.encode import Encoder
from dtrain.read.files import FileSource

MIB = 1 << 20


def texts(codes, size=12_000):
    return pa.array([f"text {n:06} " + "a" * size for n in range(max(codes) + 1)]).take(codes)


def write(path, body, **options):
    table = pa.table({"body": body, "x": np.arange(len(body)), "y": np.arange(len(body)) % 2})
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pq.write_table)(table, path, **options)
    return path


def stream(path, encoder):
    return FileSource(Files(path), {"label": "y"}).pieces(encoder)


def digests(path):
    return [slot.digest for items in cut(stream(path, Encoder())) for slot, _ in items]


def peak_bytes(pieces):
    """Cut pieces into batches, and return the most that Arrow held at any piece, and the batches' rows."""
    before, held = pa.total_allocated_bytes(), []
    watched = (held.append(pa.total_allocated_bytes() - before) or piece for piece in pieces)
    rows = sum(each.rows for each in batch.rebatch(watched))
    return max(held), rows


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_group_size": 1500},
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"body": "DELTA_BYTE_ARRAY"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [pa.string(), pa.large_binary(), pa.string_view()], ids=str)
def test_parquet_text_is_decoded_a_little_at_a_time(tmp_path, options, kind):
    body = pa.concat_arrays([texts([0] * 3000, 1), texts(np.arange(9000) // 3000)]).cast(kind)  # 108 MB
    peak, rows = peak_bytes(stream(write(tmp_path / "data.parquet", body, **options), Encoder()))
    assert rows == 12_000
    assert peak < 64 * MIB


def test_pieces_that_repeat_long_names_are_not_all_held(tmp_path):
    path = write(tmp_path / "data.parquet", texts(np.arange(12_000) % 300))
    peak, rows = peak_bytes(stream(path, Encoder()))
    assert rows == 12_000
    assert peak < 64 * MIB
    np.testing.assert_array_equal(read(path, "y").x[:, 0], np.arange(12_000) % 300)


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_long_ids_are_left_out_and_long_categories_refused_early(tmp_path, name):
    encoder = Encoder()
    pieces = list(stream(write(tmp_path / name, texts(np.arange(6000))), encoder))
    assert encoder.profile.ids == {"body"} and encoder.profile.rows == 6000
    assert sum(column.names.nbytes for piece in pieces for column in piece.special.values()) < 32 * MIB
    with pytest.raises(InputError, match="'body' takes the names of all categories past 16 MiB"):
        list(stream(write(tmp_path / name, texts(np.arange(6000) // 2)), encoder := Encoder()))
    assert encoder.profile.rows < 4000


def test_long_labels_are_refused():
    with pytest.raises(InputError, match="limit on the names of classes"):
        read(pa.table({"x": np.arange(100), "y": texts(np.arange(100))}), "y")


def test_long_names_that_a_model_lacks_are_counted_but_not_kept(tmp_path):
    schema = read(pa.table({"body": texts([1, 3] * 5), "y": np.arange(10)}), "y").schema
    body = pa.concat_arrays([texts(np.arange(200)), pa.nulls(1, pa.string())])
    [piece] = stream(write(tmp_path / "data.parquet", body), Encoder(schema))
    assert len(piece.special[0].names) == 3
    x = prepare.features(piece, schema, unseen := Counter())
    np.testing.assert_array_equal(x[:, 0], [np.nan, 0, np.nan, 1] + [np.nan] * 197)
    assert unseen == {"body": 198}


@pytest.mark.parametrize("categorical", [False, True])
def test_care_over_a_few_long_cells_changes_no_digest(tmp_path, monkeypatch, categorical):
    rng = np.random.default_rng(0)
    body = pa.concat_arrays([texts([0], 5000), texts(rng.integers(9000, size=150_000), 1)])
    kind = texts(np.arange(len(body)) // 7000, 1)
    table = pa.table(
        {"body": body, "kind": kind.dictionary_encode() if categorical else kind, "y": rng.random(len(body))}
    )
    pq.write_table(table, path := tmp_path / "data.parquet", row_group_size=40_000)
    careful = digests(path)
    monkeypatch.setattr(parquet, "_safe_rows", lambda reader, groups, text, most: most)
    assert careful == digests(path)


def test_a_row_past_the_limit_is_refused(save):
    rows = "x,body,y\n" + "1,a,0\n2,b,1\n" * 100
    assert len(read(save(f"{rows}3,{'c' * (MIB - 10)},0\n"), "y").x) == 201
    for size in (4 * MIB, 30 * MIB):
        with pytest.raises(InputError, match=r"data.csv has a row of more than 1 MiB"):
            read(save(f"{rows}3,{'c' * (size + MIB // 2)},0\n"), "y")


def test_pieces_of_wide_rows_are_bounded(save):
    path = save("y," + ",".join(f"x{n}" for n in range(4000)) + "\n" + ("1.25," * 4000 + "1\n") * 450)
    rows = [piece.rows for piece in stream(path, Encoder())]
    assert sum(rows) == 450 and max(rows) * 20_000 < 8 * MIB


@pytest.mark.parametrize("categorical", [False, True])
def test_wide_row_groups_are_decoded_a_few_columns_at_a_time(tmp_path, monkeypatch, categorical):
    rng = np.random.default_rng(0)
    kind = texts(np.arange(100_000) // 7000, 1)
    columns = {f"x.{n}": rng.random(100_000) for n in range(100)}
    table = pa.table({**columns, "kind": kind.dictionary_encode() if categorical else kind, "y": columns["x.0"]})
    with pq.ParquetWriter(path := tmp_path / "data.parquet", table.schema) as writer:
        for part in (table[:0], table[:90_000], table[90_000:]):
            writer.write_table(part)
    peak, careful = peak_bytes(stream(path, Encoder()))[0], digests(path)
    monkeypatch.setattr(parquet, "_MOST_COLUMNS", 1000)
    assert peak < peak_bytes(stream(path, Encoder()))[0] / 2
    assert careful == digests(path)
