"""The verdict on a soak test's measurements."""

from collections.abc import Sequence
from statistics import median

from dask.utils import format_bytes

from dtrain.policy.leak import trend
from dtrain.report.facts import Growth, Iteration

# Growth counts only once it adds up to more than an allocator's or a thread pool's settling.
_NOISE = {"rss_bytes": 6 << 20, "threads": 8, "descriptors": 8}
_SLOWER, _SLOWER_SECONDS = 1.5, 0.05
_PASSED_OVER_TURNS, _PASSED_OVER_SECONDS = 20, 60  # turns are for each other client
_DEADLOCK_FACTOR, _DEADLOCK_SECONDS = 5, 120


def warm_up(iterations: int) -> int:
    return min(max(iterations // 5, 3), 100, iterations // 2)


def growth(iterations: Sequence[Iteration], most_bytes: int, fits_per_iteration: float = 1) -> list[Growth]:
    """Return each process's growth over its longest life, since a restart begins a new series."""
    found = []
    for process in dict.fromkeys(name for each in iterations for name in each.processes):
        usages = [each.processes[process] for each in iterations if process in each.processes]
        pids = [usage.pid for usage in usages]
        longest = max(dict.fromkeys(pids), key=pids.count)
        life = [usage for usage in usages if usage.pid == longest]
        life = life[warm_up(len(life)) :]
        trends = {measure: trend([getattr(usage, measure) for usage in life]) for measure in _NOISE}
        leaks = []
        for measure, each in trends.items():
            is_memory = measure == "rss_bytes"
            slope = each.growth_per_fit / fits_per_iteration
            if each.steady and each.growth > _NOISE[measure] and slope > most_bytes * is_memory:
                leaks.append(f"{format_bytes(int(slope)) if is_memory else f'{slope:.2f} {measure}'} a fit")
        rss, threads, descriptors = (each.growth_per_fit / fits_per_iteration for each in trends.values())
        found.append(Growth(process, life[0].rss_bytes, life[-1].rss_bytes, rss, threads, descriptors, leaks))
    return found


def slowdown(iterations: Sequence[Iteration]) -> str | None:
    times = [each.seconds for each in iterations[warm_up(len(iterations)) :] if each.fault is None]
    if (third := len(times) // 3) < 4:
        return None
    early, late = median(times[:third]), median(times[-third:])
    if trend(times).steady and late > max(_SLOWER * early, early + _SLOWER_SECONDS):
        return f"Fits slowed down steadily, from {early:.2f} s to {late:.2f} s."
    return None


def is_passed_over(clients: int, others_turns: int, waited_seconds: float) -> bool:
    """Whether a client that still waits for one turn is starving, given how many the others have had meanwhile."""
    return others_turns > _PASSED_OVER_TURNS * (clients - 1) and waited_seconds > _PASSED_OVER_SECONDS


def is_deadlocked(clients: int, seconds_alone: float, seconds_since_any_turn: float) -> bool:
    """Whether no turn has ended for far longer than all would take in a row. No guard sees that in a queue."""
    return seconds_since_any_turn > max(_DEADLOCK_FACTOR * clients * seconds_alone, _DEADLOCK_SECONDS)
