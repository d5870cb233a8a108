"""However a job ends, and whatever runs beside it, it gives the right error and leaves nothing."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import distributed
import pytest
import xgboost
from harness import HOG, at_phase, eventually, table

import dtrain
from dtrain.job import named, threads
from dtrain.worker import dask_tasks

X, y = table()
MODEL = xgboost.XGBClassifier(n_estimators=2).fit(X.values, y)
LAZY = da.random.default_rng(0).random((900, 4), chunks=(100, 4))


def small(rounds=1):
    return dtrain.DaskXGBClassifier(n_estimators=rounds)


def test_ctrl_c_as_a_job_starts_ends_it(rig, trainer, monkeypatch):
    def start_and_interrupt(work):
        started.append(start(work))
        raise KeyboardInterrupt

    start, started = threads.start, []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threads, "start", start_and_interrupt)
        trainer.fit(small(), X, y)
    eventually(started[0].done)


def test_job_that_ends_while_it_fetches_results_spares_the_users_gather(rig, caplog):
    """Dask serves all the gathers that wait on a client with one request."""
    client, slots = rig.client, rig.client._gather_semaphore
    theirs, taken = client.submit(abs, -1), slots._value
    eventually(theirs.done)
    with rig.trainer() as trainer, ThreadPoolExecutor() as pool:
        for _ in range(taken):
            client.sync(slots.acquire)
        try:
            job = pool.submit(trainer.place, LAZY, LAZY[:, 0])
            eventually(lambda: client._gather_future, 30)
            gathering = pool.submit(client.gather, theirs)
            eventually(lambda: theirs.key in client._gather_keys)
            client.cancel([distributed.Future(key, client) for key in list(client.futures) if "place" in key[0]])
            assert isinstance(job.exception(10), dtrain.Cancelled)
        finally:
            for _ in range(taken):
                client.loop.add_callback(slots.release)
        assert gathering.result(10) == 1
    theirs.release()
    gc.collect()
    assert "never retrieved" not in caplog.text


@pytest.mark.parametrize("phase", ["place", "boost"])
def test_closing_the_client_during_a_job(rig, phase):
    trainer = dtrain.Trainer(scheduler_file=rig.file)
    with at_phase(phase, trainer.close), pytest.raises(dtrain.ClusterUnavailable):
        trainer.fit(small(10**6), LAZY, (LAZY[:, 0] > 0.5).astype(int))


def test_jobs_beside_placed_data_leave_nothing_in_the_schedulers_computation(rig, trainer):
    def fits(dask_scheduler):
        return [group.name for group in dask_scheduler.computations[-1].groups if "dtrain-fit" in group.name]

    with trainer.place(X[:99], y[:99]) as data:
        for _ in range(3):
            trainer.fit(small(), data)
        eventually(lambda: not rig.client.run_on_scheduler(fits))


def test_short_pause_loses_no_named_dataset(rig, trainer):
    trainer.place(X, y, name="kept")
    (worker := rig.process("w1")).suspend()
    (resuming := threading.Timer(3, worker.resume)).start()
    try:
        assert trainer.dataset("kept").rows == len(X)
    finally:
        resuming.join()
        trainer.drop_dataset("kept")


def test_inner_job_is_not_stuck_behind_tasks_that_wait_for_the_outer_jobs_rank(new_rig):
    def queue_length(dask_worker):
        return len(dask_worker.extensions["dtrain"].resources.reservations.queue)

    def on_round(done):
        others.append(pool.submit(lambda: trainer.predict(MODEL, LAZY).compute()))
        eventually(lambda: [*rig.client.run(queue_length).values()] == [2])
        assert len(trainer.place(LAZY + 1)) == 900

    rig, others = new_rig(1), []
    with rig.trainer(timeout=30) as trainer, ThreadPoolExecutor() as pool:
        trainer.fit(small().set_params(**HOG), X, y, on_round=on_round)
        assert len(others[0].result()) == 900


def test_worker_lost_just_before_a_name_is_given(new_rig, monkeypatch):
    async def lose_worker_first(driver, name):
        rig.process("w1").kill()
        await driver.until(lambda: any(link.watched.failure for link in driver.links.values()))
        return await lock(driver, name)

    rig, lock = new_rig(), named._lock
    monkeypatch.setattr(named, "_lock", lose_worker_first)
    with rig.trainer() as trainer, pytest.raises(dtrain.WorkerLost):
        trainer.place(X, y, name="late")


def test_placing_a_collection_fails_no_task(rig, trainer):
    def failed(dask_scheduler):
        return [key for key, _, state, *_ in dask_scheduler.transition_log if state == "erred"]

    before = rig.client.run_on_scheduler(failed)
    trainer.place(LAZY, LAZY[:, 0]).release()
    assert set(rig.client.run_on_scheduler(failed)) <= set(before)


def test_task_that_outlives_its_job_says_so(rig):
    graph = {"late": dask_tasks.task("late", dask_tasks.run_partition, "an ended session")}
    late = rig.client.get(graph, "late", sync=False)
    with pytest.raises(ConnectionError, match="job has ended"):
        late.result()
    late.release()
