"""dtrain cv"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from dtrain.cli import options as shared
from dtrain.cli import reporting

if TYPE_CHECKING:
    from dtrain.report.terminal import Terminal


@click.command()
@shared.data
@shared.dataset
@shared.training
@click.option("--folds", type=click.IntRange(2), default=5, show_default=True, metavar="K")
@click.option("--stratify/--no-stratify", default=True, help="Give each fold its share of each class. On by default.")
@click.option("-o", "--output", metavar="FILE", help="Write the out-of-fold predictions.")
@shared.ranks
@shared.retries
@shared.job_name
@shared.cluster
@reporting.options
def cv(**options: Any) -> None:
    """Cross-validate, sending the data once. --group keeps rows together in one fold."""
    import numpy as np
    import pyarrow as pa

    from dtrain.cli.plan import planned
    from dtrain.cli.score_files import prediction_table
    from dtrain.cli.writer import table_writer
    from dtrain.job.boost import Follower
    from dtrain.job.crossval import cross_validate
    from dtrain.job.splits import by_time
    from dtrain.report import tables
    from dtrain.report.records import CrossValidationReport

    def validate(terminal: Terminal) -> CrossValidationReport:
        with planned(options, terminal, group_ranks=False) as (cluster, spec, data, _), ExitStack() as stack:
            write = stack.enter_context(table_writer(options["output"])) if options["output"] else None
            follower = Follower(terminal, job_name=options["job_name"])
            folds = options["folds"]
            if options["time_column"]:
                shares = [number / (folds + 1) for number in range(1, folds + 1)]
                folds = partial(by_time, cluster, options["time_column"], shares)
            result = cross_validate(cluster, replace(spec, stratified=options["stratify"]), data, folds, follower)
            if write is not None:
                scores = result.predictions if result.proba is None else result.proba
                table = prediction_table(result.model, {}, scores).append_column("fold", [result.folds])
                write(table.take(pa.array(np.arange(len(table)), mask=result.folds < 0)))  # an unscored row is empty
        return result.report

    def summarise(report: CrossValidationReport, terminal: Terminal) -> None:
        if report.scores:
            terminal.table(tables.folds(report.scores))
            terminal.say(report.summary())

    reporting.run(options, CrossValidationReport, validate, summarise)
