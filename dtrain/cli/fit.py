"""dtrain fit"""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from dtrain.cli import options as shared
from dtrain.cli import reporting
from dtrain.errors import Cancelled, InputError

if TYPE_CHECKING:
    from dtrain.report.terminal import Terminal

_FOR_WAIT = {"output": "--output", "checkpoint": "--checkpoint", "report_page": "--report", "as_json": "--json"}


@click.command()
@shared.data
@shared.dataset
@shared.training
@shared.validation
@shared.model_output
@click.option("--checkpoint", metavar="FILE", help="Keep a recent checkpoint here.")
@click.option("--resume", metavar="FILE", help="Go on from a checkpoint.")
@click.option(
    "--detach", is_flag=True, help="Print the job's id once the rows are placed, and leave it to the cluster."
)
@shared.ranks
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

        output = options["output"]
        with planned(options, terminal, group_ranks=True) as (cluster, spec, data, evals):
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

    if options["detach"]:
        _detach(options)
    else:
        reporting.run(options, FitReport, train, summarise)


def _detach(options: shared.Options) -> None:
    from dtrain.cli.plan import planned
    from dtrain.job.boost import Follower
    from dtrain.job.submit import needs_lasting_cluster, submit
    from dtrain.report.terminal import Terminal

    for name, flag in _FOR_WAIT.items():
        if shared.is_typed(name):
            raise InputError(f"--detach returns before the fit ends, so {flag} can't apply. Give it to `dtrain wait`.")
    if options["mlflow"]:
        raise InputError("--detach returns before the fit ends, so --mlflow would have nothing to log. Leave one out.")
    if not any(shared.where(options)):
        raise needs_lasting_cluster()
    options |= dict.fromkeys(_FOR_WAIT)  # those in dtrain.toml are meant for ordinary fits
    params = shared.task_and_params(options, group_ranks=True)[1]
    with (
        closing(Terminal(quiet=options["quiet"])) as terminal,
        planned(options, terminal, group_ranks=True) as (cluster, spec, data, evals),
    ):
        follower = Follower(terminal, job_name=options["job_name"])
        job = submit(cluster, spec, data, evals, follower, options["resume"], (None, params))
        click.echo(job.id)
        terminal.say(f"The fit goes on without this process. To collect it: dtrain wait {job.id} -o model.json")
