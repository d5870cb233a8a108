"""Running many fits side by side on rows that are placed once, so that all stop when one does."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from dtrain.job import admit
from dtrain.job.caller import stop_signal
from dtrain.job.cluster import Cluster
from dtrain.job.dataset import Dataset
from dtrain.job.driver import Driver, drive
from dtrain.job.fit import Data
from dtrain.job.lease import Lease
from dtrain.policy.teams import teams_of
from dtrain.report.recorder import Display

_HEAD_START_SECONDS = 0.3  # work that is over by then isn't worth the start of more ranks


def hold(stack: ExitStack, cluster: Cluster, data: Data, display: Display) -> tuple[Dataset, int]:
    """Keep data on the workers until the stack closes. Returns it, and how many threads the cluster has."""

    async def work(driver: Driver) -> tuple[Dataset, Dataset | Lease, int]:
        placed = data if isinstance(data, Dataset) else await Dataset.place(driver, data)
        held = await placed.pin(driver) if placed is data else placed  # its name may be taken over between two fits
        teams = teams_of(await admit.join_for_work(driver, cluster.on_gpu), merged=True)
        return placed, held, sum(team.info.threads for team in teams)

    placed, held, threads = drive(cluster, work, "place", display)
    stack.callback(held.release)
    return placed, threads


def side_by_side(work: Callable[[int, bool], None], numbers: Iterator[int], lanes: int) -> None:
    """Call `work(number, in_callers_thread)` for each of the numbers, in up to `lanes` threads.

    The first error, or Ctrl-C, ends the jobs of all the threads, and is raised once they have ended.
    """
    stop, all_taken, errors = threading.Event(), threading.Event(), list[BaseException]()

    def lane(in_callers_thread: bool) -> None:
        token = stop_signal.set(stop)
        try:
            all_taken.wait(0 if in_callers_thread else _HEAD_START_SECONDS)
            while not stop.is_set() and (number := next(numbers, None)) is not None:
                work(number, in_callers_thread)
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            all_taken.set()
            stop_signal.reset(token)

    others = [
        threading.Thread(target=contextvars.copy_context().run, args=(lane, False), name="dtrain-lane", daemon=True)
        for _ in range(lanes - 1)
    ]
    try:
        for thread in others:
            thread.start()
        lane(True)
        for thread in others:
            thread.join()
    finally:
        stop.set()
        for thread in filter(threading.Thread.is_alive, others):
            thread.join()
    if errors:
        raise errors[0]
