"""Progress and summaries on stderr. Users' text is never read as markup or as control codes."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping

from dask.utils import format_time
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from dtrain.report import tables
from dtrain.report.facts import FitFacts
from dtrain.report.recorder import Display

_LINE_EVERY_SECONDS = 10  # in a log, where there is no bar


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def _rendered(rows: tables.Table) -> Table:
    table = Table(*map(printable, rows[0]), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    return table


def _console(*, stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.width = console.width if console.is_terminal else 200  # a log has no edge to wrap at
    return console


def print_table(rows: tables.Table, if_empty: str) -> None:
    _console(stderr=False).print(_rendered(rows) if rows[1:] else if_empty)


def print_facts(facts: Mapping[str, str]) -> None:
    _console(stderr=False).print(printable("\n".join(f"{name}: {fact}" for name, fact in facts.items() if fact)))


class Terminal(Display):
    def __init__(self, *, quiet: bool = False) -> None:
        self.console = _console(stderr=True)
        self._quiet, self._decided = quiet, False
        self._notes: set[str] = set()
        self._bar = Progress(
            TextColumn("{task.description:8}"),
            BarColumn(24),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[text]}", markup=False),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=5,
            disable=quiet or not self.console.is_terminal,
        )
        self._task: TaskID | None = None
        self._line_at = time.monotonic()

    def say(self, text: str) -> None:
        if not self._quiet:
            self.console.print(printable(text))

    def table(self, rows: tables.Table) -> None:
        if not self._quiet:
            self.console.print(_rendered(rows))

    def note(self, text: str) -> None:
        if text not in self._notes:  # each fold of a cross-validation repeats the same notes
            self._notes.add(text)
            self.console.print(printable(f"Note: {text}"), style="yellow")

    def phase(self, name: str, total: float | None) -> None:
        if self._task is not None:
            self._bar.remove_task(self._task)
        self._task = self._bar.add_task(name, total=total, text="")
        self._bar.start()

    def advance(self, done: float | None, text: str) -> None:
        if self._task is None:
            return
        self._bar.update(self._task, completed=done, text=printable(text))
        if self._bar.disable and time.monotonic() - self._line_at > _LINE_EVERY_SECONDS:
            self._line_at, task = time.monotonic(), self._bar.tasks[0]
            left = f", about {format_time(task.time_remaining)} left" if task.time_remaining else ""  # whole seconds
            self.say(f"{task.description}: {task.percentage:.0f}%{left}  {text}")

    def decided(self, report: FitFacts) -> None:
        if not self._decided:
            self._decided = True
            facts = tables.fit_facts(report)
            self.say(f"Task: {facts['Task']}\nData: {facts['Data']}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def summary(self, report: FitFacts, output: str) -> None:
        self.say(tables.verdict(report))
        for name, fact in {**tables.fit_facts(report), "Model": output}.items():
            if name not in ("Task", "Data"):  # `decided` has said them
                self.say(f"{name}: {fact}")
