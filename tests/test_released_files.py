"""What users stored with release 0.1.0 still opens, and means what it did."""

import json
import pickle
import runpy
import shutil
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pytest
from harness import cli
from sklearn.metrics import log_loss

import dtrain
from dtrain.report.load import load_report

FOLDER = Path(__file__).parent / "fixtures/0.1.0"
WRITER = runpy.run_path(FOLDER / "write.py")
rows, model = WRITER["rows"], WRITER["model"]
SCORES = json.loads((FOLDER / "scores.json").read_text())
pytestmark = pytest.mark.filterwarnings(
    "ignore:(?s).*serialized model"
)  # XGBoost's own, on a pickle of another release


def test_model():
    (loaded := dtrain.DaskXGBClassifier()).load_model(FOLDER / "model.json")
    assert loaded.classes_.tolist() == ["no", "yes"]
    np.testing.assert_allclose(loaded.predict_proba(rows(20))[:, 1], SCORES["2 rounds"], atol=1e-6)


def test_pickled_estimator():
    loaded = pickle.loads((FOLDER / "estimator.pickle").read_bytes())
    np.testing.assert_allclose(loaded.predict_proba(rows(20))[:, 1], SCORES["2 rounds"], atol=1e-6)
    assert (loaded.limits.timeout, loaded.report_.to_dict()["rows"], len(loaded.report_.to_frame())) == (300, 400, 2)


def test_checkpoint(solo):
    resumed = solo.fit(model(4), rows(), "y", eval_set=[(rows(99), "y")], resume=FOLDER / "fit.checkpoint")
    assert [done.index for done in resumed.report_.rounds] == [2, 3]
    assert [len(log) for log in resumed.evals_result()["validation_0"].values()] == [4, 4]
    np.testing.assert_allclose(resumed.predict_proba(rows(20))[:, 1], SCORES["4 rounds"], atol=1e-6)


def test_checkpoint_of_partitions_whose_bins_have_since_changed(solo):
    frame = rows(40_000)
    held = solo.client.persist(dd.from_pandas(frame, npartitions=3))
    resumed = solo.fit(model(4), held, "y", resume=FOLDER / "partitions.checkpoint")
    margin = resumed.predict(frame, output_margin=True, iteration_range=(0, 2))
    rest = solo.fit(model(2), frame, "y", base_margin=margin)
    assert log_loss(frame.y, resumed.predict_proba(frame)) == pytest.approx(
        log_loss(frame.y, rest.predict_proba(frame, base_margin=margin)), abs=1e-6
    )


def test_report(tmp_path):
    saved, report = json.loads((FOLDER / "report.json").read_text()), load_report(FOLDER / "report.json")
    saved["workers"][0]["merged_with"] = []
    assert {name: report.to_dict()[name] for name in saved} == saved
    report.save_html(tmp_path / "page.html")
    assert "Trained 2 rounds" in (tmp_path / "page.html").read_text()


def test_config_file(tmp_path):
    shutil.copy(FOLDER / "dtrain.toml", tmp_path)
    rows().to_csv(tmp_path / "train.csv", index=False)
    assert len(json.loads(cli("fit", "--json", cwd=tmp_path).stdout)["rounds"]) == 3
    assert cli("predict", "model.json", "train.csv", cwd=tmp_path).stdout.startswith("key,prediction,")
