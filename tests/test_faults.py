"""Real signals to real processes, in each phase.

The time limits here are the promised ones with slack for a loaded machine: they tell a verdict
from a wait for some other time-out. `benchmarks/endurance.py` measures the real delays.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import psutil
import pyarrow as pa
import pytest
import xgboost
from harness import HOG, at_phase, eventually, table

import dtrain
from dtrain import DaskXGBClassifier, DaskXGBRegressor

X, y = table()
STALL, SLACK = 1.5, 4
PHASES = ["placing", "matrix", "bootstrap", "boosting", "predicting"]
MODEL = xgboost.XGBClassifier(n_estimators=2).fit(X, y)


def endless(**params):
    return DaskXGBClassifier(n_estimators=1_000_000, **params)


def run_with_fault(trainer, phase, fault):
    """Make a call, with `fault` striking in `phase`."""
    if phase in ("placing", "predicting"):

        def batches():
            for number in range(30):
                if number == 4:
                    fault()
                yield pa.RecordBatch.from_pandas(X.assign(y=y))

        rows = pa.RecordBatchReader.from_batches(pa.Schema.from_pandas(X.assign(y=y), False), batches())
        trainer.fit(endless(), rows, "y") if phase == "placing" else trainer.predict(MODEL, rows)
    elif phase == "boosting":
        trainer.fit(endless(), X, y, on_round=lambda done: done.index == 2 and fault() and False)
    else:
        with at_phase("boost" if phase == "bootstrap" else phase, fault):
            trainer.fit(endless(), X, y)


def expect(error, match, trainer, phase, fault, within):
    struck = []
    with pytest.raises(error, match=match) as caught:
        run_with_fault(trainer, phase, lambda: (fault(), struck.append(time.monotonic())))
    assert time.monotonic() - struck[0] < within + SLACK
    return caught.value


def assert_next_fit_works(rig, left_out=()):
    with rig.trainer(stall_timeout=STALL if left_out else 60) as trainer:
        report = trainer.fit(DaskXGBClassifier(n_estimators=2), X, y).report_
    assert (report.status, report.rows) == ("ok", len(X))
    assert set(left_out) <= set(report.workers_left_out)


@contextmanager
def thawing():
    frozen = []
    try:
        yield lambda process: (frozen.append(process), process.suspend())
    finally:
        for process in frozen:
            with suppress(psutil.NoSuchProcess):
                process.resume()


class Callback(xgboost.callback.TrainingCallback):
    """Does something on one rank, in round 2."""

    def __init__(self, action, rank=1):
        self.action, self.rank = action, rank

    def after_iteration(self, model, epoch, evals_log):
        if epoch == 2 and xgboost.collective.get_rank() == self.rank:
            self.action()
        return False


def second_rank(report):
    return report.workers[1].name


@pytest.mark.parametrize("phase", PHASES)
def test_worker_killed(rig, trainer, phase):
    worker, ranks = rig.process("w1"), []
    error = expect(
        dtrain.WorkerLost,
        "Worker w1 was lost",
        trainer,
        phase,
        lambda: (ranks.extend(rig.ranks("w1")), worker.kill()),
        2,
    )
    if phase != "predicting":
        assert pickle.loads(pickle.dumps(error)).report.status == "WorkerLost"
    eventually(lambda: not any(rank.is_running() and rank.status() != "zombie" for rank in ranks))
    assert_next_fit_works(rig)


@pytest.mark.parametrize("victim", ["host", "lender", "rank"])
@pytest.mark.parametrize("frozen", [False, True])
def test_fault_under_a_merged_rank(rig, victim, frozen):
    def strike(done):
        host = next(name for name in rig.names if done.rss_bytes[f"rank {name}"])
        struck.append(next(name for name in rig.names if (name == host) == (victim != "lender")))
        for process in rig.ranks(host) if victim == "rank" else [rig.process(struck[0])]:
            freeze(process) if frozen else process.kill()

    struck, error = (
        [],
        dtrain.FitStalled if frozen else dtrain.TrainingFailed if victim == "rank" else dtrain.WorkerLost,
    )
    with thawing() as freeze, rig.trainer(None, stall_timeout=STALL if frozen else 60) as trainer:
        with pytest.raises(error) as caught:
            trainer.fit(endless(), X, y, on_round=lambda done: done.index == 2 and strike(done))
        assert f"orker {struck[0]} " in str(caught.value) and len(caught.value.report.workers[0].merged_with) == 2


def test_worker_retired(rig, trainer):
    address = rig.addresses()["w1"]
    expect(dtrain.WorkerLost, "w1", trainer, "boosting", lambda: rig.client.retire_workers([address]), 2)
    rig.launcher.stop(["w1"])
    assert_next_fit_works(rig)


def test_data_whose_worker_has_gone_is_placed_again(rig, trainer):
    with trainer.place(X, y) as data:
        expected = trainer.fit(DaskXGBClassifier(n_estimators=2), data).predict_proba(X)
        rig.launcher.stop(["w2"], gently=False)
        model = trainer.fit(DaskXGBClassifier(n_estimators=2), data)
        assert data.rows_by_worker.keys() == {"w0", "w1"} and "placed again" in model.report_.notes[0]
        rig.launcher.stop(["w1"], gently=False)
        np.testing.assert_allclose(trainer.predict_proba(model, data), expected, atol=1e-6)


def test_worker_under_a_nanny(new_rig):
    rig = new_rig(nanny=True, memory="500MiB")

    def swell():
        import builtins

        builtins.ballast = b"x" * (480 << 20)

    def restart():
        rig.client.restart_workers([rig.addresses()["w0"]])

    with rig.trainer() as trainer:
        expect(dtrain.WorkerLost, "w0", trainer, "boosting", restart, 2)
        rig.wait(["w0"])
    # A budget above Dask's limit, so that it is the nanny that acts.
    with rig.trainer(memory="2GiB") as trainer:
        fault = lambda: rig.client.run(swell, workers=[rig.addresses()["w1"]], on_error="ignore")  # noqa: E731
        expect(dtrain.OutOfMemory, "w1 was killed by its nanny", trainer, "boosting", fault, 2)
    rig.wait(["w1"])
    assert_next_fit_works(rig)
    rig.assert_clean()


@pytest.mark.parametrize("phase", PHASES[1:])
def test_rank_killed(rig, trainer, phase):
    pid = rig.process("w1").pid
    expect(
        dtrain.TrainingFailed,
        "rank on worker w1 was killed by SIGKILL",
        trainer,
        phase,
        lambda: rig.rank("w1").kill(),
        2,
    )
    assert rig.process("w1").pid == pid
    assert_next_fit_works(rig)


@pytest.mark.parametrize("phase", PHASES)
def test_worker_frozen(rig, phase):
    worker = rig.process("w1")
    with thawing() as freeze, rig.trainer(stall_timeout=STALL) as trainer:
        error = expect(dtrain.FitStalled, "Worker w1 stalled", trainer, phase, lambda: freeze(worker), STALL + 2)
        assert "w0" not in str(error)
        if phase == "boosting":
            assert "phase boost, round " in str(error)
            assert_next_fit_works(rig, left_out=["w1"])


@pytest.mark.parametrize("phase", PHASES[1:])
def test_rank_frozen(rig, phase):
    with thawing() as freeze, rig.trainer(stall_timeout=STALL) as trainer:
        error = expect(dtrain.FitStalled, "w1 stalled.*rank", trainer, phase, lambda: freeze(rig.rank("w1")), STALL + 2)
        assert "w0" not in str(error)
        assert_next_fit_works(rig)


def test_idle_rank_that_is_dead_or_frozen_is_replaced(rig, trainer):
    with thawing() as freeze, trainer.place(X, y) as data:
        trainer.fit(DaskXGBClassifier(n_estimators=1), data)
        freeze(rig.rank("w0"))
        rig.rank("w1").kill()
        eventually(lambda: not rig.ranks("w1") and rig.rank("w0").status() == "stopped")
        assert trainer.fit(DaskXGBClassifier(n_estimators=1), data).report_.matrix == "built"


def spin(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


@pytest.mark.parametrize(("action", "limit"), [(lambda: threading.Event().wait(), STALL), (lambda: spin(1e9), 0.8)])
def test_callback_that_never_returns(rig, action, limit):
    with rig.trainer(stall_timeout=limit) as trainer, pytest.raises(dtrain.FitStalled) as caught:
        trainer.fit(endless(callbacks=[Callback(action)]), X, y)
    culprit = second_rank(caught.value.report)
    assert f"Worker {culprit} stalled" in str(caught.value)
    assert "round 2: it is stuck in the callback Callback" in str(caught.value)
    assert "So did" not in str(caught.value)


def test_slow_is_not_stalled(rig):
    class Slow(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            spin(2.5 * STALL) if epoch == 0 and xgboost.collective.get_rank() == 0 else time.sleep(STALL / 2)

    with rig.trainer(stall_timeout=STALL) as trainer:
        assert trainer.fit(DaskXGBClassifier(n_estimators=5, callbacks=[Slow()]), X, y).report_.status == "ok"


def test_blocked_input_is_a_stall(rig):
    release = threading.Event()
    blocked = pa.RecordBatchReader.from_batches(pa.schema({"y": pa.int8()}), iter(release.wait, True))
    with rig.trainer(stall_timeout=STALL) as trainer, pytest.raises(dtrain.FitStalled, match="waiting for its input"):
        trainer.fit(endless(), blocked, "y")
    release.set()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "SIGSEGV"),
        (lambda: os._exit(3), "exited with code 3"),
    ],
)
def test_one_rank_raises_or_crashes(rig, trainer, action, message):
    with pytest.raises(dtrain.TrainingFailed, match=message) as caught:
        trainer.fit(endless(callbacks=[Callback(action)]), X, y)
    assert f"orker {second_rank(caught.value.report)} " in str(caught.value)
    assert_next_fit_works(rig)


def test_timeout_counts_the_queue_and_cancels_only_its_own_fit(rig, trainer):
    def another_fit(done):
        if done.index == 0:
            with rig.trainer(timeout=1) as other, ThreadPoolExecutor() as pool:
                error = pool.submit(other.fit, endless(), X, y).exception()
            assert isinstance(error, dtrain.FitTimeout) and "in phase queue" in str(error)

    assert trainer.fit(DaskXGBClassifier(n_estimators=3, **HOG), X, y, on_round=another_fit).report_.status == "ok"
    with rig.trainer(timeout="3s") as hurried, pytest.raises(dtrain.FitTimeout, match="3 s"):
        hurried.fit(endless(), X, y)


def test_waiting_in_the_queue_is_not_a_stall(rig, trainer):
    with rig.trainer(stall_timeout=STALL) as other, ThreadPoolExecutor() as pool:
        waiting = []

        def hold(done):
            waiting.append(pool.submit(other.fit, DaskXGBClassifier(n_estimators=1), X, y))
            time.sleep(2.5 * STALL)

        trainer.fit(DaskXGBClassifier(n_estimators=1, **HOG), X, y, on_round=hold)
        assert waiting[0].result().report_.phases["queue"] > STALL


def test_fits_run_side_by_side_and_one_may_be_cancelled(trainer):
    def cancel(done):
        raise KeyboardInterrupt

    with ThreadPoolExecutor(4) as pool:
        fits = [
            pool.submit(trainer.fit, DaskXGBClassifier(n_estimators=5), X, y, on_round=cancel if n == 1 else None)
            for n in range(4)
        ]
    assert isinstance(fits.pop(1).exception(), KeyboardInterrupt)
    for fit in fits:
        np.testing.assert_array_equal(fit.result().predict_proba(X[:99]), fits[0].result().predict_proba(X[:99]))


def test_two_clients_place_and_release_equal_data(rig):
    def cycle(_):
        with dtrain.Trainer(scheduler_file=rig.file) as trainer:
            for _ in range(25):
                with trainer.place(X[:100], y[:100]) as data:
                    yield len(trainer.predict(MODEL, data))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda n: sum(cycle(n)), range(2))) == [2500, 2500]


@pytest.mark.parametrize(
    ("phase", "frozen"), [("placing", False), ("boosting", False), ("predicting", True), ("boosting", True)]
)
def test_scheduler_killed_or_frozen(new_rig, phase, frozen):
    rig = new_rig()
    scheduler = rig.process("scheduler")
    with (
        thawing() as freeze,
        dtrain.Trainer(scheduler_file=rig.file, limits=dtrain.Limits(STALL if frozen else 60)) as trainer,
    ):
        if phase == "predicting":  # it may finish within the limit, but then the next call can't begin
            with pytest.raises(dtrain.ClusterUnavailable, match="scheduler has sent nothing"):
                run_with_fault(trainer, phase, lambda: freeze(scheduler))
                trainer.predict(MODEL, X)
        else:
            expect(
                dtrain.ClusterUnavailable,
                "scheduler",
                trainer,
                phase,
                lambda: freeze(scheduler) if frozen else scheduler.kill(),
                5,
            )
    if frozen:
        rig.assert_clean()
        assert_next_fit_works(rig)


CLIENT = """
import logging, sys, numpy as np, dtrain
from dtrain.job.fit import fit
from dtrain.job.boost import Follower
from dtrain.core.spec import FitSpec
from dtrain.read.tables import Parts, Tables
X = np.random.rand(60_000, 3)
def parts():
    for number in range(10**9 if sys.argv[2] == "placing" else 1):
        number == 4 and print("now", flush=True)
        yield __import__("pyarrow").table({"x": X[:, 0], "y": X[:, 1]})
with dtrain.Trainer(scheduler_file=sys.argv[1], limits=dtrain.Limits(float(sys.argv[3]))) as trainer:
    try:
        spec, data = FitSpec.of(None, {"n_estimators": 10**6}), Tables(Parts(parts), {"label": "y"})
        follower = Follower(on_round=lambda r: r.index == 2 and print("now", flush=True))
        fit(trainer.cluster, spec, data, follower=follower)
    except (dtrain.DtrainError, KeyboardInterrupt) as error:
        print(type(error).__name__, error, flush=True)
        sys.stdin.read()
"""


@contextmanager
def client_process(rig, phase, stall_timeout=60):
    command = [sys.executable, "-c", CLIENT, rig.file, phase, str(stall_timeout)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "now\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("phase", ["placing", "boosting"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_client_signalled(rig, phase, number):
    with client_process(rig, phase) as process:
        process.send_signal(number)
        if number == signal.SIGINT:  # the process lives on, as a notebook's does
            assert process.stdout.readline().startswith("KeyboardInterrupt")
        rig.assert_clean()


def test_client_suspended(rig):
    with client_process(rig, "boosting", STALL) as process:
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: not [item for item in rig.held() if item == "turn" or item.startswith("dtrain-shard")])
        assert_next_fit_works(rig)
        process.send_signal(signal.SIGCONT)
        assert "gave up on this client" in process.stdout.readline()
        rig.assert_clean()


def test_scratch_disk_full(rig, trainer):
    worker = rig.process("w1")
    limits = worker.rlimit(resource.RLIMIT_FSIZE)
    worker.rlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(dtrain.OutOfMemory, match=f"worker w1, {rig.folder / 'w1'}"):
            trainer.fit(endless(), X, y)
    finally:
        worker.rlimit(resource.RLIMIT_FSIZE, limits)
    assert_next_fit_works(rig)


def test_data_that_cannot_fit_is_refused_before_it_moves(rig):
    huge = np.broadcast_to(np.float32(1), (10**9, 1000))
    with rig.trainer(memory="1GiB") as trainer, pytest.raises(dtrain.OutOfMemory, match=r"can't fit.*1.00 GiB"):
        trainer.fit(DaskXGBRegressor(), huge, huge[:, 0])
    with rig.trainer() as trainer, pytest.raises(dtrain.OutOfMemory, match=r"scratch directory.*free"):
        trainer.place(huge, huge[:, 0])


def grow_shared_memory():
    import mmap

    ballast = mmap.mmap(-1, 900 << 20)  # which RLIMIT_DATA doesn't count
    ballast[:: mmap.PAGESIZE] = b"x" * (len(ballast) // mmap.PAGESIZE)
    time.sleep(60)


@pytest.mark.parametrize(("action", "how"), [(lambda: b"x" * (2 << 30), "refused"), (grow_shared_memory, "stopped")])
def test_rank_over_its_budget(rig, action, how):
    pids = {name: process.pid for name, process in rig.launcher.running.items()}
    with (
        rig.trainer(memory="700MiB") as trainer,
        pytest.raises(dtrain.OutOfMemory, match=f"700.00 MiB.*round [23].*{how}"),
    ):
        trainer.fit(endless(callbacks=[Callback(action)]), X, y)
    assert {name: process.pid for name, process in rig.launcher.running.items()} == pids


def test_deep_trees_on_wide_data_name_the_setting(rig):
    wide = np.random.default_rng(0).random((8000, 400), np.float32)
    with rig.trainer(memory="600MiB") as trainer, pytest.raises(dtrain.OutOfMemory, match="max_depth 18"):
        trainer.fit(DaskXGBRegressor(max_depth=18, n_estimators=3), wide, wide.sum(axis=1))


def test_rank_that_has_grown_is_replaced(rig, trainer):
    def leak():
        sys.ballast = b"x" * (300 << 20)

    pids = []
    model = DaskXGBClassifier(n_estimators=3, callbacks=[Callback(leak)])
    trainer.fit(model, X, y, on_round=lambda done: pids.append({name: rig.rank(name).pid for name in rig.names}))
    assert {name for name in rig.names if pids[0][name] not in [r.pid for r in rig.ranks(name)]} == {
        second_rank(model.report_)
    }


def test_scheduler_past_its_budget(rig):
    with rig.trainer(scheduler_memory="20MiB") as trainer, pytest.raises(dtrain.LeakDetected, match="scheduler"):
        trainer.fit(DaskXGBClassifier(n_estimators=1), X[:50], y[:50])


def add_ballast(mib):
    sys.ballast = [*getattr(sys, "ballast", []), b"x" * (mib << 20)]


def test_leaking_worker_is_noted_and_then_named(new_rig):
    rig, notes = new_rig(1), []
    with (
        rig.trainer(memory="600MiB") as trainer,
        pytest.raises(dtrain.LeakDetected, match="Worker w0 has grown steadily"),
    ):
        for _ in range(30):
            notes += trainer.fit(DaskXGBClassifier(n_estimators=1), X[:50], y[:50]).report_.notes
            rig.client.run(add_ballast, 30)
    assert "Worker w0 has grown steadily" in notes[0]


def test_paused_worker(new_rig):
    rig = new_rig(memory="2GiB", environment={"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "0.15"})

    def pause(name):
        address = rig.addresses()[name]
        rig.client.run(add_ballast, 300, workers=[address])
        eventually(lambda: rig.client.scheduler_info(-1)["workers"][address]["status"] == "paused")

    with rig.trainer() as trainer:
        during = trainer.fit(
            DaskXGBClassifier(n_estimators=3), X, y, on_round=lambda done: done.index == 0 and pause("w0")
        )
        assert len(during.report_.workers) == 2
        assert "paused" in trainer.fit(DaskXGBClassifier(n_estimators=1), X, y).report_.workers_left_out["w0"]
        pause("w1")
        with pytest.raises(dtrain.OutOfMemory, match=r"paused every worker.*MiB of its 2.00 GiB"):
            trainer.fit(endless(), X, y)


def test_failed_fits_leave_the_workers_level(new_rig):
    rig = new_rig(1)
    worker, seen = rig.process("w0"), []
    with rig.trainer() as trainer:
        for number in range(100):
            with pytest.raises(dtrain.TrainingFailed) if number % 20 == 5 else nullcontext():
                trainer.fit(
                    DaskXGBRegressor(n_estimators=1, objective="reg:logistic"), X[:50], y[:50] + (number % 20 == 5)
                )
            if number in (19, 99):
                rig.assert_clean()
                seen.append(
                    [(p.memory_info().rss >> 20, p.num_threads(), p.num_fds()) for p in (worker, psutil.Process())]
                )
    assert (np.diff(seen, axis=0) <= [20, 2, 4]).all()


def test_too_few_workers(rig):
    with (
        dtrain.Trainer(rig.client, workers=4, wait=0.5) as trainer,
        pytest.raises(dtrain.ClusterUnavailable, match="3 of the 4"),
    ):
        trainer.fit(endless(), X, y)


def test_late_worker_is_awaited_and_shards_follow_capacity(new_rig):
    rig = new_rig(1)
    rig.add("half", memory="1GiB")
    with dtrain.Trainer(rig.client, workers=2) as trainer, trainer.place(*table(600_000)) as data:
        assert data.rows_by_worker["w0"] / data.rows_by_worker["half"] == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        ("sys.modules['dtrain'] = None", "odd can't load dtrain"),
        ("import dtrain.version as v; v.PROTOCOL = 99", "odd has protocol 99"),
    ],
)
def test_worker_with_no_dtrain_or_another(rig, trainer, sabotage, message):
    rig.add("odd")
    try:
        rig.wait(["odd"])
        rig.client.run(exec, f"import sys; {sabotage}", {}, workers=[rig.addresses()["odd"]])
        with pytest.raises(dtrain.ClusterUnavailable, match=message):
            trainer.fit(endless(), X, y)
    finally:
        rig.launcher.stop(["odd"], gently=False)
        eventually(lambda: "odd" not in rig.addresses())
