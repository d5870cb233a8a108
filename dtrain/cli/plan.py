"""From the options that `fit` and `cv` share to a plan on a connected cluster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from click.core import ParameterSource

from dtrain.cli import options as shared
from dtrain.core.spec import Recipe
from dtrain.errors import InputError
from dtrain.job.call import Cluster
from dtrain.job.fit import Plan
from dtrain.read.source import open_input
from dtrain.report.terminal import Terminal
from dtrain.system.atomic import check_writable


@contextmanager
def planned(options: shared.Options, terminal: Terminal, *, group_ranks: bool) -> Iterator[tuple[Cluster, Plan]]:
    """Everything that can be checked is, before the cluster is contacted."""
    name, valid = options["dataset"], options.get("valid", ())
    source_of = click.get_current_context().get_parameter_source
    if name and options["data"] and source_of("data") is ParameterSource.COMMANDLINE:
        if source_of("dataset") is ParameterSource.COMMANDLINE:
            raise InputError("Pass files or --dataset, not both.")
        name = None
    files, roles = (None, shared.roles(options)) if name else shared.training_data(options)
    inputs = [Path(path).resolve() for path in [*options["data"], *valid]]
    for output in filter(None, (options.get(key) for key in ("output", "checkpoint", "report_page"))):
        if check_writable(output) in inputs:
            raise InputError(f"{output} is an input, and would be written over.")
    recipe = Recipe.of(*shared.task_and_params(options, group_ranks=group_ranks))
    if not name or valid:
        recipe.check_roles(list(roles), "the data")
    source = None if name else open_input(files, roles)
    evals = [open_input(shared.files(options, valid), roles)] if valid else []
    if name:
        shared.need_scheduler(options)
    with shared.trainer(options) as trainer:
        data = source or trainer.dataset(name)
        yield trainer.cluster, Plan(recipe, data, evals, retries=options["retries"], display=terminal)
