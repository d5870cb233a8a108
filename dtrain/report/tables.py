"""Figures as rows of text, for the terminal, Markdown and HTML alike."""

import re
from collections.abc import Mapping, Sequence
from statistics import median
from typing import TypeAlias

from dask.utils import format_bytes, format_time

from dtrain.report.records import DatasetInfo, Growth, Iteration, SoakReport

Table: TypeAlias = list[list[str]]  # the first row is the header


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def growth(processes: Sequence[Growth]) -> Table:
    return [["Process", "Warm RSS", "Last RSS", "KiB/fit", "Threads/fit", "Files/fit", ""]] + [
        [
            each.process,
            mib(each.first_rss_bytes),
            mib(each.last_rss_bytes),
            f"{each.rss_bytes / 1024:+,.1f}",
            f"{each.threads:+.2f}",
            f"{each.descriptors:+.2f}",
            "LEAK" if each.leaks else "level",
        ]
        for each in processes
    ]


def folds(scores: Mapping[str, Sequence[float]]) -> Table:
    rows = enumerate(zip(*scores.values(), strict=True))
    return [["Fold", *scores]] + [
        [str(number), *(f"{value:.5g}" for value in values)] for number, values in rows
    ]


def datasets(infos: Sequence[DatasetInfo]) -> Table:
    return [["Dataset", "Rows", "Size", "Workers", "Last used", "Expires in"]] + [
        [
            info.name,
            f"{info.rows:,}",
            format_bytes(info.size_bytes),
            str(info.workers) if info.whole else "some lost",
            f"{format_time(info.idle_seconds)} ago",
            format_time(info.expires_in_seconds),
        ]
        for info in infos
    ]


def soak_verdict(report: SoakReport) -> str:
    done = report.iterations
    times = [each.seconds for each in done if each.fault is None]
    facts = f"{len(done)} iterations of {report.engine}" + (
        f", median {median(times):.2f} s" if times else ""
    )
    facts += f", {faults} with a fault" if (faults := sum(each.fault is not None for each in done)) else ""
    if report.status != "ok":
        return f"{report.status}: {report.message} ({facts})"
    return f"No leak found in {facts}." + " That is too few to show a small one." * (len(done) < 20)


def iteration_line(done: Iteration | None) -> str:
    """One line of the live table, or its header. Where there are several of a kind, it shows the largest."""
    kinds = ("client", "scheduler", "worker", "rank")
    cells = ["#", "seconds", "metric", *kinds, "threads", "descriptors"]
    if done is None:
        return "".join(f"{cell:>12}" for cell in cells)[6:]
    usages = done.processes
    rss = [
        max((u.rss_bytes for name, u in usages.items() if name.startswith(kind)), default=0) for kind in kinds
    ]
    counts = [str(sum(getattr(usage, measure) for usage in usages.values())) for measure in cells[-2:]]
    cells = [str(done.index), f"{done.seconds:.2f}", "" if done.metric is None else f"{done.metric:.5g}"]
    line = "".join(f"{cell:>12}" for cell in [*cells, *map(mib, rss), *counts])[6:]
    return line + (f"  {done.fault}: {done.outcome}" if done.fault else "")


def markdown(report: SoakReport) -> str:
    def row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(_escape, cells)) + " |"

    header, *rows = growth(report.growth)
    table = [row(header), "|---" * len(header) + "|", *map(row, rows)]
    return "\n".join(
        ["## dtrain soak", "", _escape(soak_verdict(report)), "", *(table if report.growth else []), ""]
    )


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~])", r"\\\1", " ".join(text.split()))
