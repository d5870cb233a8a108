"""The workers that stand behind one rank. Those that share a machine pool their threads and memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

from more_itertools import map_reduce

from dtrain.net.messages import Share, WorkerInfo
from dtrain.policy.balance import Balance, W

_MARGIN = 1.25  # on a rank's estimated peak, for the memory that is set aside for it


@dataclass(frozen=True, eq=False)
class Team(Generic[W]):
    members: Sequence[W]  # the first runs the rank, and the others lend to it

    @property
    def host(self) -> W:
        return self.members[0]

    @cached_property
    def info(self) -> WorkerInfo:
        """Describe the team as if it were one worker."""
        host, *lenders = infos = [member.info for member in self.members]
        if not lenders:
            return host
        return replace(
            host,
            name=f"{host.name} (merged with {len(lenders)} more)",
            threads=max(min(sum(info.threads for info in infos), host.cores), *(info.threads for info in infos)),
            budget_bytes=min(sum(info.budget_bytes for info in infos), host.host_bytes),
            used_bytes=host.used_bytes if host.in_client else sum(info.used_bytes for info in infos),
            load=sum(info.load for info in infos),
            reserved_share=max(info.reserved_share for info in infos),  # a rank needs its part of each
        )

    def threads(self, most_a_worker: int | None) -> int:
        return min(self.info.threads, (most_a_worker or self.info.threads) * len(self.members))

    def shares(self, peak_bytes: int | None, for_rank: Share) -> dict[W, Share]:
        """Spread a rank's memory over the members. With no `peak_bytes`, or a large one, it takes all they have."""
        room = self.info.room_bytes
        is_whole = peak_bytes is None or peak_bytes * _MARGIN >= room
        rooms = {member: max(member.info.room_bytes, 1) for member in self.members}
        total = room if peak_bytes is None or is_whole else peak_bytes * _MARGIN
        # Budgets may add up to more than the machine has. A job then sets aside more of each, so that fewer fit.
        pooled = max(min(room, sum(rooms.values())), 1)
        parts = {member: int(total * own / pooled) for member, own in rooms.items()}
        shares = {member: Share(None if is_whole else part) for member, part in parts.items()}
        borrowed = max(min(sum(parts.values()) - parts[self.host], room - rooms[self.host]), 0)
        return shares | {
            self.host: replace(for_rank, memory_bytes=shares[self.host].memory_bytes, borrowed_bytes=borrowed)
        }


def teams_of(workers: Sequence[W], *, merged: bool) -> list[Team[W]]:
    """Return a team for each machine, or else for each worker. Teams and their members keep the workers' order."""
    groups = map_reduce(workers, lambda worker: worker.info.machine if merged else worker.info.address)
    return [Team(members) for members in groups.values()]


class TeamBalance(Generic[W]):
    """Shares rows out between teams, and then between each team's members."""

    def __init__(self, teams: Sequence[Team[W]]) -> None:
        self._teams, self._members = Balance(teams), {team: Balance(team.members) for team in teams}
        self.shares = {
            member: share * part
            for team, share in self._teams.shares.items()
            for member, part in self._members[team].shares.items()
        }

    def choose(self, rows: int, bucket: int | None = None) -> W:
        return self._members[self._teams.choose(rows, bucket)].choose(rows, bucket)
