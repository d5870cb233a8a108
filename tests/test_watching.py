"""What the owner of a cluster can set and see: ceilings, the dashboard, metrics and quiet logs."""

import re
from urllib.request import ProxyHandler, build_opener

import pytest
from harness import cli, eventually, table
from prometheus_client.parser import text_string_to_metric_families

import dtrain
from dtrain import DaskXGBClassifier
from dtrain.cluster.launch import Launcher

X, y = table()


def page(port, path):
    return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{path}", timeout=30).read().decode()


def metrics(port):
    samples = [each for family in text_string_to_metric_families(page(port, "metrics")) for each in family.samples]
    return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}


@pytest.mark.long
def test_ceilings_dashboard_and_the_schedulers_metrics(tmp_path):
    with Launcher(tmp_path / "scheduler.json") as launcher:
        for bad, cause in [("--max-job-time", "max-job-time is 'x'"), ("--dashboard-address", "a host and a port")]:
            assert cause in cli("cluster", "up", bad, "x", cwd=tmp_path).stderr and not launcher.running
        ceilings = ["--max-job-time", "15s", "--max-job-memory", "1GiB"]
        said = cli("cluster", "up", *ceilings, "--dashboard-address", "127.0.0.1:0", cwd=tmp_path).stderr
        port = re.search(r"http://127.0.0.1:(\d+)/status", said)[1]
        assert "Bokeh" in page(port, "status")
        with dtrain.Trainer(scheduler_file=launcher.scheduler_file, limits=dtrain.Limits(memory="2GiB")) as trainer:

            def look(done):
                return eventually(lambda: metrics(port)["dtrain_jobs_running"] == 1)

            report = trainer.fit(DaskXGBClassifier(), X, y, on_round=look).report_
            assert report.workers[0].budget_bytes == 1 << 30 and "at most 1.00 GiB" in " ".join(report.notes)
            with pytest.raises(dtrain.FitTimeout, match="allows a job 15 s") as caught:
                trainer.fit(DaskXGBClassifier(n_estimators=10**6, max_depth=1), X, y)
        assert caught.value.checkpoint.rounds
        seen = metrics(port)
        counts = ["jobs_total ok", "jobs_total FitTimeout", "jobs_running", "jobs_queued", "job_seconds_count"]
        assert [seen[f"dtrain_{name}"] for name in counts] == [1, 1, 0, 0, 2]
        assert seen["dtrain_job_seconds_sum"] > 15


def test_workers_metrics_and_logs_that_new_clients_add_nothing_to(new_rig, tmp_path):
    routes = {"DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "['distributed.http.worker.prometheus']"}
    rig = new_rig(workers=1, environment=routes)

    def worker():
        return next(iter(rig.client.scheduler_info()["workers"].values()))

    def out_of_band_calls():
        return [rig.launcher.log(name).read_text().count("out-of-band") for name in ("scheduler", "w0")]

    with rig.trainer() as trainer, trainer.place(X, y) as data:
        trainer.fit(DaskXGBClassifier(n_estimators=1), data)
        seen = metrics(worker()["services"]["dashboard"])
        assert seen["dtrain_rank_rss_bytes"] > 1e7 and seen["dtrain_shard_bytes"] > len(X)
    assert metrics(worker()["services"]["dashboard"])["dtrain_shard_bytes"] == 0
    eventually(lambda: "dtrain" in worker()["metrics"])
    before = out_of_band_calls()
    X.assign(y=y).to_parquet(tmp_path / "data.parquet")
    assert (
        cli(
            "cv", "data.parquet", "-p", "n_estimators=1", "--label", "y", "--scheduler-file", rig.file, cwd=tmp_path
        ).returncode
        == 0
    )
    assert out_of_band_calls() == before
