"""A report's charts. Each function draws on one of Matplotlib's axes."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, MaxNLocator

from dtrain.report.facts import CrossValidationFacts, Facts, FitFacts, SearchFacts, SoakFacts, Trial
from dtrain.report.svg import svg_text

Chart: TypeAlias = Callable[[Axes], None]
_MIB = 1 << 20
_MOST_WORKERS = 6
_TEXT_POINTS, _TITLE_POINTS = 9, 11
_FAULT_COLOUR = "#b3261e"


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Render as PNG, so that a notebook shows the figure without pyplot, which would keep every figure alive."""
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def charts(report: Facts) -> dict[str, list[Chart]]:
    """Return a report's charts, grouped by heading."""
    found: dict[str, list[Chart]] = {}
    if isinstance(report, SoakFacts):
        if report.iterations:
            found["Memory"] = [partial(_soak_memory, report)]
            found["Time, threads and descriptors"] = [partial(_soak_time, report), partial(_soak_counts, report)]
        return found
    if isinstance(report, SearchFacts):
        if report.best is None or report.fit is None:
            return found
        found["Search"] = [partial(_search_progress, report)]
        found["Score by parameter"] = [partial(_search_parameter, report, name) for name in report.best.params]
        return found | {"The best trial's learning curves": charts(report.fit).get("Learning curves", [])}
    assert isinstance(report, FitFacts | CrossValidationFacts)
    fits = [report] if isinstance(report, FitFacts) else report.fits
    if fits and fits[-1].memory:
        found["Memory"] = [partial(_worker_memory, fits[-1])] * bool(_workers(fits[-1]))
        found["Memory"] += [partial(_other_memory, fits[-1])]
        found["Memory"] += [partial(_gpu_memory, fits[-1])] * any(each.gpu_budget_bytes for each in fits[-1].workers)
    metrics = dict.fromkeys(
        name for fit in fits for done in fit.rounds[:1] for scores in done.metrics.values() for name in scores
    )
    if metrics:
        found["Learning curves"] = [partial(_learning, fits, metric) for metric in metrics]
    return found


def figure(report: Facts) -> Figure:
    return _drawn([chart for group in charts(report).values() for chart in group])


def data_url(group: Sequence[Chart]) -> str:
    """Draw charts as an SVG data URL for an <img>, in which no script can run."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg_text(_drawn(group)).encode()).decode()


def _drawn(group: Sequence[Chart]) -> Figure:
    columns = max(min(len(group), 2), 1)
    rows = max(math.ceil(len(group) / columns), 1)
    drawn = _Figure(figsize=(10, 3.3 * rows), layout="constrained")
    for number, chart in enumerate(group, 1):
        axes = drawn.add_subplot(rows, columns, number)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.tick_params(labelsize=_TEXT_POINTS)
        chart(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(
                loc="upper center",
                bbox_to_anchor=(0.5, -0.17),
                ncols=6 // columns,
                frameon=False,
                fontsize=_TEXT_POINTS,
            )
        # Style each text itself, since Matplotlib's settings are shared with the user's own figures.
        for text in axes.findobj(Text):
            text.set_fontsize(_TITLE_POINTS if text is axes.title else _TEXT_POINTS)
            text.set_parse_math(False)  # a "$" in a name is only that
    return drawn


def _workers(report: FitFacts) -> list[str]:
    """Return the workers' names, starting with the one whose peak memory, with its rank's, is largest."""
    peaks = report.peak_rss_bytes
    names = [process.removeprefix("worker ") for process in peaks if process.startswith("worker ")]
    return sorted(names, key=lambda name: -peaks[f"worker {name}"] - peaks.get(f"rank {name}", 0))


def _series(report: FitFacts, *processes: str) -> tuple[list[float], list[float]]:
    sizes = [sum(sample.rss_bytes.get(name, math.nan) for name in processes) / _MIB for sample in report.memory]
    return [sample.at_seconds for sample in report.memory], sizes


def _worker_memory(report: FitFacts, axes: Axes) -> None:
    names = _workers(report)
    for name in names[:_MOST_WORKERS]:
        (line,) = axes.plot(*_series(report, f"worker {name}", f"rank {name}"), label=f"worker {name}")
        axes.plot(*_series(report, f"worker {name}"), color=line.get_color(), linewidth=0.7)
    for name in names[_MOST_WORKERS:]:
        axes.plot(*_series(report, f"worker {name}", f"rank {name}"), color="silver", linewidth=0.7, zorder=1)
    _annotate_memory(
        report, axes, "Workers with their ranks (thin: without)", {each.budget_bytes for each in report.workers}
    )


def _other_memory(report: FitFacts, axes: Axes) -> None:
    axes.plot(*_series(report, "client"), label="client")
    if (budget := report.scheduler_budget_bytes) is None:
        return _annotate_memory(report, axes, "Client, with the cluster embedded in it", set())
    axes.plot(*_series(report, "scheduler"), label="scheduler")
    return _annotate_memory(report, axes, "Client and scheduler", {budget})


def _gpu_memory(report: FitFacts, axes: Axes) -> None:
    for name in _workers(report)[:_MOST_WORKERS]:
        axes.plot(*_series(report, f"gpu {name}"), label=f"gpu {name}")
    _annotate_memory(report, axes, "GPUs", {each.gpu_budget_bytes or 0 for each in report.workers} - {0})


def _annotate_memory(report: FitFacts, axes: Axes, title: str, budgets: set[int]) -> None:
    """Add the limits, faults and labels to a memory chart.

    A limit far above the curves would flatten them, so it is only named in the title.
    """
    top = axes.get_ylim()[1]
    for budget in sorted(size / _MIB for size in budgets)[:3]:
        if near := budget < 4 * top:
            axes.axhline(budget, color="black", linestyle="--", linewidth=1, label=f"limit, {budget:,.0f} MiB")
        top = max(top, budget * near)
        title += "" if near else f"; limit {budget:,.0f} MiB"
    faults = [(each.at_seconds, each.error) for each in report.recoveries]
    faults += [(report.seconds, report.status)] * (report.status not in ("ok", "running"))
    for at, error in faults:
        axes.axvline(at, color=_FAULT_COLOUR, linewidth=1)
        axes.text(at, 0.03, error, color=_FAULT_COLOUR, rotation=90, ha="right", transform=axes.get_xaxis_transform())
    axes.set(title=title, xlabel="seconds", ylabel="MiB", ylim=(0, 1.08 * top))


def _learning(fits: Sequence[FitFacts], metric: str, axes: Axes) -> None:
    for number, fit in enumerate(fits):
        names = list(fit.rounds[0].metrics) if fit.rounds else []
        for name in names if len(fits) == 1 else names[-1:]:  # of a fold, the set that decides when it stops
            scores = {done.index: done.metrics[name].get(metric, math.nan) for done in fit.rounds}
            label = f"fold {number}" if len(fits) > 1 else name
            (line,) = axes.plot(list(scores), list(scores.values()), "." * (len(scores) < 20) + "-", label=label)
            if fit.best_round is not None and fit.best_round in scores:
                axes.plot(fit.best_round, scores[fit.best_round], "o", color=line.get_color())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    stopping = " of the rows that decide early stopping" * (len(fits) > 1) + " (dot: best round)"
    axes.set(title=metric + stopping * (fits[0].best_round is not None), xlabel="round")


def _search_progress(report: SearchFacts, axes: Axes) -> None:
    _trial_dots(report, axes, lambda trial: trial.at_seconds)
    complete = [trial for trial in report.trials if trial.state == "complete"]
    best = accumulate((trial.score for trial in complete), max if report.maximises else min)
    axes.step([trial.at_seconds for trial in complete], list(best), where="post", color="black", label="best so far")
    axes.set(title=report.metric, xlabel="seconds")


def _search_parameter(report: SearchFacts, name: str, axes: Axes) -> None:
    values = [trial.params.get(name) for trial in report.trials]
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    as_given = len(numbers) == len(values)
    _trial_dots(
        report, axes, lambda trial: trial.params[name] if as_given else str(trial.params.get(name)), named=False
    )
    if as_given and min(numbers) > 0 and max(numbers) > 20 * min(numbers):
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
    axes.set(xlabel=name, ylabel=report.metric)


def _trial_dots(report: SearchFacts, axes: Axes, position: Callable[[Trial], Any], *, named: bool = True) -> None:
    for state, colour in [("complete", "C0"), ("pruned", "silver")]:
        if own := [trial for trial in report.trials if trial.state == state]:
            scores = [trial.score for trial in own]
            axes.plot(list(map(position, own)), scores, "o", color=colour, markersize=4, label=state * named)


def _soak_memory(report: SoakFacts, axes: Axes) -> None:
    for process in dict.fromkeys(name for each in report.iterations for name in each.processes):
        usages = [each.processes.get(process) for each in report.iterations]
        axes.plot([usage.rss_bytes / _MIB if usage else math.nan for usage in usages], label=process)
    if faults := [each.index for each in report.iterations if each.fault]:
        axes.plot(faults, [0] * len(faults), "|", color=_FAULT_COLOUR, markersize=14, label="fault")
    axes.axvspan(0, report.warm_up, color="whitesmoke", zorder=0, label="warm-up")
    axes.set(title="After each iteration", xlabel="iteration", ylabel="RSS, MiB", ylim=(0, None))


def _soak_time(report: SoakFacts, axes: Axes) -> None:
    for faulty, colour in [(False, "C0"), (True, _FAULT_COLOUR)]:
        if done := [each for each in report.iterations if bool(each.fault) == faulty]:
            label = "with a fault" if faulty else "calm"
            axes.plot([each.index for each in done], [each.seconds for each in done], ".", color=colour, label=label)
    axes.set(title="Time", xlabel="iteration", ylabel="seconds", ylim=(0, None))


def _soak_counts(report: SoakFacts, axes: Axes) -> None:
    for measure in ("threads", "descriptors"):
        totals = [sum(getattr(usage, measure) for usage in each.processes.values()) for each in report.iterations]
        axes.plot(totals, label=measure)
    axes.set(title="All processes together", xlabel="iteration", ylim=(0, None))
