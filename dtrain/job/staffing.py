"""Choosing the workers behind each of a fit's ranks, and giving the fit more of them after it has run out of memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dtrain.core.schema import Schema
from dtrain.core.spec import FitSpec
from dtrain.job import admit
from dtrain.job.driver import Driver
from dtrain.job.link import Link
from dtrain.job.placement import Placement
from dtrain.policy import admission, memory, sizing
from dtrain.policy.teams import Team

# By address, this process's fits that have chosen the worker for a rank. Fits that start together would otherwise
# all see the same worker as the least busy.
_chosen = Counter[str]()


class Staffing:
    """Serves all the attempts at one fit."""

    def __init__(self) -> None:
        self.takes_all_memory = False  # of its workers, rather than a share
        self._takes_all_workers = False
        self._workers: Sequence[Link] = ()
        self._teams: Sequence[Team[Link]] = ()
        self._could_widen = False

    async def join(self, driver: Driver, spec: FitSpec) -> list[Link]:
        """Connect to the workers, and return those on which new rows are to be placed."""
        self._workers, self._teams, self._could_widen = await admit.join_for_work(driver, spec.on_gpu), (), False
        if spec.ranks is None:
            return list(self._workers)
        return [
            team.host for team in sizing.forced(self._workers, 1 if spec.single_rank_reason() else spec.ranks).teams
        ]

    def choose(
        self, driver: Driver, spec: FitSpec, schema: Schema, train: Placement, rows: int, eval_rows: int
    ) -> Sequence[Team[Link]]:
        """Return a team for each rank, and say why in the report. The fit trains on `rows` of those in `train`."""

        def preference(link: Link) -> tuple[object, bool, bool]:
            busy = admission.busyness(link.info, _chosen[link.address])
            return busy, link.address not in train.slots, train.id not in link.info.cached

        workers, only_one = sorted(self._workers, key=preference), spec.single_rank_reason(train.profile.roles)
        most = 1 if only_one else train.count_units()
        widest = sizing.widest(workers, most, spec.on_gpu)
        if spec.ranks is not None:
            chosen = sizing.forced(workers, min(spec.ranks, most))
        elif self._takes_all_workers:
            chosen = widest
        else:
            load = memory.load_for(spec, schema, train.profile, rows, eval_rows)
            chosen = sizing.choose(workers, sizing.Work(load, spec.rounds, spec.on_gpu), most)
            self._could_widen = _budget_bytes(widest.teams) > _budget_bytes(chosen.teams)
        if only_one:
            driver.note(f"Training on one rank, because {only_one} would be wrong or fail on several.")
        driver.recorder.report.sizing = f"{only_one} needs a single rank" if only_one else chosen.reason
        self._teams, hosts = chosen.teams, Counter(team.host.address for team in chosen.teams)
        _chosen.update(hosts)
        driver.at_end.callback(_chosen.__isub__, hosts)
        return chosen.teams

    def find_more_memory(self) -> str | None:
        """After a want of memory, arrange for the next attempt to have more. Returns what it gets, or None."""
        overrun = [team for team in self._teams if (end := team.host.watched.failure) and end.kind == "memory"]
        had_a_part = any((sample := team.host.watched.sample) and sample.had_a_part for team in overrun)
        if had_a_part and not self.takes_all_memory:
            self.takes_all_memory = True
            return "its workers to itself"
        if self._could_widen:
            self.takes_all_memory = self._takes_all_workers = True
            return "more workers, which it has to itself"
        return None


def _budget_bytes(teams: Sequence[Team[Link]]) -> int:
    return sum(team.info.budget_bytes for team in teams)
