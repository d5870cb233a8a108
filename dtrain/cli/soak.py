"""dtrain soak"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from dtrain.cli import options as shared
from dtrain.cli import reporting
from dtrain.system.atomic import check_writable, replacing

if TYPE_CHECKING:
    from dtrain.report.facts import Iteration
    from dtrain.report.terminal import Terminal


@click.command()
@shared.data
@shared.training
@click.option("--iterations", type=click.IntRange(1), metavar="N", help="By default 100, or 12 with --clients.")
@click.option(
    "--rows", type=click.IntRange(100), default=100_000, show_default=True, metavar="N", help="If no data is named."
)
@click.option("--engine", type=click.Choice(["dtrain", "stock"]), default="dtrain", help="stock is xgboost.dask.")
@click.option("--fork", is_flag=True, help="Run each iteration in a new process.")
@click.option("--clients", type=click.IntRange(1), metavar="N", help="Run N client processes at once, on mixed jobs.")
@click.option("--chaos", is_flag=True, help="Inject faults. Only on a cluster that the soak starts itself.")
@click.option("--max-growth", default="100KiB", show_default=True, metavar="SIZE", help="Of a process's RSS, a fit.")
@click.option("--markdown", metavar="FILE", help="Write a summary for CI.")
@shared.cluster
@reporting.options
def soak(**options: Any) -> None:
    """Test for leaks. Repeat connect, place, fit, predict and release, and exit 7 if anything leaks.

    With no scheduler named, it starts a scheduler and two workers of its own.
    """
    import dtrain
    from dtrain.report import tables
    from dtrain.report.records import SoakReport

    def run(terminal: Terminal) -> SoakReport:
        def show(done: Iteration) -> None:
            if done.index % 40 == 0:
                terminal.say(tables.iteration_line(None))
            terminal.say(tables.iteration_line(done))

        if options["markdown"]:
            check_writable(options["markdown"])
        files, roles = shared.training_data(options) if options["data"] else (None, None)
        task, params = shared.task_and_params(options, group_ranks=True)
        names = ("iterations", "rows", "engine", "fork", "clients", "chaos", "max_growth")
        own = {name: options[name] for name in names}
        return dtrain.soak(
            files, roles=roles, task=task, params=params, on_iteration=show, **own, **shared.connection(options)
        )

    def summarise(report: SoakReport, terminal: Terminal) -> None:
        if options["markdown"]:
            with replacing(options["markdown"]) as draft:
                draft.write_text(tables.markdown(report) + "".join(f"\n{check}\n" for check in report.checks.values()))
        if report.growth:
            terminal.table(tables.growth(report.growth))
        if report.status == "ok":
            terminal.say("\n".join([*report.checks.values(), tables.verdict(report)]))

    reporting.run(options, SoakReport, run, summarise)
