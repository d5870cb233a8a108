"""An estimator's predictions for any input, in the form that goes with that input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask
import numpy as np

from dtrain.core.batch import Array, rebatch
from dtrain.core.model import Model
from dtrain.core.output import Output, describe_unseen
from dtrain.core.schema import Schema
from dtrain.core.scorer import Scorer
from dtrain.errors import InputError
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.driver import Driver, drive
from dtrain.job.score import score_batches, score_in_tasks, score_placed, scorer_for_tasks
from dtrain.job.tasks import scatter
from dtrain.read.collections import Partitions, StreamedCollections
from dtrain.read.columns import column_name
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
            return await _as_collection(driver, scorer, source, encoder, features, margin)
        if not isinstance(source, OnWorkers):
            return output.present(await score_stream(driver, scorer, source, encoder), model.schema)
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


def predict_matrix(cluster: Cluster, model: Model, output: Output, data: Dataset) -> Any:
    """Return the scores of placed data as a Dask array, cut at the same rows as the collection that it came from."""
    scorer, display = Scorer(model, [output]), usual_display()

    async def score(driver: Driver) -> Any:
        values = (await score_placed(driver, scorer, placement := await data.claim(driver)))[0]
        parts = np.split(values, np.cumsum(placement.part_rows)[:-1].tolist())
        return await _finished(driver, scorer, parts, None, None)

    result = drive(cluster, score, "predict", display)
    for remark in describe_unseen(scorer.unseen):
        display.note(remark)
    return result


def _is_small(source: Source, scorer: Scorer) -> bool:
    """Whether the rows are in this process's memory, and take it a fraction of a second at most to score."""
    if not isinstance(source, Tables) or (size := source.count_rows_and_cells()) is None:
        return False
    rows, cells = size
    work = rows * scorer.model.count_trees() * (_SHAP_COST if scorer.is_slow else 1)
    return rows <= min(_SMALL_ROWS, scorer.most_rows) and cells <= _SMALL_CELLS and work <= _SMALL_ROWS_BY_TREES


async def score_stream(driver: Driver, scorer: Scorer, source: Stream, encoder: Encoder) -> Array:
    """Send rows that this process reads to workers. Returns all their scores."""
    rows = source.shape[0] if source.shape else None
    table = scorer.table(rows or 0)
    await score_batches(driver, scorer, rebatch(source.pieces(encoder)), rows, lambda scores: table.add(scores[0]))
    return table.values


async def _as_collection(
    driver: Driver,
    scorer: Scorer,
    source: Partitions | StreamedCollections,
    encoder: Encoder,
    features: Any,
    margin: Any,
) -> Any:
    """Return a lazy collection where the workers have all that they need. Otherwise score the rows now."""
    from dtrain.job import predictions

    (output,), schema = scorer.outputs, scorer.model.schema
    if isinstance(source, StreamedCollections):
        indexes: list[Any] = []
        source.on_part = lambda part: indexes.append(getattr(part, "index", range(part.shape[0])))
        values = await score_stream(driver, scorer, source, encoder)
        pieces = zip(np.split(values, np.cumsum([len(index) for index in indexes])[:-1]), indexes, strict=True)
        parts = [output.present(part, schema, None if isinstance(index, range) else index) for part, index in pieces]
    elif source.graph.client_data():  # which a lazy graph would carry through the scheduler
        tasks, futures, lengths = await score_in_tasks(driver, scorer, source)
        scorer.table().expect(sum(lengths))
        parts = await tasks.gather(futures)
    else:
        _check_columns(features, schema)
        score = await scorer_for_tasks(driver, scorer, margin)
        return await driver.caller.call(predictions.lazy, score, features, margin, source, scorer)
    if predictions.must_be_mapped(parts, features, margin):
        score = await scorer_for_tasks(driver, scorer, margin)
        return await driver.caller.call(predictions.mapped_with_parts, score, features, margin, scorer, parts)
    return await _finished(driver, scorer, parts, source.graph.divisions, features)


def _check_columns(features: Any, schema: Schema) -> None:
    """Refuse at once a collection that plainly lacks the model's columns."""
    if hasattr(features, "columns"):
        schema.positions([column_name(label) for label in features.columns], len(features.columns), "X")
    elif features.ndim == 2 and not np.isnan(features.shape[1]):
        schema.positions(None, features.shape[1], "X")


async def _finished(driver: Driver, scorer: Scorer, parts: Sequence[Any], divisions: Any, like: Any) -> Any:
    """Send each partition's scores to a worker, and return the collection that owns them."""
    from dtrain.job import predictions

    driver.presence.keep(futures := await scatter(driver, list(driver.links.values()), parts, "dtrain-prediction"))
    return await driver.caller.call(predictions.finished, parts, futures, divisions, like, scorer)
