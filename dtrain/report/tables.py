"""A soak test's figures as rows of text, for the terminal, Markdown and HTML alike."""

import re
from collections.abc import Sequence
from statistics import median

from dtrain.report.records import Iteration, SoakReport

GROWTH_HEADER = [
    "Process",
    "RSS after warm-up",
    "RSS at the end",
    "KiB a fit",
    "Threads a fit",
    "Descriptors a fit",
    "Verdict",
]


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def growth_rows(report: SoakReport) -> list[list[str]]:
    return [
        [
            each.process,
            mib(each.first_rss_bytes),
            mib(each.last_rss_bytes),
            f"{each.rss_bytes / 1024:+,.1f}",
            f"{each.threads:+.2f}",
            f"{each.descriptors:+.2f}",
            "LEAK" if each.leaks else "level",
        ]
        for each in report.growth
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

    table = [row(GROWTH_HEADER), "|---" * len(GROWTH_HEADER) + "|", *map(row, growth_rows(report))]
    return "\n".join(
        ["## dtrain soak", "", _escape(soak_verdict(report)), "", *(table if report.growth else []), ""]
    )


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~])", r"\\\1", " ".join(text.split()))
