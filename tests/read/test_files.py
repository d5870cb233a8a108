"""A file as people save it must read as the clean one does, or be refused with its cause."""

import bz2
import datetime
import decimal
import gzip
import lzma
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dtrain import DaskXGBClassifier, Files, InputError
from dtrain.core import prepare
from dtrain.core.batch import concat
from dtrain.read.encode import Encoder
from dtrain.read.files import FileSource

CLEAN = """size,day,kind,count,y
1.5,2024-01-15,p,1200,yes
,2024-02-01,q,7,no
-2.25,2024-03-02,,30,no
4,2024-12-31,p,,yes
"""


def read(paths, label="y", **options):
    encoder = Encoder()
    batch = concat(list(FileSource(Files(paths, **options), {"label": label}).pieces(encoder)))
    schema = encoder.profile.schema(encoder.profile.natural_task(), None, None)
    x = prepare.features(batch, schema)
    x = x.toarray() if hasattr(x, "toarray") else x
    return np.column_stack([x, prepare.labels(batch.roles["label"], schema)]), schema


def test_the_clean_file(save):
    values, schema = read(save(CLEAN))
    assert (list(schema.features)[:5], schema.classes) == (["size", "day", "kind", "count", "day.month"], ["no", "yes"])
    np.testing.assert_array_equal(
        values[:2], [[1.5, 19737, 0, 1200, 1, 15, 0, 0, 1], [np.nan, 19754, 1, 7, 2, 1, 3, 0, 0]]
    )


def respell(form):
    text = CLEAN
    for day in ("2024-01-15", "2024-02-01", "2024-03-02", "2024-12-31"):
        text = text.replace(day, datetime.date.fromisoformat(day).strftime(form))
    return text


VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "currency": CLEAN.replace("1.5", "$1.50").replace("-2.25", "($2.25)"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Sales, by day\n\nExported today\n" + CLEAN,
    "padded title": "Sales,,,,\nAs of:,2024-01-01,,,\n,,,,\n" + CLEAN,
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": "\n" + CLEAN.replace("no\n", "no\n\n,,,,\n") + "   \n",
    "spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": CLEAN.replace(",p,", ', "p",'),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "only rows trail": CLEAN.replace("s\n", "s,\n").replace("o\n", "o,\n"),
    "no last newline": CLEAN.strip(),
    "missing spelled out": CLEAN.replace("\n,", "\nN/A,").replace(",,30", ",None,30").replace("p,,", "p, ?,"),
    "saved index": "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "capital label": CLEAN.replace(",y\n", ",Y\n"),
    "no header": CLEAN.split("\n", 1)[1],
    **{
        form: respell(form)
        for form in [
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d-%b-%Y",
            '"%B %d, %Y"',
            "%Y-%m-%dT00:00:00+02:00",
            "%m/%d/%Y 12:00 AM",
        ]
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_reads_as_the_clean_file(save, variant):
    values, _ = read(save(VARIANTS[variant], "variant.txt"), 4 if variant == "no header" else "y")
    np.testing.assert_array_equal(values, read(save(CLEAN))[0])


def test_compressed_zipped_and_remote(save, tmp_path):
    paths = [
        save(codec.compress(CLEAN.encode()), f"d.csv.{suffix}")
        for suffix, codec in [("gz", gzip), ("bz2", bz2), ("xz", lzma)]
    ]
    paths.append(save(pa.compress(CLEAN.encode(), "zstd", asbytes=True), "d.csv.zst"))
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        archive.writestr("inner/d.csv", CLEAN)
        archive.writestr("__MACOSX/._d.csv", b"\0")
    fsspec.filesystem("memory").pipe("/bucket/d.csv", CLEAN.encode())
    for path in [*paths, tmp_path / "d.zip", "memory://bucket/*.csv"]:
        np.testing.assert_array_equal(read(path)[0], read(save(CLEAN))[0])


def test_several_files_read_as_one_in_natural_order(save, tmp_path):
    lines = CLEAN.splitlines()
    save("\n".join(lines[:3]), "parts/part-2.csv")
    save(lines[0], "parts/part-3.csv")
    save("\n".join(",".join(line.split(",")[::-1]) for line in [lines[0], *lines[3:]]), "parts/part-10.csv")
    save("", "parts/_SUCCESS")
    save("About", "parts/README.md")
    for paths in (tmp_path / "parts", tmp_path / "parts/*.csv"):
        np.testing.assert_array_equal(read(paths)[0], read(save(CLEAN))[0])


def test_folders_named_key_value_are_columns(tmp_path):
    pd.DataFrame({"x": [1, 2, 3], "year": [2020, 2021, 2021], "y": list("aab")}).to_parquet(
        tmp_path, partition_cols=["year", "y"]
    )
    values, schema = read(tmp_path)
    assert values.tolist() == [[1, 0, 0], [2, 1, 0], [3, 1, 1]] and schema.categories["year"].names == ["2020", "2021"]


def test_parquet_types(tmp_path):
    columns = {
        "half": pa.array(np.array([0.5, np.nan], np.float16)),
        "money": [decimal.Decimal("1.25"), None],
        "bytes": [b"p", b"q"],
        "clock": [datetime.time(1), None],
        "at": pa.array([0, 86_400], pa.timestamp("s")),
        "nested": [[1], [2]],
        "y": [True, False],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "data", use_deprecated_int96_timestamps=True)
    np.testing.assert_array_equal(
        read(path, drop="nested")[0][:, :5], [[0.5, 1.25, 0, 3600, 0], [np.nan, np.nan, 1, np.nan, 1]]
    )
    with pytest.raises(InputError, match="Column 'nested'"):
        read(path)


def test_libsvm(save):
    values, schema = read(save("1 1:0.5 3:2\n\n-1 2:1 # note\n", "data.train"), 0)
    assert (values.tolist(), schema.classes) == ([[0, 0.5, 0, 2, 1], [0, 0, 1, 0, 0]], [-1, 1])


def test_stray_cell_far_down(save):
    path = save("x,y\n" + "1.5,0\n2.5,1\n" * 500_000 + "\n  \nunknown,1\n")
    with pytest.raises(
        InputError, match=r"data.csv, row 1000004, column 'x': 'unknown'.*--na 'unknown'.*--categorical 'x'"
    ):
        read(path)
    assert np.isnan(read(path, na="unknown")[0][-1, 0])
    assert read(path, categorical="x")[1].categories["x"].names == ["1.5", "2.5", "unknown"]


@pytest.mark.parametrize(
    ("content", "message", "cure"),
    [
        ("x,y\n1,a\noops,b\n3,a\n", "row 3, column 'x': 'oops'", {"na": "oops"}),
        ("x,y\noops,b\n" + ",a\n" * 999_999 + "1,a\n2,a\n", "row 2, column 'x': 'oops'", {"na": "oops"}),
        ("x,y\n1,a\ninf,b\n", "row 3, column 'x' holds inf", {"na": "inf"}),
        ("x,y\n1,a\n2,\n3,b\n", "row 3: the label is missing", {"drop_unlabeled": True}),
        ("x,y\n01/02/2024,a\n03/04/2024,b\n", "--date-order", {"date_order": "mdy"}),
        ("x;y\n1,234;a\n5,678;b\n", "--decimal", {"decimal": ","}),
        ("x,y\né,a\nü,b\n".encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (b"x,y\n" + b"e,a\n" * 600_000 + b"\xe9,b\n", "--encoding", {"encoding": "cp1252"}),
        ("x,y\n1,a\n2,b\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        ("x,y\n13/01/2024,a\n01/13/2024,b\n", "isn't a date", None),
        ("x,y\n1,a\n2,b,c\n3,a\n", "row 3 has 3 cells", None),
        ("x,x,y\n1,2,a\n", "named 'x'", None),
        ("x,z\n1,a\n", "No column 'y'.*'x', 'z'", None),
        ("", "empty", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusal_names_the_cause_and_its_cure_works(save, content, message, cure):
    with pytest.raises(InputError, match=message):
        read(save(content))
    if cure:
        assert read(save(content), **cure)[1].classes == ["a", "b"]


def test_cut_short_archive(save):
    with pytest.raises(InputError, match=r"Can't read .*d.csv.gz"):
        read(save(gzip.compress(b"x,y\n" + b"1,2\n" * 999_999)[:-900], "d.csv.gz"))


def test_prediction_reads_with_the_models_types(solo, save):
    frame = pd.DataFrame({"code": ["007", "7", "NA", "x"] * 30, "zone": pd.Categorical([1, 2, 3] * 40)})
    model = solo.fit(DaskXGBClassifier(n_estimators=9), frame, np.arange(120) % 12)
    path = save("ZONE,code\n1.0,007\n2,7\n3,NA\n")
    np.testing.assert_array_equal(model.predict_proba(path), model.predict_proba(frame[:3]))


def test_missing_words_mean_the_same_in_training_and_prediction(solo, save):
    path = save("word,x,y\n" + "NA,-9,None\nNone,1,None\np,2,mild\n" * 30)
    model = solo.fit(DaskXGBClassifier(n_estimators=5), Files(path, na="-9"), "y")
    assert model.predict(path).tolist() == ["None", "None", "mild"] * 30
    frame = pd.DataFrame({"word": [None, "None"], "x": [None, 1]})
    np.testing.assert_array_equal(model.predict_proba(frame), model.predict_proba(path)[:2])
