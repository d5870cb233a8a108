"""Putting out a command's report, whether it succeeded or not."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import click

from dtrain.atomic import check_writable
from dtrain.cli.options import Options, group, quiet

if TYPE_CHECKING:
    from dtrain.report.records import Report
    from dtrain.report.terminal import Terminal

R = TypeVar("R", bound="Report")

options = group(
    click.option("--report", "report_page", metavar="FILE.html", help="Write the report as a page."),
    click.option(
        "--json", "as_json", is_flag=True, help="Print the report as JSON, and nothing else on stdout."
    ),
    quiet,
)


def run(
    options: Options,
    kind: Callable[[], R],
    work: Callable[[Terminal], R],
    then: Callable[[R, Terminal], None],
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
            from dtrain.report.page import save_page

            save_page(report.to_dict(), page)
            terminal.say(f"Report: {options['report_page']}")
