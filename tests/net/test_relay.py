"""A client that reaches only the scheduler. tests/hosts has the same with real firewalls, and the faults."""

import asyncio

import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pytest
import xgboost
from harness import Rig, eventually, table
from net.gate import Gate

import dtrain
from dtrain import DaskXGBClassifier
from dtrain.cluster.doctor import examine
from dtrain.cluster.status import status
from dtrain.job import threads
from dtrain.net import dial, route, tunnel
from dtrain.policy.reach import RELAYED

pytestmark = pytest.mark.long

X, y = table()
EXPECTED = xgboost.XGBClassifier(n_estimators=2).fit(X, y).predict_proba(X)


def small():
    return DaskXGBClassifier(n_estimators=2)


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    rig, gates = Rig(tmp_path_factory.mktemp("gated"), 0), {"a": Gate(), "b": Gate()}
    try:
        for name, gate in gates.items():
            own, front = (f"tcp://127.0.0.1:{port}" for port in (gate.worker_port, gate.port))
            options = ["--no-nanny", "--nthreads", "1", "--local-directory", str(rig.folder / name)]
            rig.launcher.start_worker(name, ["--listen-address", own, "--contact-address", front, *options])
        rig.wait(list(gates))
        yield rig, gates.values()
    finally:
        rig.close()
        for gate in gates.values():
            gate.close()


@pytest.fixture
def outsider(gated):
    """A trainer with a new client, which has yet to find out that it can't reach the workers."""
    with dtrain.Trainer(scheduler_file=gated[0].file) as trainer:
        yield trainer
    gated[0].assert_clean()


def test_every_kind_of_job_is_relayed_and_the_direct_way_is_tried_once(gated, outsider, caplog, monkeypatch):
    monkeypatch.setattr(route, "_RECHECK_SECONDS", float("inf"))
    model = outsider.fit(small(), X, y)
    tries = sum(gate.turned_away for gate in gated[1])
    assert RELAYED in model.report_.notes and tries
    with outsider.place(X, y) as data:
        assert RELAYED in outsider.fit(small(), data).report_.notes
        np.testing.assert_allclose(
            outsider.predict(model, data, output_margin=True), model.predict(X, output_margin=True)
        )
    outsider.place(X, y, name="kept")
    assert RELAYED in outsider.fit(small(), outsider.dataset("kept")).report_.notes
    assert [each.name for each in status(outsider.cluster).datasets] == ["kept"]
    outsider.drop_dataset("kept")
    assert any("2 of them only through the scheduler" in each.text for each in examine(outsider.cluster))
    assert sum(gate.turned_away for gate in gated[1]) == tries
    assert caplog.messages.count(RELAYED) == 1


@pytest.mark.parametrize("on_workers", [False, True])
def test_collections_are_scattered_and_gathered_through_the_tunnel(gated, on_workers):
    with distributed.Client(scheduler_file=str(gated[0].file)) as client:
        whole = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.counters["op"].components[0]["gather"])
        dX = dd.from_pandas(X, npartitions=4)
        dX, labels = (dX.persist(), y) if on_workers else (dX, dd.from_pandas(y, npartitions=4))
        model = small().fit(dX, labels)
        predicted = model.predict_proba(dX)
        assert isinstance(predicted, da.Array)
        np.testing.assert_allclose(predicted.compute(), EXPECTED, atol=1e-6)
        assert model.score(dX, labels) == pytest.approx(np.mean(EXPECTED.argmax(axis=1) == y))
        counts = client.run_on_scheduler(lambda dask_scheduler: dict(dask_scheduler.counters["op"].components[0]))
        assert (counts["gather"], counts.get("scatter", 0)) == (whole, 0)


def test_relay_leads_only_to_the_clusters_workers(gated, outsider):
    outsider.jobs()
    other = Gate()
    try:
        address = tunnel.address(outsider.cluster.address, f"tcp://127.0.0.1:{other.port}")
        with pytest.raises(tunnel.WorkerGone):
            threads.start(asyncio.wait_for(dial.dial(address, {}, 5), 5)).result()
    finally:
        other.close()


def test_client_goes_back_to_the_direct_way_once_that_works(gated, outsider, monkeypatch):
    assert RELAYED in outsider.fit(small(), X[:99], y[:99]).report_.notes
    monkeypatch.setattr(route, "_RECHECK_SECONDS", 0)
    for gate in gated[1]:
        monkeypatch.setattr(gate, "is_open", True)
    eventually(lambda: RELAYED not in outsider.fit(small(), X[:99], y[:99]).report_.notes, 30)


def test_frozen_workers_dont_make_a_client_relay(rig):
    workers = [rig.process(name) for name in rig.names]
    with dtrain.Trainer(scheduler_file=rig.file, limits=dtrain.Limits(stall_timeout=2)) as trainer:
        try:
            for worker in workers:
                worker.suspend()
            with pytest.raises(dtrain.ClusterUnavailable, match="None of the 3 workers answers"):
                trainer.fit(small(), X, y)
        finally:
            for worker in workers:
                worker.resume()
        with dtrain.Trainer(trainer.client) as patient:
            assert RELAYED not in patient.fit(small(), X, y).report_.notes
