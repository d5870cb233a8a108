"""dtrain fit"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dtrain.atomic import check_writable
from dtrain.cli import options as shared
from dtrain.cli.options import Options
from dtrain.errors import InputError

if TYPE_CHECKING:
    from dtrain.report.records import FitReport
    from dtrain.report.terminal import Terminal


@click.command()
@shared.data
@shared.training
@click.option("--valid", multiple=True, metavar="FILE", help="Data to evaluate on after each round.")
@click.option(
    "--valid-fraction",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="SHARE",
    help="Hold out this share of the rows instead.",
)
@click.option(
    "-o", "--output", default="model.json", metavar="FILE", help="The model. By default, model.json."
)
@click.option("--checkpoint", metavar="FILE", help="Keep a recent checkpoint here.")
@click.option("--resume", metavar="FILE", help="Go on from a checkpoint.")
@click.option(
    "--retries", type=click.IntRange(0), default=0, metavar="N", help="Recover from N lost workers."
)
@shared.cluster
@shared.as_json
@shared.quiet
def fit(**options: Any) -> None:
    """Train a model on CSV, TSV, Parquet or LIBSVM files, globs, folders or URLs."""
    from dtrain.report.records import FitReport
    from dtrain.report.terminal import Terminal

    terminal = Terminal(quiet=options["quiet"])
    try:
        report = _train(options, terminal)
    except BaseException as error:
        terminal.close()
        _publish(getattr(error, "report", None) or FitReport(type(error).__name__, str(error)), options)
        if isinstance(error, KeyboardInterrupt | SystemExit) and (
            checkpoint := getattr(error, "checkpoint", None)
        ):
            checkpoint.save(path := options["checkpoint"] or f"{options['output']}.checkpoint")
            terminal.note(
                f"Saved {checkpoint.rounds} rounds. To go on, run the same command with --resume {path}"
            )
        raise
    _publish(report, options)
    terminal.summary(report, options["output"])


def _publish(report: FitReport, options: Options) -> None:
    if options["as_json"]:
        click.echo(json.dumps(report.to_dict()))


def _train(options: Options, terminal: Terminal) -> FitReport:
    files, roles = shared.training_data(options)

    from dtrain.client.fit import Plan, fit
    from dtrain.client.recipe import Recipe
    from dtrain.client.sources import open_input

    output = check_writable(options["output"])
    if output in [Path(path).resolve() for path in [*options["data"], *options["valid"]]]:
        raise InputError(f"The model would be written over {options['output']}, which is an input.")
    if options["valid"] and options["valid_fraction"]:
        raise InputError("Pass --valid or --valid-fraction, not both.")
    recipe = Recipe.of(*shared.task_and_params(options, group_ranks=True))
    recipe.check_roles(list(roles), "the data")
    plan = Plan(
        recipe,
        open_input(files, roles),
        [open_input(shared.files(options, options["valid"]), roles)] if options["valid"] else [],
        held_out=options["valid_fraction"] and (0, options["valid_fraction"]),
        retries=options["retries"],
        resume=options["resume"],
        checkpoint=options["checkpoint"],
        display=terminal,
    )
    with shared.trainer(options) as trainer:
        fitted = fit(trainer.cluster, plan)
        fitted.model.save(output)
    return fitted.report
