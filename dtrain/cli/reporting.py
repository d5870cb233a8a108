"""Putting out a command's report, whether it succeeded or not."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from dtrain.cli.options import Options, as_json, group, quiet
from dtrain.errors import InputError
from dtrain.system.atomic import check_writable

if TYPE_CHECKING:
    from dtrain.report.records import Report
    from dtrain.report.terminal import Terminal

R = TypeVar("R", bound="Report")

options = group(
    click.option("--report", "report_page", metavar="FILE.html", help="Write the report as a page."), as_json, quiet
)


def run(
    options: Options, kind: Callable[[], R], work: Callable[[Terminal], R], then: Callable[[R, Terminal], None]
) -> None:
    """`then` sees the report of a failure too; it is a blank one of this `kind` if the work never began."""
    from dtrain.report.terminal import Terminal

    terminal, report, page = Terminal(quiet=options["quiet"]), kind(), None
    try:
        page = options["report_page"] and check_writable(options["report_page"])
        report = work(terminal)
    except BaseException as error:
        report = vars(error).get("report") or report
        report.fail(error)
        raise
    finally:
        terminal.close()
        if options["as_json"]:
            click.echo(json.dumps(report.to_dict()))
        then(report, terminal)
        if page:
            report.save_html(page)
            terminal.say(f"Report: {options['report_page']}")


@click.command()
@click.argument("json_file", metavar="RUN.json")
@click.option("-o", "--output", metavar="FILE.html", help="By default, RUN.html.")
def report(json_file: str, output: str | None) -> None:
    """Turn what --json printed into a page that works offline."""
    from dtrain.report.load import load_report

    loaded = load_report(json_file)
    page = output or Path(json_file).with_suffix(".html")
    if check_writable(page) == Path(json_file).resolve():
        raise InputError(f"{page} is the input, and would be written over.")
    loaded.save_html(page)
    click.echo(f"Report: {page}", err=True)
