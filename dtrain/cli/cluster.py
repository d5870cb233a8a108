"""dtrain cluster and dtrain doctor"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import click

from dtrain.cli import options as shared
from dtrain.errors import ClusterUnavailable

if TYPE_CHECKING:
    from dtrain.cluster.hosts import Workers
    from dtrain.cluster.launch import Launcher

_DASHBOARD = "127.0.0.1:8787"
_file = click.option(
    "--scheduler-file", default=shared.USUAL_FILE, metavar="FILE", help=f"By default, {shared.USUAL_FILE}."
)
_workers = shared.group(
    click.option("--workers", "count", type=click.IntRange(0), metavar="N", help="By default 1, or 1 for each GPU."),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="Of each worker. By default, its share."),
    click.option("--memory", metavar="SIZE", help="Each worker's limit. By default, its share of 90% of the host's."),
    click.option("--scratch", metavar="DIR", help="For the data. By default, a temporary folder on a local disk."),
    click.option("--gpus", is_flag=True, help="Start a dask-cuda worker for each GPU."),
    click.option("--host", metavar="ADDRESS", help="The address to listen on."),
    click.option("--interface", metavar="NAME", help="The network interface to listen on, such as ib0."),
    click.option("--ports", metavar="FIRST-LAST", help="For the workers and their ranks. By default, any free ones."),
    click.option("--max-job-time", metavar="TIME", help="A ceiling on any job, not counting the queue."),
    click.option("--max-job-memory", metavar="SIZE", help="A ceiling on any job's budget on each worker."),
    click.option("--foreground", is_flag=True, help="Stay until stopped, as systemd and SLURM expect."),
)


@click.group()
def cluster() -> None:
    """Start, extend, inspect or stop a cluster."""


@cluster.command()
@_file
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The scheduler's. By default, any free one.")
@click.option("--tls/--no-tls", default=True, help="Without TLS, anyone who can connect can run code.")
@click.option("--dashboard", is_flag=True, help=f"Serve Dask's dashboard and metrics at {_DASHBOARD}.")
@click.option("--dashboard-address", metavar="HOST:PORT", help="Serve them here instead. They ask for no password.")
@_workers
def up(**options: Any) -> None:
    """Start a scheduler and this host's workers, with TLS, on loopback unless --host or --interface is given."""
    from dtrain.cluster import hosts

    dashboard = options["dashboard_address"] or (_DASHBOARD if options["dashboard"] else None)

    def start(launcher: Launcher, workers: Workers) -> list[str]:
        names = hosts.up(launcher, workers, options["port"], tls=options["tls"], dashboard=dashboard)
        if dashboard is not None:
            click.echo(f"Dashboard: http://{dashboard.rpartition(':')[0]}:{launcher.dashboard_port()}/status", err=True)
        return names

    _start(options, start)


@cluster.command()
@_file
@_workers
def join(**options: Any) -> None:
    """Add this host's workers. It needs the scheduler file, and the .dtrain folder beside it."""
    from dtrain.cluster import hosts

    _start(options, hosts.join)


def _start(options: shared.Options, start: Callable[[Launcher, Workers], list[str]]) -> None:
    from dtrain.cluster.credentials import read_address
    from dtrain.cluster.hosts import Workers
    from dtrain.cluster.launch import Launcher

    launcher = Launcher(options["scheduler_file"], detach=not options["foreground"])
    with ExitStack() as stack:
        others = set(launcher.running)
        stack.callback(lambda: launcher.stop(list(launcher.running.keys() - others)))
        names = start(launcher, Workers(**{field.name: options[field.name] for field in fields(Workers)}))
        own = launcher.running.keys() - others
        click.echo(f"Scheduler: {read_address(launcher.scheduler_file)}, in {options['scheduler_file']}", err=True)
        click.echo(f"Workers started: {', '.join(names) or 'none'}\nLogs: {launcher.folder}", err=True)
        if not options["foreground"]:
            stack.pop_all()
            return
        while not (ended := own - launcher.running.keys()):
            time.sleep(0.5)
        for name in filter(launcher.crashed, ended):
            raise ClusterUnavailable(f"{name} has died; {launcher.log(name)} may say why.")


@cluster.command()
@_file
def down(scheduler_file: str) -> None:
    """Stop what `up` and `join` started on this host. Workers on other hosts end with their scheduler."""
    from dtrain.cluster.launch import Launcher

    stopped = Launcher(scheduler_file).stop()
    click.echo(f"Stopped: {', '.join(stopped)}" if stopped else "Nothing that dtrain started is running.", err=True)


@cluster.command()
@shared.address
@shared.as_json
def status(**options: Any) -> None:
    """Show each process's memory, the running and queued fits, and the datasets."""
    from dtrain.cluster.status import status
    from dtrain.report import tables
    from dtrain.report.terminal import print_table

    with shared.trainer(shared.named_or_usual(options)) as trainer:
        found = status(trainer.cluster)
    if options["as_json"]:
        return click.echo(json.dumps(asdict(found)))
    print_table(tables.processes(found.processes), "")
    for rows, nothing in [(tables.calls(found.calls), "No fits."), (tables.datasets(found.datasets), "No datasets.")]:
        click.echo()
        print_table(rows, nothing)
    return None


@click.command()
@shared.address
@shared.device
@shared.as_json
def doctor(**options: Any) -> None:
    """Check a cluster for what would make a fit fail. Exits 3 if it finds a problem."""
    from dtrain.cluster.doctor import examine
    from dtrain.report.terminal import printable

    with shared.trainer(shared.named_or_usual(options)) as trainer:
        findings = examine(trainer.cluster)
    if options["as_json"]:
        click.echo(json.dumps([asdict(each) for each in findings]))
    else:
        colours = {"ok": "green", "warning": "yellow", "problem": "red"}
        for each in findings:
            level = click.style(f"{each.level:8}", fg=colours[each.level])
            click.echo(f"{level} {each.check:8} {printable(each.text)}")
    if any(each.level == "problem" for each in findings):
        raise SystemExit(ClusterUnavailable.exit_code)
