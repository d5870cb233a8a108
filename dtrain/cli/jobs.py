"""dtrain jobs and dtrain cancel"""

import json
from dataclasses import asdict
from typing import Any

import click

from dtrain.cli import options as shared

_SHOWN_ENDED_JOBS = 20


@click.command()
@click.argument("job_id", metavar="[ID]", required=False)
@click.option("--all", "show_all", is_flag=True, help=f"Not just the last {_SHOWN_ENDED_JOBS} that have ended.")
@shared.address
@shared.as_json
def jobs(job_id: str | None, show_all: bool, **options: Any) -> None:
    """List a cluster's jobs, or describe one."""
    from dtrain.job.jobs import find, listed
    from dtrain.net.ledger import UNDER_WAY
    from dtrain.report import tables
    from dtrain.report.terminal import print_facts, print_table

    with shared.trainer(shared.named_or_usual(options)) as trainer:
        found = listed(trainer.cluster) if job_id is None else [find(trainer.cluster, job_id)]
    if options["as_json"]:
        records = [asdict(info) for info in found]
        click.echo(json.dumps(records if job_id is None else records[0]))
    elif job_id is not None:
        print_facts(tables.job_facts(found[0]))
    else:
        hidden = 0 if show_all else max(sum(info.status not in UNDER_WAY for info in found) - _SHOWN_ENDED_JOBS, 0)
        print_table(tables.jobs(found[hidden:]), "No jobs.")
        if hidden:
            click.echo(f"--all shows {tables.counted(hidden, 'earlier job')} too.", err=True)


@click.command()
@click.argument("job_id", metavar="ID")
@shared.address
def cancel(job_id: str, **options: Any) -> None:
    """Stop a job, whoever started it."""
    from dtrain.net.ledger import UNDER_WAY
    from dtrain.report.terminal import printable

    with shared.trainer(shared.named_or_usual(options)) as trainer:
        job = trainer.job(job_id)
        had_ended = job.status not in UNDER_WAY
        job.cancel()
        click.echo(printable(f"Job {job.id} {'had already' if had_ended else 'has'} ended: {job.status}."), err=True)
