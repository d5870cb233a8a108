import dtrain
from dtrain.cluster.launch import Launcher


def test_connecting_leaves_no_failed_handshake_in_the_schedulers_log(tmp_path):
    with Launcher(tmp_path / "scheduler.json") as launcher:
        launcher.start_scheduler(tls=True)
        with dtrain.Trainer(scheduler_file=launcher.scheduler_file) as trainer:
            assert trainer.jobs() == []
        log = launcher.log("scheduler").read_text()
    assert "Receive client connection" in log and "handshake" not in log
