"""Scoring rows in the workers' ranks: rows that are sent there, that are placed there, or that Dask tasks compute."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import distributed
import numpy as np
from more_itertools import constrained_batches

from dtrain.core.batch import FIRST_ROWS, Array, Batch, Rows
from dtrain.core.folds import Fold
from dtrain.core.output import Scores
from dtrain.core.scorer import SHAP_ROWS, STEP_BYTES, Scorer
from dtrain.core.slots import Slot, slices
from dtrain.core.wire import Blob, pack, pack_call
from dtrain.job import admit, supply
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.job.pipeline import Pipeline
from dtrain.job.placement import Placement
from dtrain.job.reading import read_ahead
from dtrain.job.tasks import Tasks
from dtrain.net.messages import Share
from dtrain.policy.admission import busyness
from dtrain.policy.balance import Balance
from dtrain.policy.estimate import IDLE_RANK_BYTES
from dtrain.rank import score as in_rank
from dtrain.read.source import OnWorkers
from dtrain.version import versions
from dtrain.worker import partitions
from dtrain.worker.lazy import PartitionScorer
from dtrain.worker.session import Session

_MOST_UNDER_WAY = 12
_MODEL_COPIES = 6  # what a rank takes while it loads a model, as a multiple of its packed size


async def score_batches(
    driver: Driver, scorer: Scorer, batches: Iterator[Batch], rows: int | None, deliver: Callable[[list[Array]], None]
) -> None:
    """As `Scorer.here`, but batches go straight through the workers to their ranks."""
    links = await admit.join_for_work(driver, driver.cluster.on_gpu)
    links = [link for link in links if busyness(link.info) == busyness(links[0].info)]  # the least busy
    links = links if rows is None else links[: max(rows // (SHAP_ROWS if scorer.is_slow else FIRST_ROWS), 1)]
    await _prepare(driver, scorer, links)
    balance, scoring = Balance(links), Pipeline[list[Scores]](min(2 * len(links), _MOST_UNDER_WAY))

    async def hand_over(done: list[list[Scores]]) -> None:
        for scores in done:
            with driver.waiting_for("its scores to be written"):
                await driver.caller.call(deliver, scorer.counted(scores))

    async for batch in read_ahead(driver, batches):
        for part in slices(batch, scorer.most_rows):
            await hand_over(await scoring.add(balance.choose(part.rows).run([], in_rank.score, part, scorer.outputs)))
    await hand_over(await scoring.finish())


async def score_placed(
    driver: Driver, scorer: Scorer, placement: Placement, fold: Fold | None = None
) -> tuple[Array, Array]:
    """Return the first output for all of a dataset's rows, and which rows have one: those in `fold`."""
    replace(placement.profile, labels=None).check_against(scorer.model.schema, "the dataset")
    values, scored = scorer.table(placement.profile.rows).values, np.zeros(placement.profile.rows, bool)
    links = [driver.links[address] for address in placement.names]
    await _prepare(driver, scorer, links)
    step = scorer.most_rows

    def cost(piece: tuple[Slot, range]) -> int:
        return max(piece[0].size, len(piece[1]) * STEP_BYTES // scorer.most_rows)

    async def on(link: Link) -> None:
        # Small slots go together, since a call costs a millisecond or two.
        pieces = [
            (s, range(s.rows)[at : at + step]) for s in placement.slots[link.address] for at in range(0, s.rows, step)
        ]
        scoring, shards = Pipeline[list[tuple[Rows, Scores]]](1), placement.shards(link.address)
        for some in constrained_batches(pieces, STEP_BYTES, get_len=cost, strict=False):
            store(await scoring.add(link.run(shards, in_rank.score_stored, some, scorer.outputs[0], fold)))
        store(await scoring.finish())

    def store(done: list[list[tuple[Rows, Scores]]]) -> None:
        for rows, scores in (pair for pairs in done for pair in pairs):
            values[rows], scored[rows] = scorer.counted([scores])[0], True

    await asyncio.gather(*map(on, links))
    return values, scored


async def score_in_tasks(
    driver: Driver, scorer: Scorer, source: OnWorkers
) -> tuple[Tasks, list[distributed.Future], list[int]]:
    """Score each piece where it is computed. Returns the tasks, and each piece's scores and number of rows."""
    links = await admit.join_for_work(driver, driver.cluster.on_gpu)
    await _prepare(driver, scorer, links)
    tasks = await Tasks.prepare(driver, links, source)
    futures = await tasks.submit(
        dict.fromkeys(links, partial(_for_partitions(scorer), tasks.open_source)), lengths=True
    )
    lengths = await tasks.gather(tasks.others.pop("length"))
    for findings in await asyncio.gather(*(link.request(Session.take_findings) for link in links)):
        for unseen, notes in findings:
            scorer.unseen += unseen
            tasks.notes += notes
    for remark in tasks.notes:
        driver.note(remark)
    return tasks, futures, lengths


async def scorer_for_tasks(driver: Driver, scorer: Scorer, margin: Any) -> distributed.Future:
    """Return the future of a function that scores a partition in any Dask task, now or later.

    The function also takes the partition's part of `margin`, unless that is None or names a column.
    """
    named = {"margin": margin} if isinstance(margin, str) else {}
    open_source = partial(partitions.tables, [] if margin is None or named else ["margin"], named)
    await admit.join_for_work(driver, driver.cluster.on_gpu)
    await driver.enter("predict", 1)
    model, on_gpu = await driver.caller.call(pack, scorer.model), driver.cluster.on_gpu
    score = partial(_for_partitions(scorer), open_source)
    function = PartitionScorer(driver.terms, versions(), model, _need_bytes(model), on_gpu, score)
    return await supply.as_future(driver, pack(function), "dtrain-model")


def _for_partitions(scorer: Scorer) -> Callable[..., Any]:
    return partial(partitions.score, scorer.model.schema, scorer.outputs[0], scorer.blank[0], scorer.most_rows)


def _need_bytes(model: Blob) -> int:
    return IDLE_RANK_BYTES + _MODEL_COPIES * len(model) + 4 * STEP_BYTES


async def _prepare(driver: Driver, scorer: Scorer, links: Sequence[Link]) -> None:
    """Send the model to each worker. A rank is taken only when there are rows for it."""
    admit.keep_only(driver, [link.address for link in links])
    on_gpu = set(admit.on_device(driver, links, True)) if driver.cluster.on_gpu else set()
    await driver.enter("predict", 1)
    model = await driver.caller.call(pack, scorer.model)
    for link in links:
        load = pack_call(f"{in_rank.__name__}:load", model, link.info.threads, link in on_gpu)
        link.request(Session.prepare_to_score, load, Share(_need_bytes(model), link.info.threads, capped=not on_gpu))
