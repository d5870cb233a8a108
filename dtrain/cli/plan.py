"""From the options that `fit` and `cv` share to a connected cluster, what to train, and its data."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dtrain.cli import options as shared
from dtrain.core.model import Model
from dtrain.core.spec import FitSpec
from dtrain.errors import InputError
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.fit import Data
from dtrain.job.splits import by_time
from dtrain.read.source import open_source
from dtrain.report.recorder import Display
from dtrain.system.atomic import check_writable


@contextmanager
def planned(
    options: shared.Options, terminal: Display, *, group_ranks: bool
) -> Iterator[tuple[Cluster, FitSpec, Data, list[Data]]]:
    """Yield the cluster, the spec, the data and the evaluation sets. All that can be is checked before connecting."""
    name, valid = options["dataset"], options.get("valid", ())
    if name and options["data"] and shared.is_typed("data"):
        if shared.is_typed("dataset"):
            raise InputError("Pass files or --dataset, not both.")
        name = None
    files, roles = (None, shared.roles(options)) if name else shared.training_data(options)
    inputs = [Path(path).resolve() for path in [*options["data"], *valid]]
    for output in filter(None, (options.get(key) for key in ("output", "checkpoint", "report_page"))):
        if check_writable(output) in inputs:
            raise InputError(f"{output} is an input, and would be written over.")
    task, params = shared.task_and_params(options, group_ranks=group_ranks)
    base = Model.load(options["base_model"], task) if options["base_model"] else None
    spec = FitSpec.of(task or (base.schema.task if base else None), params, base)
    spec = replace(spec, retries=options["retries"], ranks=options["ranks"])
    fraction, time_column = options.get("valid_fraction"), options["time_column"]
    if fraction and valid:
        raise InputError("Pass --valid or --valid-fraction, not both.")
    if time_column and not fraction and "folds" not in options and shared.is_typed("time_column"):
        raise InputError("--time-column chooses the rows that --valid-fraction holds out. Pass that too.")
    if time_column in options["drop"]:
        raise InputError(f"The time column {time_column!r} is read from the features, so it can't be in --drop.")
    if not name or valid:
        spec.check_roles(list(roles), "the data")
    source = None if name else open_source(files, roles)
    evals: list[Data] = [open_source(shared.files(options, valid), roles)] if valid else []
    if name:
        shared.need_scheduler(options)
    if options["mlflow"]:
        _log_to_mlflow()
    with shared.trainer(options) as trainer:
        data: Data = source or trainer.dataset(name)
        if fraction and time_column:
            data = data if isinstance(data, Dataset) else trainer.place_roles(files, roles, terminal)
            spec = replace(spec, split=by_time(trainer.cluster, time_column, [1 - fraction], data)[0])
        elif fraction:
            spec = replace(spec, held_out=(0, fraction))
        yield trainer.cluster, spec, data, evals


def _log_to_mlflow() -> None:
    # MLflow prints the address of each run, and stdout may be for --json alone.
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    try:
        from dtrain.integrations import mlflow
    except ModuleNotFoundError as error:
        raise InputError(str(error)) from None
    mlflow.check_tracking()
    mlflow.autolog()
