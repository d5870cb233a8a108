"""A model reads later files as it read its training files, so a row scores the same alone and in any company."""

import csv
import datetime
import io
import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import read

from dtrain import DaskXGBClassifier, DaskXGBRegressor, Files, InputError

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "model_format_1"
WORDS = ["red", "été", "a;b", "x, y", "p|q", "two\nlines", "word1", "y", "c0", "12", "a b"]
ZONES = ["UTC", "Asia/Kolkata", "America/New_York"]
INSTANTS = st.integers(0, 400 * 24).map(lambda hours: pd.Timestamp("2023-01-01", tz="UTC") + pd.Timedelta(hours=hours))
# For each kind of column: its values, and two for the training file that leave no doubt about the kind.
KINDS = {
    "amount": (st.integers(-9999, 9999).map(lambda n: n / 1000), [0.25, 1.5]),
    "count": (st.integers(0, 99_999), [1, 2]),
    "flag": (st.booleans(), [True, False]),
    "clock": (
        st.builds(datetime.time, st.integers(0, 23), st.integers(0, 12), st.integers(0, 12)),
        [datetime.time(1)] * 2,
    ),
    "day": (st.dates(datetime.date(2020, 1, 1), datetime.date(2020, 3, 15)), [datetime.date(2020, 1, 31)] * 2),
    "instant": (INSTANTS, [pd.Timestamp("2023-06-01", tz="UTC")] * 2),
    "word": (st.sampled_from(WORDS), ["blue", "green"]),
}


def spell(kind, value, style):
    if value is None:
        return style["na"]
    if kind == "amount":
        return str(value).replace(".", style["decimal"])
    if kind == "count":
        return f"{value:,}".replace(",", style["thousands"] * ("." if style["decimal"] == "," else ","))
    if kind == "day":
        return value.strftime("%d/%m/%Y" if style["order"] == "dmy" else "%m/%d/%Y").replace("/", style["slash"])
    return value.tz_convert(style["zone"]).isoformat() if kind == "instant" else str(value)


def write(path, names, kinds, rows, style, *, header):
    writer = csv.writer(text := io.StringIO(), delimiter=style["separator"])
    writer.writerows([names] * header + [[spell(k, v, style) for k, v in zip(kinds, row, strict=True)] for row in rows])
    path.write_bytes(text.getvalue().encode(style["encoding"]))
    return path


STYLES = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t|"),
        "decimal": st.sampled_from(".,"),
        "thousands": st.booleans(),
        "order": st.sampled_from(["dmy", "mdy"]),
        "slash": st.sampled_from("/-."),
        "encoding": st.sampled_from(["utf-8", "cp1252", "utf-16"]),
        "na": st.sampled_from(["NA", "unknown"]),
        "zone": st.sampled_from(ZONES),
    }
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=4), STYLES, st.booleans(), st.data())
def test_a_row_reads_the_same_alone_and_in_any_company(tmp_path_factory, kinds, style, header, data):
    path, names = tmp_path_factory.getbasetemp() / "rows.csv", [f"{kind}{n}" for n, kind in enumerate(kinds)]
    drawn = data.draw(st.lists(st.tuples(*(st.none() | KINDS[kind][0] for kind in kinds)), min_size=1, max_size=6))
    rows = [*zip(*(KINDS[kind][1] for kind in kinds), strict=True)] * 5 + drawn
    write(path, [*names, "y"], [*kinds, "count"], [(*row, n) for n, row in enumerate(rows)], style, header=header)
    flags = {"encoding": style["encoding"], "na": style["na"], "decimal": style["decimal"], "header": header}
    trained = read(path, len(kinds), date_order=style["order"], **flags)

    frame = pd.DataFrame(rows, columns=trained.schema.columns, dtype=object)
    np.testing.assert_array_equal(read(frame, schema=trained.schema).x, trained.x)
    style = style | {"zone": data.draw(st.sampled_from(ZONES))}
    later_header = header and data.draw(st.booleans())
    positions = st.lists(st.integers(0, len(rows) - 1), min_size=2, max_size=5)
    for company in [*([n] for n in range(10, len(rows))), data.draw(positions)]:
        write(path, names, kinds, [rows[n] for n in company], style, header=later_header)
        np.testing.assert_array_equal(read(path, schema=trained.schema).x, trained.x[company])


@pytest.mark.parametrize(
    ("training", "later", "flags", "first_row"),
    [
        ("a;b;y\n1,5;1.200;1\n", "a;b\n3;4.200\n", {}, [3, 4200]),
        ("a;b;y\n1,5;12;1\n", "a;b\n3;4.200\n", {}, [3, 4200]),
        ("a;b;y\n1,5;1.200;1\n", "a;b\n3;4.200\n", {"decimal": "."}, [3, 4.2]),
        ("a;b;y\n1,5;1.200;1\n", "a,b\n3.5,4.200\n", {}, [3.5, 4.2]),
        ("a;b;y\n1.5;2,5;1\n", "a;b\n3.5;4.200\n", {}, [3.5, 4200]),
        ("a;b;y\n1.5;2,5;1\n", "a;b\n4,200;4,200\n", {}, [4200, 4.2]),
        ("a,b,y\n1.5,2.5,1\n", "1,5;2,5\n", {}, [1.5, 2.5]),
        ("a;y\n1,5;1\n", "2,5\n", {}, [2.5]),
        ("a;y\n1,5;1\n", "a,other\n2,5\n", {}, [2]),
        ("1,2,3,4\n5,6,7,8\n", "0,1,2\n", {}, [0, 1, 2]),
        ("a,y\ntrue,1\n", "a\nTRUE\n0\n", {}, [1]),
        ("a,y\n18.00.00,1\n", "a\n10.11.12\n", {}, [36672]),
        ("a,b,y\n13/01/1970,01/13/1970,1\n", "a,b\n02/01/1970,02/01/1970\n", {}, [1, 31]),
        ("a,y\n13/01/1970,1\n", "a\n02/01/1970\n01/13/1970\n", {}, [31]),
        ("a,y\n01/13/1970,1\n", "a\n02.01.1970\n", {}, [1]),
        ("a,y\n13/01/1970,1\n", "a\n02/01/1970\n", {"date_order": "mdy"}, [31]),
    ],
)
def test_habits_hold_unless_the_file_or_a_flag_says_otherwise(save, training, later, flags, first_row):
    schema = read(save(training), len(first_row)).schema
    np.testing.assert_allclose(read(save(later), schema=schema, **flags).x[0, : len(first_row)], first_row, 1e-6)


@pytest.mark.parametrize(("top", "rows", "notes"), [("Sales,,", 2, 1), ("p,,", 3, 0), (",q,", 3, 0)])
def test_a_sparse_first_line_is_a_row_if_it_fits_the_model(save, top, rows, notes):
    schema = read(save("p,q,1,1\nr,s,2,2\n"), 3).schema
    found = read(save(top + "\np,q,1\nr,s,2\n"), schema=schema)
    assert (len(found.x), len(found.notes)) == (rows, notes)


def test_a_departure_from_the_habits_is_noted(save):
    schema = read(save("a;y\n1,5;1\n"), "y").schema
    assert read(save("a\n2.5\n"), schema=schema).notes == [
        "Read column 'a' with decimal points, unlike in the training files."
    ]


def test_a_number_is_not_taken_for_a_time_or_a_time_for_a_number(save):
    schema = read(save("at,n,y\n12:30,5,1\n"), "y").schema
    for later, message in [("at,n\n1230,5\n", "'1230' isn't a time"), ("at,n\n12:30,1:15\n", "'1:15' isn't a number")]:
        with pytest.raises(InputError, match=message):
            read(save(later), schema=schema)


@pytest.mark.parametrize("late", ["2,5;1;0", "1;2,5;0"])
def test_a_decimal_mark_that_shows_too_late_is_refused(save, late):
    path = save("a;b;y\n" + "1.200;1;0\n" * 300_000 + late)
    with pytest.raises(InputError, match="--decimal"):
        read(path, "y")
    assert read(path, "y", decimal=",").x[0, 0] == 1200


@pytest.mark.parametrize("trained_in", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("written_in", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_the_encoding_is_kept_unless_the_file_shows_another(save, trained_in, written_in):
    schema = read(save("w,y\nété,1\nb,2\n".encode(trained_in)), "y", encoding=trained_in).schema
    later = save(("w\n" + "b\n" * 600_000 + "été\n").encode(written_in or trained_in))
    assert read(later, schema=schema).x[-1] == 1


def test_a_word_that_is_valid_utf8_by_chance_keeps_the_models_encoding(save):
    schema = read(save("w,y\n女,1\n男,2\n".encode("gbk")), "y", encoding="gbk").schema
    assert read(save("w\n女\n".encode("gbk")), schema=schema).x.tolist() == [[0]]


@pytest.mark.parametrize("on_workers", [False, True])
def test_later_files_are_read_as_the_first_one_is(save, tmp_path, on_workers):
    save("a;day;code;y\n" + "1,5;13/01/1970;A;1\n" * 100, "1.csv")
    save("y;code;day;a\n2;7;02/01/1970;4.200\n", "2.csv")
    save("1.200;03/01/1970;A;3\n", "3.csv")
    found = read(tmp_path, 3, on_workers=on_workers)
    assert found.x[-2:, :3].tolist() == [[4200, 1, 0], [1200, 2, 1]]


@pytest.mark.parametrize("on_workers", [False, True])
@pytest.mark.parametrize("rows", [["1.200;1", "2,5;1"], ["1.200;1", "1;2,5"], ["1;1", "1.200;1", "2,5;1"]])
def test_files_that_undo_an_assumption_are_refused(save, tmp_path, rows, on_workers):
    for number, row in enumerate(rows):
        save(f"a;b;y\n{row};0\n", f"{number}.csv")
    with pytest.raises(InputError, match=r"Column 'a'.*--decimal"):
        read(tmp_path, "y", on_workers=on_workers)


def test_habits_reach_saved_models_evaluation_sets_and_further_training(solo, save, tmp_path):
    rows = [f"{n // 1000}.{n % 1000:03};é;{n}\n" for n in range(1000, 5000, 10)]
    path = save("".join(["área;w;y\n", *rows]).encode("cp1252"))
    model = DaskXGBRegressor(n_estimators=20)
    solo.fit(model, Files(path, decimal=",", encoding="cp1252"), "y", eval_set=[(path, "y")], verbose=False)
    model.save_model(tmp_path / "model.json")
    more = solo.fit(DaskXGBRegressor(n_estimators=5), path, "y", xgb_model=tmp_path / "model.json")
    assert model.evals_result()["validation_0"]["rmse"][-1] < 50
    assert more.predict(save("4.200;é\n".encode("cp1252"), "one.csv")) == pytest.approx(4200, abs=50)


def test_further_training_can_add_to_the_habits(save):
    schema = read(save("a,y\n1,1\n"), "y", na="-1").schema
    more = read(save("a;y\n1,5;1\n"), "y", schema, na="-9").profile
    schema = replace(schema, file=schema.file.filled_from(more.file))
    np.testing.assert_array_equal(read(save("a\n-1\n-9\n1.200\n"), schema=schema).x[:, 0], [np.nan, np.nan, 1200])


HOURS = pd.DataFrame({"t": pd.date_range("2023-10-20", periods=600, freq="h", tz="Europe/Berlin")})


@pytest.mark.parametrize("zone", ZONES)
def test_the_same_instants_read_the_same_in_any_zone(save, zone):
    trained, moved = read(HOURS), HOURS.assign(t=HOURS.t.dt.tz_convert(zone))
    np.testing.assert_array_equal(trained.x[:, -1], HOURS.t.dt.hour)
    spellings = ["%d %b %Y %H:%M GMT%z", "%Y-%m-%d %I:%M %p %z"]
    texts = [save(moved.to_csv(index=False, date_format=f), f"{n}.csv") for n, f in enumerate([None, *spellings])]
    for data in [moved, save(moved.to_parquet(), "t.parquet"), *texts, HOURS.assign(t=HOURS.t.dt.tz_localize(None))]:
        np.testing.assert_array_equal(read(data, schema=trained.schema).x, trained.x)


def test_several_offsets_in_training_are_read_in_utc(save):
    found = read(save(HOURS.to_csv(index=False)))
    np.testing.assert_array_equal(found.x[:, -1], HOURS.t.dt.tz_convert("UTC").dt.hour)
    assert "'+01:00', '+02:00', so its hours and days are those of UTC" in found.notes[0]


def test_placed_data_is_scored_and_evaluated_in_the_models_zone(solo):
    late = HOURS.t.dt.hour >= 3  # the hour from 2 to 3 comes twice on 29 October
    with solo.place(HOURS.assign(t=HOURS.t.dt.tz_convert("America/New_York")), late) as placed:
        model = solo.fit(DaskXGBClassifier(n_estimators=5, eval_metric="error"), HOURS, late, eval_set=[placed])
        np.testing.assert_array_equal(solo.predict(model, placed), late)
    assert model.evals_result()["validation_0"]["error"][-1] == 0


def test_long_integer_categories_are_known_beside_a_gap():
    frame = pd.DataFrame({"code": pd.Categorical([12_345_678_901, 7])})
    found = read(pd.DataFrame({"code": [12_345_678_901, None]}), schema=read(frame).schema)
    np.testing.assert_array_equal(found.x, [[1], [np.nan]])


def test_reading_dates_leaves_the_warning_filters_alone(save, monkeypatch):
    callers, catch = [], warnings.catch_warnings.__enter__

    def spy(self):
        callers.append(sys._getframe(1).f_globals["__name__"])
        return catch(self)

    monkeypatch.setattr(warnings.catch_warnings, "__enter__", spy)
    schema = read(save("a,b,y\n15 Jan 2024 10:00,2024-01-15 10:00 EST,1\n"), "y").schema
    assert schema.dates == ["a"] and not [name for name in callers if name.startswith("dtrain")]


@pytest.mark.parametrize("name", ["text.json", "parquet.json"])
def test_a_model_of_format_1_scores_as_it_did(name):
    model = DaskXGBRegressor()
    model.load_model(FORMAT_1 / name)
    assert json.loads(model.get_booster().attr("dtrain"))["format"] == 1
    for path, scores in json.loads((FORMAT_1 / "scores.json").read_text())[name].items():
        np.testing.assert_allclose(model.predict(FORMAT_1 / path), scores, 1e-6)


@pytest.mark.parametrize("length", [1, 500])
def test_a_model_of_padded_text_scores_the_frame_that_pandas_reads(save, length):
    path = save("y,word\n" + "".join(f"{n % 2}, {'abc'[n % 3] * length}\n" for n in range(30)))
    trained = read(path, "y")
    np.testing.assert_array_equal(read(pd.read_csv(path), schema=trained.schema).x, trained.x)
