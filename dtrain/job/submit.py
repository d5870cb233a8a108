"""Starting a detached fit: place its rows as any fit does, and hand them and the job over to a child of one worker.

    submitter                    worker                  its child (`dtrain.detached_driver`)
    places the rows
    `start` -------------------> starts the child -----> leases the rows
    waits for the ledger <------------------------------ calls `fit`, and so tells the ledger under the same id
    `confirm`, and leaves        keeps the files <------ checkpoints, and at last the outcome

So the rows always have a lease, and the job always has a line in the ledger. `collect` fetches the outcome.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dtrain.core.checkpoint import Checkpoint
from dtrain.core.spec import FitSpec
from dtrain.core.wire import Blob, pack
from dtrain.errors import DtrainError, InputError
from dtrain.job import admit, collect, jobs
from dtrain.job.boost import Follower
from dtrain.job.cluster import Cluster
from dtrain.job.driver import Driver, drive
from dtrain.job.fit import Data, prepare
from dtrain.job.link import Link
from dtrain.job.place import Shards
from dtrain.job.placement import Placement
from dtrain.limits import Limits
from dtrain.report.facts import JobInfo, jsonable
from dtrain.report.recorder import Recorder
from dtrain.report.records import FitReport
from dtrain.worker import detached

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Order:
    """All that the driving process needs, apart from its way to the scheduler."""

    spec: FitSpec
    inputs: Sequence[Placement]  # the training rows, and then each evaluation set
    spares: dict[str, Placement]  # by an input's id, a copy that lies wholly on the driving worker
    resume: Checkpoint | None
    limits: Limits
    on_gpu: bool
    report: FitReport  # so far
    estimator: Blob  # for whoever collects the model


def submit(
    cluster: Cluster,
    spec: FitSpec,
    data: Data,
    evals: Sequence[Data],
    follower: Follower,
    resume: Checkpoint | str | os.PathLike[str] | None,
    estimator: object,
) -> JobInfo:
    """Return once the fit no longer needs this process. `estimator` comes back with the model, unread."""
    recorder, is_started = Recorder(), False
    report = recorder.report
    report.detached = True

    async def work(driver: Driver) -> JobInfo:
        nonlocal is_started
        settled, _, train, subsets = await job.place_inputs(driver)
        if (checkpoint := job.boosting.checkpoint) is not None:
            checkpoint.check(checkpoint.data, jsonable(settled.settings()))  # the rows are compared once they are built
        inputs = [train, *(subset.placement for subset in subsets)]
        admit.keep_only(driver, [address for each in inputs for address in each.names])
        link = await _least_burdened([driver.links[address] for address in train.names])
        exposed = {each.id: each for each in inputs if spec.retries and set(each.names) != {link.address}}
        spares = {key: await _copy_to(link, each) for key, each in exposed.items()}
        await driver.enter("queue")
        so_far = replace(report, driven_at=link.address)
        order = Order(spec, inputs, spares, checkpoint, cluster.limits, cluster.on_gpu, so_far, pack(estimator))
        is_started = True
        return await _hand_over(driver, link, pack(order))

    def recover(driver: Driver, error: DtrainError) -> bool:
        return not is_started and job.recover(driver, error)

    try:
        if cluster.embedded:
            raise needs_lasting_cluster()
        if spec.pruners:
            raise InputError("Optuna's pruning callback needs this process, which a detached fit doesn't keep.")
        job = prepare(cluster, spec, data, evals, follower, resume, recorder)
        try:
            return drive(cluster, work, "fit", follower.display, recorder, recover)
        finally:
            job.release_rows()
    except BaseException as error:
        recorder.finish(error)
        raise


async def _least_burdened(links: Sequence[Link]) -> Link:
    """Choose the worker that is to drive. It is one that has rows, since the fit depends on those in any case."""
    counts = await asyncio.gather(*(link.request(detached.count_drivers) for link in links))
    return links[counts.index(min(counts))]


async def _copy_to(link: Link, placement: Placement) -> Placement:
    """Return the same rows, all on one worker. Those that it had already stay in their own shard."""
    shards, moves = Shards(), [(address, slot, link) for address, own in placement.slots.items() for slot in own]
    return shards.placement(placement.profile, placement.digest, await shards.move(moves))


async def _hand_over(driver: Driver, link: Link, order: Blob) -> JobInfo:
    job_id = driver.recorder.report.id
    await link.request(detached.start, job_id, order)
    with driver.excused():  # the worker kills a child that gets nowhere
        while True:
            ending = await link.request(detached.ending, job_id)
            if (info := await jobs.look_up(driver, job_id)).driven_at:
                await link.request(detached.confirm, job_id)
                return info
            if ending is not None:
                await collect.fetch(link, info, ending, takes_model=True)  # which raises the child's error
            await asyncio.sleep(_POLL_SECONDS)


def needs_lasting_cluster() -> InputError:
    return InputError(
        "A detached fit needs a cluster that outlasts this process, and a private one ends with it.\n"
        "Start one with `dtrain cluster up`, and name it with scheduler_file= (--scheduler-file)."
    )
