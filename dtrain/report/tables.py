"""Figures as rows of text, for the terminal, Markdown and HTML alike."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from statistics import median
from typing import TypeAlias

from dask.utils import format_bytes, format_time

from dtrain.errors import listing
from dtrain.report.facts import (
    CallStatus,
    CrossValidationFacts,
    DatasetInfo,
    Facts,
    FitFacts,
    Growth,
    Iteration,
    JobInfo,
    ProcessStatus,
    Round,
    SearchFacts,
    SoakFacts,
)

Table: TypeAlias = list[list[str]]  # the first row is the header


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_metrics(done: Round) -> str:
    several = len(done.metrics) > 1
    return "  ".join(
        f"{f'{name} ' * several}{metric} {value:.5g}"
        for name, scores in done.metrics.items()
        for metric, value in scores.items()
    )


def largest(rss_bytes: Mapping[str, int]) -> str:
    """Describe the largest RSS of each kind of process."""
    sizes: dict[str, int] = {}
    for process, rss in rss_bytes.items():
        sizes[process.split()[0]] = max(rss, sizes.get(process.split()[0], 0))
    return ", ".join(f"{kind} {format_bytes(rss)}" for kind, rss in sizes.items())


def verdict(report: Facts) -> str:
    if isinstance(report, SoakFacts):
        return _soak_verdict(report)
    if isinstance(report, CrossValidationFacts):
        folds = counted(len(report.fits), "fold")
        return f"{report.summary()} over {folds}" if report.status == "ok" else f"{report.status} in cross-validation"
    if isinstance(report, SearchFacts):
        states = Counter(trial.state for trial in report.trials)
        others = "".join(f", {states[state]:,} {state}" for state in ("pruned", "failed") if states[state])
        best = f"Best {report.metric} {report.best.score:.5g}" if report.best else "No model"
        ending = "" if report.status == "ok" else f", until {report.status}"
        return f"{best} after {counted(len(report.trials), 'trial')}{others}, in {report.seconds:.1f} s{ending}"
    assert isinstance(report, FitFacts)
    rounds = counted(report.rounds[-1].index + 1 if report.rounds else 0, "round")
    if report.status != "ok":
        return f"{report.status} after {rounds} and {report.seconds:.2f} s"
    return f"Trained {rounds} on {counted(report.worker_count, 'worker')} in {report.seconds:.2f} s"


def fit_facts(report: FitFacts) -> dict[str, str]:
    """Return a fit's main facts as text, by heading, leaving out those that aren't known yet."""
    facts = {}
    if report.task is not None:
        classes = f", {len(report.classes)} classes: {listing(report.classes)}" if report.classes else ""
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(report.features.values()).items())
        facts["Task"] = f"{report.task} ({report.params['objective']}){classes}"
        facts["Data"] = f"{report.rows:,} rows; features: {kinds}"
    if (final := report.final_round) and final.metrics:
        which = "last round" if report.best_round is None else f"best round, {report.best_round}"
        facts["Validation"] = f"{describe_metrics(final)} ({which})"
    if report.sizing and report.workers:
        threads = counted(sum(each.threads for each in report.workers), "thread")
        facts["Ranks"] = f"{len(report.workers)}, with up to {threads}: {report.sizing}"
    if report.id and report.scheduler_budget_bytes is not None:  # a private cluster's jobs can't be looked up
        name = f" {report.name!r}" * bool(report.name)
        facts["Job"] = f"{report.id}{name}, started by {report.user} on {report.host} at {_local_time(report.started)}"
    if report.peak_rss_bytes:
        facts["Phases"] = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in report.phases.items())
        # An embedded cluster's scheduler and workers are threads of the client.
        inside = ("scheduler", "worker") if report.scheduler_budget_bytes is None else ()
        facts["Peak RSS"] = largest({k: v for k, v in report.peak_rss_bytes.items() if not k.startswith(inside)})
    return facts


def workers(report: FitFacts) -> Table:
    peaks = report.peak_rss_bytes
    return [["Worker", "Address", "Rows", "Threads", "Budget", "Worker's peak", "Rank's peak", "Estimated"]] + [
        [
            each.name + f" +{len(each.merged_with)} merged" * bool(each.merged_with),
            *(each.address, f"{each.rows:,}", str(each.threads), mib(each.budget_bytes)),
            *(mib(peaks.get(f"{kind} {each.name}", 0)) for kind in ("worker", "rank")),
            mib(each.estimate_bytes),
        ]
        for each in report.workers
    ]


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
    return [["Fold", *scores]] + [[str(number), *(f"{value:.5g}" for value in values)] for number, values in rows]


def trials(report: SearchFacts, most: int) -> Table:
    """List the best of a search's trials that ran to the end."""
    complete = [trial for trial in report.trials if trial.state == "complete"]
    leading = sorted(complete, key=lambda trial: trial.score, reverse=report.maximises)[:most]
    names = list(dict.fromkeys(name for trial in leading for name in trial.params))

    def shown(value: object) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    return [["Trial", report.metric, "Rounds", *names]] + [
        [str(t.number), f"{t.score:.5g}", str(t.rounds), *(shown(t.params.get(name, "")) for name in names)]
        for t in leading
    ]


def processes(found: Sequence[ProcessStatus]) -> Table:
    rows = [["Process", "Address", "State", "Memory", "Its rank", "Limit", "Used"]]
    for each in found:
        sizes = [each.rss_bytes, each.rank_rss_bytes, each.budget_bytes]
        used = (
            f"{((each.rss_bytes or 0) + (each.rank_rss_bytes or 0)) / each.budget_bytes:.0%}"
            if each.budget_bytes
            else ""
        )
        rows.append([each.process, each.address, each.state, *(format_bytes(n) if n else "" for n in sizes), used])
    return rows


def calls(found: Sequence[CallStatus]) -> Table:
    return [["Job", "Client", "State", "For", "Round"]] + [
        [each.job, each.client, each.state, format_time(each.seconds), "" if each.round is None else str(each.round)]
        for each in found
    ]


def job_facts(job: JobInfo) -> dict[str, str]:
    """Return a job's facts as text, by heading. Those that it lacks are empty."""
    return {
        "ID": job.id,
        "Name": job.name,
        "User": f"{job.user} on {job.host}",
        "Kind": job.kind,
        "Status": job.status,
        "Started": _local_time(job.started),
        "Time": format_time(job.seconds),
        "Rows": "" if job.rows is None else f"{job.rows:,}",
        "Round": "" if job.rounds is None else f"{job.round or 0:,}/{job.rounds:,}",
        "Workers": str(job.workers),
        "Detached": job.driven_at and f"driven by the worker at {job.driven_at}",
        "Data": job.data,
        "Parameters": ", ".join(f"{name}={value}" for name, value in job.params.items()),
        "Error": job.message,
    }


def jobs(found: Sequence[JobInfo]) -> Table:
    header = ["ID", "Name", "User", "Kind", "Status", "Started", "Time", "Rows", "Round"]
    return [header] + [[facts[heading] for heading in header] for facts in map(job_facts, found)]


def _local_time(started: str) -> str:
    return f"{datetime.fromisoformat(started).astimezone():%Y-%m-%d %H:%M:%S}"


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


def _soak_verdict(report: SoakFacts) -> str:
    done = report.iterations
    times = [each.seconds for each in done if each.fault is None]
    facts = f"{counted(len(done), 'iteration')} of {report.engine}" + (
        f", median {median(times):.2f} s" if times else ""
    )
    facts += f", {faults} with a fault" if (faults := sum(each.fault is not None for each in done)) else ""
    if report.status != "ok":
        return f"{report.status} after {facts}."
    return f"No leak found in {facts}." + " That is too few to show a small one." * (len(done) < 20)


def iteration_line(done: Iteration | None) -> str:
    """Return one line of the live table, or its header for None. It shows the largest process of each kind."""
    kinds = ("client", "scheduler", "worker", "rank")
    cells = ["#", "seconds", "metric", *kinds, "threads", "descriptors"]
    if done is None:
        return "".join(f"{cell:>12}" for cell in cells)[6:]
    usages = done.processes
    rss = [max((u.rss_bytes for name, u in usages.items() if name.startswith(kind)), default=0) for kind in kinds]
    counts = [str(sum(getattr(usage, measure) for usage in usages.values())) for measure in cells[-2:]]
    cells = [str(done.index), f"{done.seconds:.2f}", "" if done.metric is None else f"{done.metric:.5g}"]
    line = "".join(f"{cell:>12}" for cell in [*cells, *map(mib, rss), *counts])[6:]
    return line + (f"  {done.fault}: {done.outcome}" if done.fault else "")


def markdown(report: SoakFacts) -> str:
    def row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(_escape, cells)) + " |"

    header, *rows = growth(report.growth)
    table = [row(header), "|---" * len(header) + "|", *map(row, rows)]
    return "\n".join(
        [
            "## dtrain soak",
            "",
            _escape(f"{verdict(report)} {report.message}"),
            "",
            *(table if report.growth else []),
            "",
        ]
    )


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~])", r"\\\1", " ".join(text.split()))
