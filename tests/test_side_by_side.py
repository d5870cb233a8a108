"""Fits that dtrain sizes itself, and jobs that share the workers."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa
import pytest
import xgboost
from harness import eventually, table
from sklearn.metrics import log_loss

import dtrain
from dtrain import DaskXGBClassifier

X, y = table()


def sampling(rounds=40, **params):
    return DaskXGBClassifier(n_estimators=rounds, subsample=0.7, colsample_bynode=0.7, **params)


def trees(model):
    return model.get_booster().get_dump()


def listening(rig):
    ranks = [rank for name in rig.names for rank in rig.ranks(name)]
    return [each.laddr.port for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]


class InRound(xgboost.callback.TrainingCallback):
    def __init__(self, index, action):
        self.index, self.action = index, action

    def after_iteration(self, model, epoch, evals_log):
        if epoch == self.index:
            self.action()


@contextmanager
def beside_a_fit(trainer, **options):
    """Hold a fit in its round 5 for the length of the block. Yields its future."""
    reached, go_on = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        hold = lambda done: done.index == 5 and not reached.set() and not go_on.wait()  # noqa: E731
        fit = pool.submit(trainer.fit, sampling(), X, y, on_round=hold, **options)
        try:
            eventually(lambda: reached.is_set() or fit.done(), 60)
            yield fit
        finally:
            go_on.set()


def test_workers_of_one_machine_make_one_rank_that_opens_no_port(rig, sized, solo):
    ports = []
    model = sized.fit(sampling(), X, y, on_round=lambda done: done.index == 1 and ports.extend(listening(rig)))
    (rank,) = model.report_.workers
    assert sorted([rank.name, *rank.merged_with]) == rig.names and (rank.rows, rank.budget_bytes) == (len(X), 6 << 30)
    assert not ports and "share one machine" in model.report_.sizing in model.report_._repr_html_()
    assert trees(model) == trees(solo.fit(sampling(), X, y))


@pytest.mark.parametrize("ranks", [None, 2])
def test_placed_data_gives_the_same_model_and_keeps_its_matrix(sized, ranks):
    with sized.place(X, y) as data:
        direct, *placed = (sized.fit(sampling(), *on, ranks=ranks) for on in [(X, y), [data], [data]])
    assert trees(direct) == trees(placed[0]) == trees(placed[1]) and placed[1].report_.matrix == "cached"


def test_fits_and_predictions_run_beside_a_fit_on_every_worker(rig, sized):
    alone = sized.fit(sampling(), X, y)
    with beside_a_fit(sized, ranks=3) as long, rig.trainer(None, timeout=60) as other:
        assert trees(other.fit(sampling(), X, y)) == trees(alone)
        np.testing.assert_array_equal(other.predict(alone, X), alone.predict(X))
        assert not long.done()
    assert long.result().report_.status == "ok"


def test_small_input_is_scored_in_this_process(rig, sized):
    model = sized.fit(sampling(2), X, y)
    expected, last = sized.predict_proba(model, X), sized.jobs()[-1].id
    np.testing.assert_array_equal(sized.predict_proba(model, X[:10_000]), expected[:10_000])
    assert sized.jobs()[-1].id == last and sized.job(last).info.kind == "predict"


def test_fits_from_threads_spread_over_the_workers(sized):
    together = threading.Barrier(3, timeout=60)

    def fit(_):
        return sized.fit(sampling(), data, on_round=lambda done: done.index == 0 and together.wait() < 0)

    with sized.place(X, y) as data, ThreadPoolExecutor(3) as pool:
        models = list(pool.map(fit, range(3)))
    assert len({model.report_.workers[0].name for model in models}) == 3
    assert trees(models[0]) == trees(models[1]) == trees(models[2])


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: b"x" * (7 << 30), dtrain.OutOfMemory),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), dtrain.TrainingFailed),
    ],
)
def test_one_jobs_fault_leaves_its_neighbour_alone(sized, action, error):
    alone = sized.fit(sampling(), X, y)
    with ThreadPoolExecutor() as pool, beside_a_fit(sized, ranks=3), beside_a_fit(sized) as neighbour:
        faulty = pool.submit(sized.fit, sampling(callbacks=[InRound(2, action)]), X, y, name="faulty")
        # After a want of memory it waits to have the workers to itself.
        waits = lambda job: job.info.name == "faulty" and job.info.status == "queued" and job.info.rows  # noqa: E731
        eventually(lambda: faulty.done() or any(map(waits, sized.jobs()[-9:])), 60)
    assert isinstance(faulty.exception(), error) and trees(neighbour.result()) == trees(alone)
    assert not neighbour.result().report_.recoveries


def test_job_that_outgrows_its_share_gets_all_the_memory_even_if_its_input_is_spent(rig, solo):
    stream = pa.Table.from_pandas(X.assign(y=y)).to_reader()
    with rig.trainer(None, memory="700MiB") as trainer:
        model = trainer.fit(sampling(callbacks=[InRound(30, lambda: np.empty(1000 << 20, np.uint8))]), stream, "y")
    assert [each.error for each in model.report_.recoveries] == ["OutOfMemory"]
    assert "to itself" in model.report_.notes[0] and trees(model) == trees(solo.fit(sampling(), X, y))


class Meeting(xgboost.callback.TrainingCallback):
    """Holds each fit until two ranks have been at work, which they can only have been side by side."""

    def __init__(self, folder, then=bool):
        self.folder, self.then = folder, then

    def before_training(self, model):
        (self.folder / str(os.getpid())).touch()
        while len(list(self.folder.iterdir())) < 2:
            time.sleep(0.02)
        self.then()
        return model


two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="folds run in turn on one core")


@two_cores
def test_folds_run_side_by_side_with_the_same_results(sized, tmp_path):
    together = sized.cross_validate(sampling(5, callbacks=[Meeting(tmp_path)]), X, y, folds=3)
    in_turn = sized.cross_validate(sampling(5), X, y, folds=3, on_round=lambda done: False)
    np.testing.assert_array_equal(together.proba, in_turn.proba)
    assert together.scores["logloss"] == pytest.approx(in_turn.scores["logloss"], rel=1e-12)
    assert trees_of(together) == trees_of(in_turn)


def trees_of(result):
    return result.model.booster.get_dump()


@two_cores
@pytest.mark.parametrize("fault", ["Ctrl-C", "crash"])
def test_all_folds_end_with_the_first_fault(rig, sized, tmp_path, fault):
    def strike(client=os.getpid()):  # noqa: B008
        if os.getpid() == max(int(path.name) for path in tmp_path.iterdir()):
            os.kill(client, signal.SIGINT) if fault == "Ctrl-C" else os._exit(3)

    with pytest.raises(KeyboardInterrupt if fault == "Ctrl-C" else dtrain.TrainingFailed):
        sized.cross_validate(sampling(10**6, callbacks=[Meeting(tmp_path, strike)]), X, y)
    assert not [thread for thread in threading.enumerate() if thread.name == "dtrain-lane"]


@pytest.mark.parametrize("visit", ["probe", "request", "idle"])
def test_stray_connections_to_the_ranks_ports_cost_the_fit_nothing(rig, trainer, visit):
    def knock(done):
        ports.extend(listening(rig) if done.index == 1 else ())
        for port in ports if done.index == 1 else ():
            line = lines.enter_context(socket.create_connection(("127.0.0.1", port)))
            line.send(b"GET /health HTTP/1.1\r\n\r\n" * (visit == "request"))
            if visit != "idle":
                line.close()

    ports = []
    with ExitStack() as lines:
        model = trainer.fit(sampling(8), X, y, on_round=knock)
        assert len(ports) >= 4 and trees(model) == trees(trainer.fit(sampling(8), X, y))


class OnlySums(xgboost.callback.TrainingCallback):
    """Fails a fit in which a value that could be a row's label or score goes over XGBoost's link."""

    def before_training(self, model):
        def allreduce(values, op):
            assert values.dtype != np.float32, "labels and scores are float32, and counts aren't"
            return original(values, op)

        original, xgboost.collective.allreduce = xgboost.collective.allreduce, allreduce
        self.undo = lambda: setattr(xgboost.collective, "allreduce", original)
        return model

    def after_training(self, model):
        self.undo()
        return model


def test_no_label_or_score_crosses_xgboosts_link(trainer):
    params = {"n_estimators": 3, "eval_metric": ["auc", "aucpr", log_loss]}
    ours = trainer.fit(DaskXGBClassifier(callbacks=[OnlySums()], **params), X, y, eval_set=[(X, y)])
    plain = xgboost.XGBClassifier(**params).fit(X, y, eval_set=[(X, y)], verbose=False)
    for name, values in plain.evals_result()["validation_0"].items():
        assert ours.evals_result()["validation_0"][name] == pytest.approx(values, abs=1e-5)
