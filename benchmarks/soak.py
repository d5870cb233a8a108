"""Draws docs/soak.png: the same loop on xgboost.dask and on dtrain."""

from matplotlib.figure import Figure

import dtrain
from benchmarks.measure import MIB, Bench


def run(bench: Bench) -> None:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    scheduler, workers, seconds = figure.subplots(1, 3)
    for engine, label, colour in [("stock", "xgboost.dask", "C1"), ("dtrain", "dtrain", "C0")]:
        try:
            report = dtrain.soak(engine=engine, iterations=40, rows=500_000)
        except dtrain.LeakDetected as error:
            report = error.report
        frame = report.to_frame()
        scheduler.plot(frame["processes.scheduler.rss_bytes"] / MIB, colour, label=label)
        workers.plot(frame.filter(regex=r"(worker|rank) .*rss_bytes").sum(axis=1) / MIB, colour)
        seconds.plot(frame.seconds, colour)
        print(label, {each.process: f"{each.rss_bytes / 1024:+.0f} KiB a fit" for each in report.growth})
    titles = ["Scheduler after each fit, MiB", "Workers and ranks after each fit, MiB", "Seconds a fit"]
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set(xlabel="fits of 500,000 rows", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    scheduler.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.16))
    figure.savefig("docs/soak.png", dpi=100)
