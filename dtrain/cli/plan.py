"""From the options that `fit` and `cv` share to a connected cluster, what to train, and its data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dtrain.cli import options as shared
from dtrain.core.spec import FitSpec
from dtrain.errors import InputError
from dtrain.job.cluster import Cluster
from dtrain.job.fit import Data
from dtrain.read.source import open_source
from dtrain.system.atomic import check_writable


@contextmanager
def planned(options: shared.Options, *, group_ranks: bool) -> Iterator[tuple[Cluster, FitSpec, Data, list[Data]]]:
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
    spec = FitSpec.of(*shared.task_and_params(options, group_ranks=group_ranks))
    spec = replace(spec, retries=options["retries"], ranks=options["ranks"])
    if fraction := options.get("valid_fraction"):
        if valid:
            raise InputError("Pass --valid or --valid-fraction, not both.")
        spec = replace(spec, held_out=(0, fraction))
    if not name or valid:
        spec.check_roles(list(roles), "the data")
    source = None if name else open_source(files, roles)
    evals: list[Data] = [open_source(shared.files(options, valid), roles)] if valid else []
    if name:
        shared.need_scheduler(options)
    with shared.trainer(options) as trainer:
        yield trainer.cluster, spec, source or trainer.dataset(name), evals
