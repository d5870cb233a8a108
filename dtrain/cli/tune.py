"""dtrain tune"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from dtrain.cli import options as shared
from dtrain.cli import reporting
from dtrain.errors import ClusterUnavailable, InputError

if TYPE_CHECKING:
    from dtrain.report.terminal import Terminal

_SHOWN_TRIALS = 5


@click.command()
@shared.data
@shared.dataset
@shared.training
@shared.validation
@click.option("--trials", type=click.IntRange(1), metavar="N", help="By default 50, or with --budget no limit.")
@click.option("--budget", metavar="TIME", help="End the search after this long, such as 10m.")
@click.option(
    "--search",
    multiple=True,
    metavar="NAME=VALUES",
    help="Vary a parameter over LOW..HIGH, LOW..HIGH..log or A,B,C. Repeatable. By default, six usual ones.",
)
@shared.model_output
@shared.ranks
@shared.retries
@shared.job_name
@shared.cluster
@reporting.options
def tune(**options: Any) -> None:
    """Search for good parameters, and save the best model. Those given with -p stay as they are."""
    from dtrain.cli.plan import planned
    from dtrain.core.spec import FitSpec
    from dtrain.job.search import Plan, search
    from dtrain.limits import seconds
    from dtrain.report import tables
    from dtrain.report.records import SearchReport

    def run(terminal: Terminal) -> SearchReport:
        logging.disable(logging.INFO)  # Optuna announces each study
        space = dict(map(_range_or_choices, options["search"])) or None
        budget = options["budget"] and seconds("--budget", options["budget"])
        with planned(options, terminal, group_ranks=True) as (cluster, spec, data, evals):

            def compile_trial(params: Any) -> FitSpec:
                kept = {name: getattr(spec, name) for name in ("retries", "ranks", "held_out", "split")}
                return replace(FitSpec.of(spec.task, params, spec.base), **kept)

            params = shared.task_and_params(options, group_ranks=True)[1]
            plan = Plan(params, compile_trial, space, options["trials"], budget, None, options["job_name"])
            found = search(cluster, plan, data, evals, terminal)
            found.fitted.model.save(options["output"])
        if isinstance(found.cut_short_by, KeyboardInterrupt | SystemExit | ClusterUnavailable):
            raise found.cut_short_by
        return found.report

    def summarise(report: SearchReport, terminal: Terminal) -> None:
        if report.best is not None:
            terminal.table(tables.trials(report, _SHOWN_TRIALS))
            terminal.say(tables.verdict(report))

    reporting.run(options, SearchReport, run, summarise)


def _range_or_choices(text: str) -> tuple[str, Any]:
    name, _, values = text.partition("=")
    if not (name and values):
        raise InputError(f"--search is {text!r}; it must be like max_depth=3..10 or max_bin=64,256.")
    if ".." in values:
        return name.strip(), tuple(map(shared.parameter_value, values.split("..")))
    return name.strip(), list(map(shared.parameter_value, values.split(",")))
