"""A file gives all its rows, with any other line counted in a note, or is refused with the file and row."""

import gzip
import io
import os
import zipfile
from dataclasses import replace

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import read

from dtrain import DaskXGBRegressor, Files, InputError
from dtrain.core.wire import pack
from dtrain.read.encode import Encoder
from dtrain.read.files import FileSource
from dtrain.worker import partitions


def colours(rows, changes, end="\n"):
    lines = ["x,y,colour", *(f"{n % 97}.5,{n % 2},{'red' if n % 3 else 'blue'}" for n in range(rows))]
    for row, line in changes.items():
        lines[row - 1] = line
    return end.join(lines) + end


OPENS, CLOSES = '1.5,0,"red', '1.5,0,red"'


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(
    ("rows", "changes"),
    [
        (20, {2: OPENS}),
        (20, {21: OPENS}),
        (20, {1: 'x,y,"colour'}),
        (200_000, {1: 'x,"y,colour'}),
        (20, {1: 'x,y,"colour', 9: CLOSES}),
        (20, {5: '"1.5,0,red'}),
        (20, {5: OPENS, 6: OPENS}),
        (20, {5: OPENS, 6: CLOSES}),
        (20, {5: OPENS, 7: "", 9: CLOSES}),
        (20, {5: '"1.5,0,red', 9: '1.5",0,red'}),
        (20, {5: OPENS, 9: '1.5",0,red'}),
        (20, {5: OPENS, 9: '1.5,0,"dark, red"'}),
        (15_000, {5000: OPENS}),
        (600_000, {50: OPENS}),
        (600_000, {590_000: OPENS}),
        (600_000, {150_000: OPENS, 200_000: OPENS}),
        (600_000, {150_000: OPENS, 200_000: CLOSES}),
        (600_000, {1000: OPENS, 590_000: CLOSES}),
    ],
    ids=str,
)
def test_stray_quotes_are_refused_with_their_row(save, rows, changes, end):
    with pytest.raises(InputError, match=rf"data.csv, row {min(changes)} "):
        read(save(colours(rows, changes, end)), "y")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("quoting", [0, 1])
def test_cells_that_span_lines_are_read_as_pandas_reads_them(save, encoding, quoting):
    words = ["a\nb", 'say "hi",\r\nthen, go', "one, two\nthree, four, five", "\n", "6'2\"", "é\n\n1,2,3\nend"]
    frame = pd.DataFrame({"x": np.arange(150_000), "y": np.arange(150_000) % 3, "two\nlines": words * 25_000})
    path = save(frame.to_csv(index=False, quoting=quoting).encode(encoding))
    expected = pd.read_csv(path, encoding=encoding).replace("\n", None)
    found = read(path, "y", encoding=encoding.removesuffix("-sig"))
    np.testing.assert_array_equal(found.x, read(expected, "y").x)
    assert not found.notes


@pytest.mark.parametrize(
    "cell",
    ['"Roses are red,\nviolets blue,\nsugar is sweet,\nand so,\nare you"', '"two\nlines" '],
    ids=["commas", "space"],
)
def test_cells_that_span_lines_but_lack_the_numbers_of_rows_are_read(save, cell):
    path = save("text,y\n" + "".join(f"{cell},{n % 2}\n" for n in range(40)))
    assert len(read(path, "y").x) == len(pd.read_csv(path)) == 40


def test_prose_with_commas_and_inch_marks_is_not_taken_for_rows(save):
    path = save('y,review\ngood,"Nice\nand cheap, too"\nbad,12" is small\ngood,"Big" one\nbad,"No,\nnever"\n')
    assert len(read(path, "y").x) == len(pd.read_csv(path)) == 4


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(4, 150), st.lists(st.tuples(st.integers(0, 999), st.integers(0, 2), st.booleans()), max_size=3))
def test_no_quotes_make_rows_vanish(tmp_path_factory, rows, quotes):
    lines = [line.split(",") for line in colours(rows, {}).splitlines()]
    for row, column, before in quotes:
        cells = lines[1 + row % rows]
        cells[column] = '"' + cells[column] if before else cells[column] + '"'
    (path := tmp_path_factory.getbasetemp() / "quotes.csv").write_text("".join(",".join(c) + "\n" for c in lines))
    try:
        assert len(read(path, "y").x) == rows
    except InputError as error:
        assert "quotes.csv, row" in str(error)


@pytest.mark.parametrize("label", ["y", 2])
@pytest.mark.parametrize("header", ["n,a,y,remark", "n,a,y,", "n,a,y"])
@pytest.mark.parametrize(
    ("rows", "wide"), [(100, range(15)), (100, range(70)), (100, range(90, 100)), (200_000, range(190_000))], ids=str
)
def test_rows_may_leave_off_columns_that_are_empty(save, header, label, rows, wide):
    lines = [f"{n},{n % 7}.5,{n % 5}.25" + "," * (n in wide) for n in range(rows)]
    path = save("\n".join([header, *lines]) + "\n")
    if header.endswith("remark") and wide.start:  # nothing at the top shows which column the rows lack
        with pytest.raises(InputError, match="row 1 has 4 cells"):
            read(path, label, header=True)
        return
    found = read(path, label)
    np.testing.assert_array_equal(found.x[:, :2], pd.read_csv(path, usecols=["n", "a"], index_col=False))
    counted = [f": {rows - len(wide):,}, in" in note for note in found.notes]
    assert counted == [True] * header.endswith("remark")


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize(
    "changes", [{9: "1.5,0"}, {2: "1.5,0"}, {9: "1.5,0,red,more"}, {2: "1.5,0,red,more"}, {501: "1."}], ids=str
)
def test_a_row_whose_cells_may_have_shifted_is_refused(save, changes, header):
    with pytest.raises(InputError, match=rf"data.csv, row {min(changes)} has"):
        read(save(colours(500, changes)), 1, header=header)


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize("filled", [range(15), range(1), range(5, 8)], ids=str)
def test_wide_rows_at_the_top_are_not_taken_for_titles(save, header, filled):
    lines = [f"{n},{n % 7}.5,{n % 5}" + ("," + "late" * (n in filled)) * (n < 15) for n in range(100)]
    with pytest.raises(InputError, match=r"data.csv, row \d+ has"):
        read(save("\n".join(["n,a,y,remark", *lines])), 2, header=header)


def test_a_title_is_not_taken_for_a_header_that_leaves_off_empty_columns(save):
    assert read(save("Sales, May\ny,a,b\n1,2,\n"), 0).schema.columns == ["a", "b"]


@pytest.mark.parametrize("on_workers", [False, True])
def test_lines_that_are_passed_over_are_counted(save, tmp_path, on_workers):
    save("Sales\n\nOf May\nx,y,z\n1,2,3\n\n,,\n4,5,6\n  \n", "a.csv")
    save("x,y,z\n\n7,8,9\n", "b.csv")
    found = read(tmp_path, "y", on_workers=on_workers)
    assert found.x.tolist() == [[1, 3], [4, 6], [7, 9]]
    assert found.notes == [
        f"Blank rows passed over: 4, in {tmp_path}/a.csv, {tmp_path}/b.csv.",
        f"Lines passed over above the table: 3, in {tmp_path}/a.csv.",
    ]


def test_the_report_counts_lines_and_names_hidden_files(solo, save, tmp_path):
    save("# made today\n1 1:2\n\n3 2:1\n", "a.svm")
    save("1 1:2\n", "_b.svm")
    notes = solo.fit(DaskXGBRegressor(n_estimators=1), tmp_path, 0).report_.notes
    assert "_b.svm" in notes[0] and "Blank or comment lines passed over: 2," in notes[1]


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.csv", content)
    return buffer.getvalue()


def parquet(rows, x):
    return pd.DataFrame({"y": np.arange(rows) % 2, "x": x}).to_parquet(row_group_size=50_000, compression=None)


WRITERS = {
    "data.csv": lambda rows, x: b"y,x\n" + b"0,%d.5\n1,7.25\n" % x * (rows // 2),
    "data.csv.gz": lambda rows, x: gzip.compress(WRITERS["data.csv"](rows, x), 0),
    "data.zip": lambda rows, x: zipped(WRITERS["data.csv"](rows, x)),
    "data.parquet": parquet,
    "data.svm": lambda rows, x: b"0 1:%d.5\n1 1:7.25\n" % x * (rows // 2),
}


def replace_file(path, content):
    path.with_name("draft").write_bytes(content)
    path.with_name("draft").replace(path)


CHANGES = {
    "emptied": lambda path, write: path.write_bytes(b""),
    "cut": lambda path, write: os.truncate(path, path.stat().st_size // 2),
    "grown": lambda path, write: path.write_bytes(write(700_000, 1)),
    "rewritten": lambda path, write: path.write_bytes(write(600_000, 2)),
    "replaced": lambda path, write: replace_file(path, write(600_000, 2)),
    "deleted": lambda path, write: path.unlink(),
}


@pytest.mark.parametrize("moment", ["listed", "listed for workers", "begun"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_changes_is_refused(save, name, change, moment):
    path = save(WRITERS[name](600_000, 1), name)
    os.utime(path, (0, 0))  # so that a coarse clock can't hide the change
    source = FileSource(files := Files(path), {"label": 0})
    if moment == "listed for workers":
        source = partitions.one_file(files, {"label": 0}, pack(partitions.find_files(files, None)[0][0]))
    pieces = source.pieces(Encoder())
    if moment == "begun":
        next(pieces)
    CHANGES[change](path, WRITERS[name])
    with pytest.raises(InputError, match=f"{name}.* has changed since it was listed"):
        list(pieces)


def test_a_remote_file_that_changes_is_refused():
    fsspec.filesystem("memory").pipe("/changing/data.csv", b"x,y\n1,2\n")
    source = FileSource(Files("memory://changing"), {"label": "y"})
    fsspec.filesystem("memory").pipe("/changing/data.csv", b"x,y\n3,4\n")
    with pytest.raises(InputError, match="has changed"):
        list(source.pieces(Encoder()))


def test_another_host_may_have_its_own_copy_of_the_same_size(save):
    (file,), _ = (files := Files(path := save("x,y\n1,2\n"))).find()
    source = FileSource(files, {"label": "y"}, [replace(file, stamp=replace(file.stamp, host="elsewhere"))])
    replace_file(path, path.read_bytes())
    assert [batch.rows for batch in source.pieces(Encoder())] == [1]
    path.write_text("x,y\n")
    with pytest.raises(InputError, match="it had 8 bytes, and now has 4"):
        list(source.pieces(Encoder()))


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4")])
def test_compressed_parts_are_all_read_and_a_cut_one_is_refused(save, suffix, codec):
    def compressed(text):
        with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), codec) as stream:
            stream.write(text.encode())
        return sink.getvalue().to_pybytes()

    content = compressed(colours(200_000, {})) + compressed("1.5,0,red\n")
    assert len(read(save(content, f"data.csv.{suffix}"), "y").x) == 200_001
    with pytest.raises(InputError, match=f"Can't read .*data.csv.{suffix}"):
        read(save(content[:-9], f"data.csv.{suffix}"), "y")
