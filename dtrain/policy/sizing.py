"""How many ranks a fit gets: the fewest that hold it, and are within a tenth of the fastest.

The number, and the ranks' sizes, follow from the data's shape, the parameters and the workers' sizes, so a seed keeps
its meaning. Only the choice between equal workers follows their load.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic

from dtrain.policy.admission import would_wait
from dtrain.policy.balance import Balance, W
from dtrain.policy.estimate import Load, estimate
from dtrain.policy.teams import Team, teams_of

# Rough costs on one core and a fast network. Only their ratios matter, and only near a tie.
_BIN_SECONDS_A_CELL = 40e-9
_LEVEL_SECONDS_A_CELL = 1.0e-9  # for one level of one tree
_SPLIT_SECONDS_A_BIN = 4e-9  # which every rank pays, for each node
_HOP_SECONDS = 0.3e-3
_LINK_BYTES_A_SECOND = 5e8
_HANDSHAKE_SECONDS = 0.1
_GPU_THREADS = 100  # as how many cores a GPU counts: a guess
_TOLERANCE, _TRIFLE_SECONDS = 1.1, 0.02
_DETOUR, _DETOUR_SECONDS = 2, 10  # how much slower a fit may be made, so that it needn't queue
_MEMORY_SHARE = 0.5  # of a budget; the rest is for the worker, for Dask's data and for the estimate's error


@dataclass(frozen=True)
class Work:
    load: Load  # as if one rank had all the rows
    rounds: int
    on_gpu: bool = False


@dataclass(frozen=True)
class Sizing(Generic[W]):
    teams: Sequence[Team[W]]  # one for each rank
    reason: str


def forced(workers: Sequence[W], ranks: int) -> Sizing[W]:
    """Give a rank to each of the largest workers, with no merging."""
    return Sizing(_largest_first(teams_of(workers, merged=False))[:ranks], f"ranks={ranks} was asked for")


def widest(workers: Sequence[W], most_ranks: int, on_gpu: bool) -> Sizing[W]:
    """Take all the memory that a fit can use, after it has run out with less."""
    teams = sorted(_largest_first(teams_of(workers, merged=not on_gpu)), key=lambda team: -team.info.budget_bytes)
    return Sizing(teams[:most_ranks], "it ran out of memory on fewer workers")


def choose(workers: Sequence[W], work: Work, most_ranks: int) -> Sizing[W]:
    """Size a fit. `workers` come in the order of preference, which only decides between equals."""
    machines = _largest_first(teams_of(workers, merged=not work.on_gpu))
    most = min(len(machines), most_ranks)
    counts = sorted({min(round(1.2**step), most) for step in range(60)})
    options = [machines[:count] for count in counts]
    least_bytes = _peak_bytes(work, options[-1])[0]

    def fits(teams: Sequence[Team[W]]) -> bool:
        peaks = zip(_peak_bytes(work, teams), teams, strict=True)
        return all(peak <= _MEMORY_SHARE * _budget_bytes(work, team) for peak, team in peaks)

    # Where each rank's own overhead is most of the need, more ranks don't help.
    held = [each for each in options if fits(each) or _peak_bytes(work, each)[0] <= _TOLERANCE * least_bytes]
    times = [_seconds(work, each) for each in held]
    enough = _TOLERANCE * min(times) + _TRIFLE_SECONDS
    chosen = next(each for each, seconds in zip(held, times, strict=True) if seconds <= enough)
    if len(chosen) > 1:
        needed = _seconds(work, options[counts.index(len(chosen)) - 1]) <= enough
        return Sizing(chosen, "fewer would be short of memory" if needed else "fewer would be slower")
    # One rank gives the same model anywhere, so from here on the load may count.
    singles = [team for team in teams_of(workers, merged=False) if fits([team])]
    able = [team for team in machines if team is chosen[0] or fits([team])]
    able.sort(key=lambda team: -team.info.threads / (team.info.load + 1))
    reason = "more would spend on talking about as much as they save"
    if len(machines) == 1:
        reason = "there is one worker" if len(workers) == 1 else "the workers share one machine"
    quick = [team for team in singles if len(chosen[0].members) > 1 and _seconds(work, [team]) <= enough]
    choices = [
        *(Sizing([team], "the fit is too small to gain from more") for team in quick),
        *(Sizing([team], reason) for team in able),
        *(Sizing([team], "other jobs have set aside the memory of the rest") for team in singles),
    ]
    need_bytes, longest = estimate(work.load).peak_bytes, _DETOUR * enough + _DETOUR_SECONDS
    free = (each for each in choices if not would_wait(each.teams[0].info, need_bytes))
    return next((each for each in free if each is choices[0] or _seconds(work, each.teams) <= longest), choices[0])


def _largest_first(teams: Sequence[Team[W]]) -> list[Team[W]]:
    return sorted(teams, key=lambda team: (-team.info.threads, -team.info.budget_bytes, would_wait(team.info)))


def _budget_bytes(work: Work, team: Team[W]) -> int:
    return team.info.gpu.total_bytes if work.on_gpu and team.info.gpu else team.info.budget_bytes


def _peak_bytes(work: Work, teams: Sequence[Team[W]]) -> list[int]:
    load, shares = work.load, Balance(teams).shares
    parts = [replace(load, rows=int(load.rows * shares[t]), eval_rows=int(load.eval_rows * shares[t])) for t in teams]
    return [need.gpu_peak_bytes if work.on_gpu else need.peak_bytes for need in map(estimate, parts)]


def _seconds(work: Work, teams: Sequence[Team[W]]) -> float:
    """Guess how long a fit takes with one rank for each of these teams."""
    load, ranks, trees = work.load, len(teams), work.rounds * work.load.outputs
    threads = {team: _GPU_THREADS if work.on_gpu else team.info.threads for team in teams}
    levels, cells = max(math.log2(load.nodes), 1), load.rows * load.features * load.density
    pace = max(share / threads[team] for team, share in Balance(teams).shares.items())  # the slowest rank's
    computing = pace * cells * (_BIN_SECONDS_A_CELL + trees * levels * _LEVEL_SECONDS_A_CELL)
    splitting = trees * load.nodes * load.bins * _SPLIT_SECONDS_A_BIN / min(threads.values())
    # At each level the ranks add up their histograms round a ring: half the nodes', at 16 bytes a bin.
    sending = load.nodes / 2 * load.bins * 16 / _LINK_BYTES_A_SECOND / ranks
    talking = trees * 2 * (ranks - 1) * ((levels + 2) * _HOP_SECONDS + sending)
    return computing + splitting + talking + _HANDSHAKE_SECONDS * (ranks > 1)
