"""Scoring rows, on the workers or in this process, and putting the scores in the rows' order."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import dask
import distributed
import numpy as np
from more_itertools import constrained_batches

from dtrain.core.batch import FIRST_ROWS, Array, Batch, rebatch
from dtrain.core.folds import Fold
from dtrain.core.model import Model
from dtrain.core.output import Output, Scores, describe_unseen
from dtrain.errors import InputError
from dtrain.job.call import Call, Cluster
from dtrain.job.dataset import Dataset, Placement
from dtrain.job.devices import able, join_able
from dtrain.job.link import Link
from dtrain.job.place import Balance
from dtrain.job.tasks import Work, scatter
from dtrain.rank import score
from dtrain.read.collections import Partitions, StreamedCollections
from dtrain.read.encode import Encoder, Source
from dtrain.read.source import Input, WorkerFiles, open_input
from dtrain.report.notebook import usual_display
from dtrain.report.recorder import Recorder
from dtrain.worker import partitions

_SHAP_ROWS = 512
_JOB_BYTES = 8 << 20


def predict(cluster: Cluster | None, model: Model, output: Output, features: Any, margin: Any = None) -> Any:
    """NumPy for NumPy, files or placed data; a Dask collection for a Dask collection."""
    model.check(output)
    recorder, unseen = Recorder(usual_display()), Counter[str]()
    if isinstance(features, Dataset):
        if margin is not None:
            raise InputError("Placed data has its own base_margin; give it to `place`.")
        with Call(cluster or features.cluster, recorder) as call:
            values = score_placed(call, model, output, features.use(call), None, unseen)[0]
        result = output.present(values, model.schema)
    elif cluster is None:
        source = open_input(features, {"margin": margin})
        if isinstance(source, Partitions | WorkerFiles) or dask.is_dask_collection(features):
            raise InputError("There is no Dask client to compute the input. Create one, or use Trainer.predict.")
        parts = (model.scores(batch, [output]) for batch in rebatch(source.pieces(Encoder(model.schema))))
        result = output.present(_joined(parts, model, output, unseen), model.schema)
    else:
        source = open_input(features, {"margin": margin})
        with Call(cluster, recorder) as call:
            result = _predict_input(call, model, output, features, source, unseen)
    for remark in describe_unseen(unseen):
        recorder.note(remark)
    return result


def _joined(parts: Iterable[list[Scores]], model: Model, output: Output, unseen: Counter[str]) -> Array:
    whole = Scores.joined([scores for (scores,) in parts] or [Scores(model.blank(output), Counter())])
    unseen += whole.unseen
    return whole.values


def _start(call: Call, model: Model, shards: Mapping[Link, Sequence[str]]) -> None:
    call.keep_only(shards)
    on_gpu = set(able(call, list(shards), call.cluster.on_gpu)) if call.cluster.on_gpu else set()
    call.take_turns(shards, capped=not on_gpu)
    call.enter("predict", 1)
    for link in shards:  # later jobs queue behind this one, so there is no need to wait
        call.run(link, [], score.load, model, link.info.threads, link in on_gpu)


def score_placed(
    call: Call, model: Model, output: Output, placement: Placement, fold: Fold | None, unseen: Counter[str]
) -> tuple[Array, Array]:
    """The scores of all the rows, and which rows have one: those in `fold`."""
    replace(placement.profile, labels=None).check_against(model.schema, "the dataset")
    links = call.join(placement.names)
    _start(call, model, {link: placement.shards(link.address) for link in links})
    # A job costs a millisecond or two, which shows on small slots, unless their scores are many.
    most_bytes = 1 if output.kind in ("leaf", "shap") else _JOB_BYTES
    size_of = attrgetter("size")
    runs = [
        (link, slots)
        for link in links
        for slots in constrained_batches(placement.slots[link.address], most_bytes, get_len=size_of, strict=False)
    ]
    jobs = deque(
        call.run(link, placement.shards(link.address), score.score_slots, slots, output, fold)
        for link, slots in sorted(runs, key=lambda run: run[1][0].start)
    )
    values, scored = None, np.zeros(placement.profile.rows, bool)
    while jobs:
        for rows, scores in call.result(jobs.popleft()):
            if values is None:
                values = np.zeros((len(scored), *scores.values.shape[1:]), scores.values.dtype)
            values[rows], scored[rows] = scores.values, True
            unseen += scores.unseen
    assert values is not None
    return values, scored


def _predict_input(call: Call, model: Model, output: Output, features: Any, source: Input, unseen: Counter[str]) -> Any:
    schema = model.schema
    if isinstance(source, Partitions | WorkerFiles):
        work, futures, lengths = score_on_workers(call, model, output, source, unseen)
        if isinstance(source, WorkerFiles):
            return np.concatenate(list(work.results(futures)))
    else:
        indexes: list[Any] = []
        if is_collection := dask.is_dask_collection(features):
            assert isinstance(source, StreamedCollections)
            source.on_part = lambda part: indexes.append(getattr(part, "index", range(part.shape[0])))
        values = score_from_client(call, model, output, source, unseen)
        if not is_collection:
            return output.present(values, schema)
        lengths = [len(index) for index in indexes]
        pieces = zip(np.split(values, np.cumsum(lengths)[:-1]), indexes, strict=True)
        results = [output.present(v, schema, None if isinstance(i, range) else i) for v, i in pieces]
        futures = scatter(call, results, "dtrain-prediction")
    from dtrain.job.predictions import collection

    assert isinstance(source, Partitions | StreamedCollections)
    result = collection(futures, lengths, source.graph.divisions, features, output, schema, model.blank(output))
    call.keep(futures)
    return result


def score_on_workers(
    call: Call, model: Model, output: Output, source: Partitions | WorkerFiles, unseen: Counter[str]
) -> tuple[Work, list[distributed.Future], list[int]]:
    """Score each piece where it is computed. Return the work, and each piece's scores and number of rows."""
    links = join_able(call)
    _start(call, model, {link: [] for link in links})
    work = Work(call, links, source)
    function = partial(partitions.predict, work.open_source, model.schema, output, model.blank(output))
    futures = work.submit(dict.fromkeys(links, function), parts=2)
    facts = list(work.results(futures[1::2]))
    for _, counts in facts:
        unseen += counts
    return work, futures[::2], [rows for rows, _ in facts]


def score_from_client(call: Call, model: Model, output: Output, source: Source, unseen: Counter[str]) -> Array:
    """Send an input that this process reads to the workers, and return all its scores."""
    parts = score_stream(call, model, [output], source, rebatch(source.pieces(Encoder(model.schema))))
    return _joined(parts, model, output, unseen)


def score_stream(
    call: Call, model: Model, outputs: Sequence[Output], source: Source, batches: Iterator[Batch]
) -> Iterator[list[Scores]]:
    """Each batch's scores, in order. Batches go straight through the workers to their ranks, and are never stored."""
    links = join_able(call)
    shortest = len(links[0].info.queue)
    links = [link for link in links if len(link.info.queue) == shortest]  # don't wait if others are free
    slow = any(output.kind == "shap" for output in outputs)  # so even one batch is worth sharing out
    if source.shape is not None:
        links = links[: max(source.shape[0] // (_SHAP_ROWS if slow else FIRST_ROWS), 1)]
    _start(call, model, {link: [] for link in links})
    balance = Balance(links)
    in_flight: deque[list[Future[list[Scores]]]] = deque()

    def oldest() -> list[Scores]:
        return [Scores.joined(parts) for parts in zip(*call.results(in_flight.popleft()), strict=True)]

    for batch in call.stream(batches, "its input to be read"):
        parts = [batch[at : at + _SHAP_ROWS] for at in range(0, batch.rows, _SHAP_ROWS)] if slow else [batch]
        in_flight.append([call.run(balance.choose(part.rows), [], score.score, part, outputs) for part in parts])
        if len(in_flight) > min(2 * len(links), 12):
            yield oldest()
    while in_flight:
        yield oldest()
