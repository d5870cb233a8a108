"""A real Dask Gateway on one host, whose clusters listen on that host's loopback, and a client on another."""

import sys

import pytest
from harness import eventually
from hosts.network import ADDRESSES, Network

pytest.importorskip("dask_gateway")
pytest.importorskip("dask_gateway_server")

URL = f"http://{ADDRESSES['scheduler']}:8000"
CONFIG = f"""
c.DaskGateway.backend_class = "dask_gateway_server.backends.local.UnsafeLocalBackend"
c.Proxy.address = "{ADDRESSES["scheduler"]}:8000"
c.ClusterConfig.scheduler_cmd = [{sys.executable!r}, "-m", "distributed.cli.dask_scheduler"]
c.ClusterConfig.worker_cmd = [{sys.executable!r}, "-m", "distributed.cli.dask_worker"]
"""
CLIENT = f"""
import dask.array as da, dask_gateway, numpy as np, dtrain
from dtrain.cluster.doctor import examine
from dtrain.policy.reach import RELAYED
X = np.random.default_rng(0).random((60_000, 4))
with dask_gateway.Gateway({URL!r}) as gateway, gateway.new_cluster() as cluster:
    assert cluster.scheduler_address.startswith("gateway://")
    cluster.scale(2)
    with dtrain.Trainer(cluster, workers=2) as trainer, trainer.place(X, X[:, 0] > 0.5) as data:
        model = trainer.fit(dtrain.DaskXGBClassifier(n_estimators=2), data)
        assert RELAYED in model.report_.notes
        assert any("2 of them only through the scheduler" in each.text for each in examine(trainer.cluster))
    with cluster.get_client():
        lazy = da.from_array(X, chunks=(20_000, 4)).persist()
        model = dtrain.DaskXGBClassifier(n_estimators=2).fit(lazy, lazy[:, 0] > 0.5)
        assert np.mean(model.predict(lazy).compute() == (X[:, 0] > 0.5)) > 0.99
"""


def test_fit_and_predict_through_a_gateway(tmp_path):
    network = Network(tmp_path)
    try:
        network.build()
        (tmp_path / "scheduler/config.py").write_text(CONFIG)
        with network.python("scheduler", "-m", "dask_gateway_server", "--config", "config.py") as server:
            try:
                eventually(lambda: any("server started" in line for line in server.stderr), 30)
                with network.python("client", "-c", CLIENT) as client:
                    errors = client.communicate()[1]
            finally:
                server.terminate()
                log = server.communicate()[1]
        assert client.returncode == 0, errors + log
    finally:
        network.close()
