"""An estimator's predictions for any input, in the form that goes with that input."""

from __future__ import annotations

from typing import Any

import dask
import numpy as np

from dtrain.core.batch import Array, rebatch
from dtrain.core.model import Model
from dtrain.core.output import Output, describe_unseen
from dtrain.core.scorer import Scorer
from dtrain.errors import InputError
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.driver import Driver, drive
from dtrain.job.link import Link
from dtrain.job.score import score_batches, score_in_tasks, score_placed
from dtrain.job.tasks import scatter
from dtrain.read.collections import Partitions, StreamedCollections
from dtrain.read.encode import Encoder, Stream
from dtrain.read.source import OnWorkers, Source, describe, open_source
from dtrain.read.tables import Tables
from dtrain.report.notebook import usual_display

_SMALL_ROWS, _SMALL_CELLS, _SMALL_ROWS_BY_TREES = 10_000, 2_000_000, 10_000_000
_SHAP_COST = 500  # as a multiple of a prediction's


def predict(cluster: Cluster | None, model: Model, output: Output, features: Any, margin: Any = None) -> Any:
    """Return a Dask collection for a Dask collection, and NumPy for all else.

    Input that is small and in memory is scored in this process, as is any when there is no cluster.
    """
    scorer, display, encoder = Scorer(model, [output]), usual_display(), Encoder(model.schema)
    is_lazy = dask.is_dask_collection(features)

    async def score_dataset(driver: Driver) -> Array:
        return (await score_placed(driver, scorer, await features.claim(driver)))[0]

    async def score_source(driver: Driver) -> Any:
        driver.recorder.report.data = describe(source)
        if is_lazy:
            assert isinstance(source, Partitions | StreamedCollections)
            return await _as_collection(driver, scorer, source, encoder, features)
        if not isinstance(source, OnWorkers):
            return output.present((await score_stream(driver, scorer, source, encoder))[0], model.schema)
        tasks, futures, lengths = await score_in_tasks(driver, scorer, source)
        scorer.table().expect(2 * sum(lengths))  # the parts, and then the whole
        return np.concatenate(await tasks.gather(futures))

    if isinstance(features, Dataset):
        if margin is not None:
            raise InputError("Placed data has its own base_margin; give it to `place`.")
        result = output.present(drive(cluster or features.cluster, score_dataset, "predict", display), model.schema)
    else:
        source = open_source(features, {"margin": margin})
        if cluster is not None and not is_lazy and _is_small(source, scorer):
            cluster.check_usable()
            cluster = None
        if cluster is not None:
            result = drive(cluster, score_source, "predict", display)
        elif is_lazy or isinstance(source, OnWorkers):
            raise InputError("There is no Dask client to compute the input. Create one, or use Trainer.predict.")
        else:
            table = scorer.table(source.shape[0] if source.shape else 0)
            scorer.here(rebatch(source.pieces(encoder)), lambda scores: table.add(scores[0]))
            result = output.present(table.values, model.schema)
    for remark in [*encoder.profile.reading_notes(), *describe_unseen(scorer.unseen)]:
        display.note(remark)
    return result


def _is_small(source: Source, scorer: Scorer) -> bool:
    """Whether the rows are in this process's memory, and take it a fraction of a second at most to score."""
    if not isinstance(source, Tables) or (size := source.count_rows_and_cells()) is None:
        return False
    rows, cells = size
    work = rows * scorer.model.count_trees() * (_SHAP_COST if scorer.is_slow else 1)
    return rows <= min(_SMALL_ROWS, scorer.most_rows) and cells <= _SMALL_CELLS and work <= _SMALL_ROWS_BY_TREES


async def score_stream(driver: Driver, scorer: Scorer, source: Stream, encoder: Encoder) -> tuple[Array, list[Link]]:
    """Send rows that this process reads to workers. Returns all their scores, and those workers."""
    rows = source.shape[0] if source.shape else None
    table = scorer.table(rows or 0)
    links = await score_batches(
        driver, scorer, rebatch(source.pieces(encoder)), rows, lambda scores: table.add(scores[0])
    )
    return table.values, links


async def _as_collection(
    driver: Driver, scorer: Scorer, source: Partitions | StreamedCollections, encoder: Encoder, features: Any
) -> Any:
    """Leave each partition's scores on a worker, and return the collection that owns them."""
    from dtrain.job.predictions import collection

    (output,), schema = scorer.outputs, scorer.model.schema
    if isinstance(source, Partitions):
        _, futures, lengths = await score_in_tasks(driver, scorer, source)
    else:
        indexes: list[Any] = []
        source.on_part = lambda part: indexes.append(getattr(part, "index", range(part.shape[0])))
        values, links = await score_stream(driver, scorer, source, encoder)
        lengths = [len(index) for index in indexes]
        pieces = zip(np.split(values, np.cumsum(lengths)[:-1]), indexes, strict=True)
        results = [output.present(part, schema, None if isinstance(index, range) else index) for part, index in pieces]
        futures = await scatter(driver, links, results, "dtrain-prediction")
    driver.presence.keep(futures)
    like = source.graph.divisions, features, output, schema, scorer.blank[0]
    return await driver.caller.call(collection, futures, lengths, *like)
