"""How dtrain's own costs grow with the rows and with the workers."""

import time
from statistics import median

import psutil

import dtrain
from benchmarks.measure import MIB, Bench, cluster, peaks
from dtrain.core.batch import FIRST_ROWS
from dtrain.soaking.iteration import higgs_shaped


def run(bench: Bench) -> None:
    for rows in (1_000_000, 10_000_000) if bench.wants("rows") else ():
        _rows(rows)
    for workers in (2, 8, 32) if bench.wants("workers") else ():
        _workers(workers)


def _rows(rows: int) -> None:
    X, y = higgs_shaped(rows)
    with cluster() as launcher, dtrain.Trainer(scheduler_file=launcher.scheduler_file) as trainer:
        trainer.fit(dtrain.DaskXGBClassifier(n_estimators=2), X[:50_000], y[:50_000])
        before = psutil.Process().memory_info().rss // MIB
        with peaks(launcher) as found:
            seconds = trainer.fit(dtrain.DaskXGBClassifier(n_estimators=2), X, y).report_.seconds
    print(f"{rows:,} rows: {seconds:.2f} s; scheduler {found['scheduler']} MiB; client +{found['client'] - before} MiB")


def _workers(workers: int) -> None:
    """CPU time, since so many workers share these few cores. The data is one column, in 32 batches."""
    X, y = higgs_shaped(32 * FIRST_ROWS)
    with cluster(workers, "1GiB", nanny=False) as launcher:
        scheduler = launcher.running["scheduler"]

        def cost(rounds: int) -> tuple[float, ...]:
            before = time.perf_counter(), time.process_time(), sum(scheduler.cpu_times()[:2])
            report = trainer.fit(dtrain.DaskXGBClassifier(n_estimators=rounds, max_depth=1), data).report_
            assert len(report.workers) == workers
            after = time.perf_counter(), time.process_time(), sum(scheduler.cpu_times()[:2])
            return tuple(1000 * (end - start) for start, end in zip(before, after, strict=True))

        with dtrain.Trainer(scheduler_file=launcher.scheduler_file) as trainer, trainer.place(X[["x3"]], y) as data:
            short = [median(each) for each in zip(*(cost(1) for _ in range(7)), strict=True)]
            extra = [(long - base) / 400 for long, base in zip(cost(401), short, strict=True)]
    print(
        f"{workers} workers, in ms (wall, client CPU, scheduler CPU): "
        f"a fit {', '.join(f'{ms:.0f}' for ms in short)}; a round {', '.join(f'{ms:.2f}' for ms in extra)}"
    )
