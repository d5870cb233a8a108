"""dtrain fit"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from dtrain.cli import options as shared
from dtrain.cli import reporting
from dtrain.errors import Cancelled, InputError

if TYPE_CHECKING:
    from dtrain.report.terminal import Terminal


@click.command()
@shared.data
@shared.dataset
@shared.training
@click.option("--valid", multiple=True, metavar="FILE", help="Data to evaluate on after each round.")
@click.option(
    "--valid-fraction",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="SHARE",
    help="Hold out this share of the rows instead.",
)
@click.option("-o", "--output", default="model.json", metavar="FILE", help="The model. By default, model.json.")
@click.option("--checkpoint", metavar="FILE", help="Keep a recent checkpoint here.")
@click.option("--resume", metavar="FILE", help="Go on from a checkpoint.")
@shared.retries
@shared.job_name
@shared.cluster
@reporting.options
def fit(**options: Any) -> None:
    """Train a model. DATA is CSV, TSV, Parquet or LIBSVM files, globs, folders or URLs."""
    from dtrain.report.records import FitReport

    def train(terminal: Terminal) -> FitReport:
        from dtrain.cli.plan import planned
        from dtrain.job.boost import Follower
        from dtrain.job.fit import fit

        fraction, output = options["valid_fraction"], options["output"]
        if options["valid"] and fraction:
            raise InputError("Pass --valid or --valid-fraction, not both.")
        with planned(options, group_ranks=True) as (cluster, spec, data, evals):
            spec = replace(spec, held_out=fraction and (0, fraction))
            follower = Follower(terminal, checkpoint_path=options["checkpoint"], job_name=options["job_name"])
            try:
                fitted = fit(cluster, spec, data, evals, follower, options["resume"])
            except (KeyboardInterrupt, SystemExit, Cancelled) as error:
                if checkpoint := getattr(error, "checkpoint", None):
                    checkpoint.save(path := options["checkpoint"] or f"{output}.checkpoint")
                    terminal.note(f"Saved {checkpoint.rounds} rounds. To go on, run again with --resume {path}")
                raise
            fitted.model.save(output)
        return fitted.report

    def summarise(report: FitReport, terminal: Terminal) -> None:
        if report.status == "ok":
            terminal.summary(report, options["output"])

    reporting.run(options, FitReport, train, summarise)
