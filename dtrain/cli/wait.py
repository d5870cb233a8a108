"""dtrain wait"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from dtrain.cli import options as shared
from dtrain.cli import reporting
from dtrain.errors import DtrainError, InputError
from dtrain.system.atomic import check_writable

if TYPE_CHECKING:
    from dtrain.report.terminal import Terminal


@click.command()
@click.argument("job_id", metavar="ID")
@click.option("-o", "--output", metavar="FILE", help="Write a detached fit's model.")
@click.option("--checkpoint", metavar="FILE", help="For its checkpoint, if it fails. By default, beside the output.")
@shared.address
@reporting.options
def wait(job_id: str, output: str | None, checkpoint: str | None, **options: Any) -> None:
    """Wait for a job, and exit with its code. Ctrl-C leaves the job running."""
    from dtrain.job import collect, jobs
    from dtrain.report.records import FitReport

    checkpoint_path = checkpoint or (output and f"{output}.checkpoint")

    def follow(terminal: Terminal) -> FitReport:
        for path in filter(None, (output, checkpoint)):
            check_writable(path)
        with shared.trainer(shared.named_or_usual(options)) as trainer:
            info = jobs.find(trainer.cluster, job_id)
            if not info.detached and (output or any(map(shared.is_typed, ("checkpoint", "report_page")))):
                raise InputError(
                    f"Job {info.id} isn't detached, so its model, checkpoint and report go only to its own caller.\n"
                    "Wait without asking for those, or start the fit with --detach."
                )
            try:
                result = collect.wait(trainer.cluster, info.id, terminal, takes_model=output is not None)
            except KeyboardInterrupt:
                terminal.note(f"Job {info.id} goes on. `dtrain cancel {info.id}` stops it.")
                raise
            except DtrainError as error:
                if error.checkpoint and checkpoint_path:
                    error.checkpoint.save(checkpoint_path)
                    terminal.note(
                        f"Saved {error.checkpoint.rounds} rounds. To go on, fit again with --resume {checkpoint_path}"
                    )
                elif error.checkpoint:
                    terminal.note(f"--checkpoint FILE would save the {error.checkpoint.rounds} rounds that were done.")
                raise
            if result is None:
                return collect.brief_report(jobs.find(trainer.cluster, info.id))
        report = result.fitted.report
        terminal.decided(report)
        for note in report.notes:
            terminal.note(note)
        if output:
            result.fitted.model.save(output)
        return report

    def summarise(report: FitReport, terminal: Terminal) -> None:
        if report.status == "ok" and report.detached:
            terminal.summary(report, output or "still on the cluster; -o FILE writes it")
        elif report.status == "ok":
            terminal.say(f"Job {report.id} has ended: ok.")

    reporting.run(options, FitReport, follow, summarise)
