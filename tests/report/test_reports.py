import json
import logging

import numpy as np
import pytest
from harness import cli, table

import dtrain
from dtrain import DaskXGBClassifier
from dtrain.report.load import load_report

X, y = table(2000)


@pytest.fixture(scope="module")
def reports(solo):
    one_class = (X[:9], np.zeros(9, int))  # so that its AUC is NaN, which JSON lacks
    model = solo.fit(DaskXGBClassifier(n_estimators=3, eval_metric="auc"), X, y, eval_set=[(X, y), one_class])
    with pytest.raises(dtrain.InputError) as caught:
        solo.fit(DaskXGBClassifier(), X, y * 0)
    return {
        "fit": (model.report_, 3),
        "failed": (caught.value.report, 0),
        "cv": (solo.cross_validate(DaskXGBClassifier(n_estimators=2), X, y, folds=4).report, 4),
        "soak": (dtrain.soak(client=solo.client, iterations=2, rows=1000), 2),
    }


@pytest.mark.parametrize("kind", ["fit", "failed", "cv", "soak"])
def test_every_form_of_a_report_survives_json(reports, kind, tmp_path):
    report, rows = reports[kind]
    (path := tmp_path / "run.json").write_text(json.dumps(report.to_dict(), allow_nan=False))
    loaded = load_report(path)
    assert loaded.to_dict() == report.to_dict()
    assert len(loaded.to_frame()) == rows
    assert loaded.plot()._repr_png_().startswith(b"\x89PNG")
    loaded.save_html(tmp_path / "page.html")
    assert f"dtrain {report.kind}: {report.status}" in (tmp_path / "page.html").read_text()


def test_importance_goes_by_the_users_names(solo):
    named = X.rename(columns={"a": "<a>[0]"})
    importance = solo.fit(DaskXGBClassifier(n_estimators=3), named, y).report_.importance
    assert next(iter(importance)) == "<a>[0]" and sum(importance.values()) == pytest.approx(1)


def test_notebook_views_keep_text_as_text(solo):
    with solo.place(X.rename(columns={"a": "<script>"}), y.map({0: "<b>", 1: "<i>"})) as data:
        views = [solo, data, (model := solo.fit(DaskXGBClassifier(n_estimators=1), data)).report_]
        html = "".join(view._repr_html_() for view in views)
    assert "n_estimators=1" in model._repr_mimebundle_()["text/plain"] and "client" in dir(model)
    assert "&lt;script&gt;" in html and "&lt;i&gt;" in html and "<script>" not in html and "<i>" not in html


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "kind": "fit", "rounds": [{}]}', '{"format": 99}'])
def test_report_command_refuses_other_files(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    done = cli("report", "run.json", cwd=tmp_path)
    assert (done.returncode, "run.json" in done.stderr, (tmp_path / "run.html").exists()) == (2, True, False)


def test_library_is_quiet(trainer, capfd, caplog):
    with caplog.at_level(logging.WARNING):
        trainer.predict(trainer.fit(DaskXGBClassifier(n_estimators=2), *table(), eval_set=[(X, y)]), X)
    assert capfd.readouterr() == ("", "") and not caplog.records
