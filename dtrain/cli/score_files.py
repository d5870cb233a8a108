"""From files to a file of predictions, as a stream."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dtrain.cli.writer import table_writer
from dtrain.core.batch import Array, Batch
from dtrain.core.model import Model
from dtrain.core.output import Output, describe_unseen
from dtrain.core.scorer import Scorer
from dtrain.core.slots import slices
from dtrain.errors import InputError
from dtrain.read.encode import Encoder
from dtrain.read.files import Files, FileSource
from dtrain.report.recorder import Display

if TYPE_CHECKING:
    from dtrain.job.cluster import Cluster


def score_files(
    cluster: Cluster | None,
    model: Model,
    files: Files,
    destination: str,
    keep: Sequence[str],
    explain: bool,
    display: Display,
) -> int:
    """Write the kept columns, the prediction, any probabilities and any SHAP values. Returns the number of rows."""
    source = FileSource(files, {}, keep=keep)
    if Path(destination).resolve() in [Path(file.path).resolve() for file in source.files]:
        raise InputError(f"The predictions would be written over {destination}, which is an input.")
    outputs = [Output("proba" if model.schema.classes else "value"), *[Output("shap")] * explain]
    scorer, encoder = Scorer(model, outputs), Encoder(model.schema)
    kept: deque[dict[str, Any]] = deque()

    def batches() -> Iterator[Batch]:
        for batch, columns in source.pieces_with_kept(encoder):
            for at, part in zip(itertools.count(0, scorer.most_rows), slices(batch, scorer.most_rows), strict=False):
                kept.append({name: column[at : at + part.rows] for name, column in columns.items()})
                yield part

    def deliver(scores: list[Array]) -> None:
        write(prediction_table(model, kept.popleft(), *scores))
        display.advance(source.progress, f"{encoder.profile.rows:,} rows")

    with table_writer(destination) as write:
        if cluster is None:
            display.phase("predict", 1)
            scorer.here(batches(), deliver)
        else:
            from dtrain.job.driver import drive
            from dtrain.job.score import score_batches

            drive(cluster, lambda driver: score_batches(driver, scorer, batches(), None, deliver), "predict", display)
        if not encoder.profile.rows:
            raise InputError("The data has no rows.")
    for remark in [*encoder.profile.reading_notes(), *describe_unseen(scorer.unseen)]:
        display.note(remark)
    return encoder.profile.rows


def prediction_table(model: Model, kept: dict[str, Any], scores: Array, shap: Array | None = None) -> pa.Table:
    """`scores` are probabilities for a classifier, and predictions for any other model."""
    schema = model.schema
    predicted = schema.class_array[model.decide(scores)] if schema.classes else scores
    targets = [f"_{number}" for number in range(predicted.shape[1])] if predicted.ndim > 1 else [""]
    columns = {f"prediction{target}": values for target, values in zip(targets, _columns(predicted), strict=True)}
    if schema.classes:
        targets = targets if schema.multilabel else [f"_{label}" for label in schema.classes]
        columns |= {f"proba{target}": values for target, values in zip(targets, scores.T, strict=True)}
    if shap is not None:
        names = [
            f"shap{target}_{name}"
            for target in (targets if shap.ndim == 3 else [""])
            for name in [*schema.features, "(bias)"]
        ]
        columns |= dict(zip(names, _columns(shap), strict=True))
    own = {f"input_{name}" if name in columns else name: values for name, values in kept.items()}
    return pa.table(own | columns)


def _columns(values: Array) -> Array:
    return values.reshape(len(values), -1).T
