"""dtrain place and dtrain datasets"""

import json
from dataclasses import asdict
from typing import Any

import click

from dtrain.cli import options as shared


@click.command()
@shared.data
@click.option("--name", required=True, help="What later commands call it, in --dataset.")
@click.option("--expires-after", default="24h", show_default=True, metavar="TIME", help="Of going unused.")
@click.option("--replace", is_flag=True, help="Replace a dataset of the same name.")
@shared.cluster
@shared.quiet
def place(**options: Any) -> None:
    """Keep data on the cluster under a name. Any process can then train on it."""
    from contextlib import closing

    from dtrain.report.terminal import Terminal

    files, roles = shared.training_data(options)
    shared.need_scheduler(options)
    with shared.trainer(options) as trainer, closing(Terminal(quiet=options["quiet"])) as terminal:
        data = trainer.place_roles(
            files, roles, terminal, options["name"], options["expires_after"], options["replace"]
        )
    terminal.say(f"Placed {data.rows:,} rows as {data.name!r}. It expires when unused for {options['expires_after']}.")


@click.command()
@click.option("--drop", "dropped", multiple=True, metavar="NAME", help="Remove a dataset. Repeatable.")
@shared.address
@shared.as_json
def datasets(**options: Any) -> None:
    """List the named datasets on a cluster, or drop some."""
    from dtrain.report import tables
    from dtrain.report.terminal import print_table

    shared.need_scheduler(options)
    with shared.trainer(options) as trainer:
        for name in options["dropped"]:
            trainer.drop_dataset(name)
        found = trainer.datasets()
    if options["as_json"]:
        click.echo(json.dumps([asdict(info) for info in found]))
    else:
        print_table(tables.datasets(found), "No datasets.")
