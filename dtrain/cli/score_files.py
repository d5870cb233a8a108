"""From files to a file of predictions, as a stream."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dtrain.cli.writer import table_writer
from dtrain.core.batch import Array, Batch
from dtrain.core.model import Model
from dtrain.core.output import Output, Scores, describe_unseen
from dtrain.errors import InputError
from dtrain.read.encode import Encoder
from dtrain.read.files import Files, FileSource
from dtrain.report.recorder import Display, Recorder

if TYPE_CHECKING:
    from dtrain.job.call import Cluster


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
    recorder, encoder, unseen = Recorder(display), Encoder(model.schema), Counter[str]()
    kept: deque[dict[str, Any]] = deque()

    def batches() -> Iterator[Batch]:
        for batch, columns in source.pieces_with_kept(encoder):
            kept.append(columns)
            yield batch

    results: Iterator[list[Scores]]
    with ExitStack() as stack:
        write = stack.enter_context(table_writer(destination))
        if cluster is None:
            recorder.enter("predict", 1)
            results = (model.scores(batch, outputs) for batch in batches())
        else:
            from dtrain.job.call import Call
            from dtrain.job.predict import score_stream

            results = score_stream(stack.enter_context(Call(cluster, recorder)), model, outputs, source, batches())
        for scores in results:
            unseen += scores[0].unseen
            write(prediction_table(model, kept.popleft(), *(each.values for each in scores)))
            display.advance(source.progress, f"{encoder.profile.rows:,} rows")
        if not encoder.profile.rows:
            raise InputError("The data has no rows.")
    for remark in [*encoder.profile.reading_notes(), *describe_unseen(unseen)]:
        recorder.note(remark)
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
