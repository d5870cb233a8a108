"""A soak test's iterations with many client processes at once.

In an iteration every client takes a turn, and those that have had theirs take more until the last one has, so that a
client that is being passed over has no lull to slip into. With chaos, iterations go in threes: a calm one, one in which
some jobs have faults of their own and no other may fail, and one with a fault of the cluster, which may end any job.
"""

from __future__ import annotations

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import cycle
from multiprocessing.connection import wait
from statistics import median

from dtrain.errors import DtrainError, FitStalled, LeakDetected, TrainingFailed
from dtrain.job import jobs
from dtrain.policy import endurance
from dtrain.report.facts import Iteration
from dtrain.report.records import SoakReport
from dtrain.report.tables import counted
from dtrain.soaking.bench import Bench
from dtrain.soaking.client import ClientProcess
from dtrain.soaking.faults import CANCEL, JOB_FAULTS, KILL_CLIENT, KILLED
from dtrain.soaking.iteration import Outcome, Turn
from dtrain.soaking.meter import usage_of

_MODELS = 3  # neighbours train different ones, so that a mix-up shows
_POLL_SECONDS = 0.2
_MOST_JOBS_A_TURN = 5


@dataclass(frozen=True)
class _Taken:
    """A turn that has ended."""

    client: int
    turn: Turn
    undisturbed: Outcome
    outcome: Outcome | DtrainError
    ending: str  # "ok", KILLED, or the name of the error's class
    seconds: float


class Crowd:
    def __init__(self, stack: ExitStack, bench: Bench, clients: int, chaos: bool, report: SoakReport) -> None:
        self._bench, self._chaos, self._report = bench, chaos, report
        self._prefix = f"soak-{uuid.uuid4().hex[:8]}-"  # of the names of its jobs and datasets
        self._undisturbed = self._take_each_turn_alone()
        self._turns_begun = list(range(clients))  # each client starts at another place in the list of turns
        self._faults = cycle(JOB_FAULTS)
        self._usual_seconds, self._longest_seconds = 1.0, 0.0
        self._own_faults = Counter[str]()
        self._clients: dict[int, ClientProcess] = {}
        stack.callback(self._close)
        self._start(range(clients))

    def _take_each_turn_alone(self) -> list[tuple[Turn, Outcome]]:
        workload, found = self._bench.workload, []
        for more_rounds in range(_MODELS):
            for kind, ranks in [("placed", None), ("direct", None), ("named", None), ("direct", 2)]:
                turn = Turn(kind, ranks and min(ranks, len(self._bench.meter.workers())), more_rounds, self._prefix)
                found.append((turn, outcome := workload.run(turn)))
            turn = Turn("predict", model=outcome.model)
            found.append((turn, workload.run(turn)))
        return found

    def _start(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._clients[number] = ClientProcess(self._bench.workload_file())
            self._clients[number].begin(None)
        for number in numbers:
            if isinstance(error := self._clients[number].outcome(), DtrainError):
                raise error

    def _close(self) -> None:
        for client in self._clients.values():
            client.close()
        with suppress(DtrainError):
            self._drop_datasets()

    def _drop_datasets(self) -> None:
        """Drop the named datasets of turns that were cut short."""
        for dataset in self._bench.observer.datasets():
            if dataset.name.startswith(self._prefix):
                self._bench.observer.drop_dataset(dataset.name)

    def run(self, index: int) -> Iteration:
        bench, count, began = self._bench, len(self._clients), time.perf_counter()
        stage = index % 3 if self._chaos else 0
        victims = range(index, index + min(max(count // 2, 1), len(JOB_FAULTS))) if stage == 1 else ()
        own_faults = {number % count: next(self._faults) for number in victims}
        # Each of a turn's jobs may have to find out for itself that a worker is frozen.
        excused_seconds = _MOST_JOBS_A_TURN * bench.observer.limits.stall_timeout * (stage == 2)
        with bench.fault(self._usual_seconds / 2) if stage == 2 else nullcontext(list[str]()) as cluster_faults:
            taken = self._take_turns(index, own_faults, excused_seconds)
        seconds = time.perf_counter() - began
        for each in taken:
            self._check(index, each, [*own_faults.values()], is_cluster_hit=bool(cluster_faults))
        for number in (each.client for each in taken if each.ending == KILLED):
            self._clients[number].close()
            self._start([number])
        if cluster_faults:
            bench.heal()
            self._drop_datasets()
        bench.check_nothing_left(index)
        fault = ", ".join([*own_faults.values(), *cluster_faults]) or None
        self._usual_seconds = self._usual_seconds if fault else seconds
        self._own_faults.update(own_faults.values())
        self._record(taken)
        endings = Counter(each.ending for each in taken)
        outcome = "ok" if endings.keys() == {"ok"} else ", ".join(f"{n} {name}" for name, n in endings.most_common())
        clients = {f"client {number}": usage_of(client.popen.pid) for number, client in self._clients.items()}
        metric, usages = self._undisturbed[0][1].metric, clients | bench.meter.take()
        del usages["client"]  # this process only watches
        return Iteration(index, median(each.seconds for each in taken), outcome, metric, fault, usages)

    def _take_turns(self, index: int, faults: dict[int, str], excused_seconds: float) -> list[_Taken]:
        """Keep every client busy until each has ended one turn. Those in `faults` have that fault in their first."""
        taken: list[_Taken] = []
        busy = {number: self._begin(number, faults.get(number)) for number in self._clients}
        unserved, killed, began = set(busy), set[int](), time.monotonic()
        slowest_alone = max(outcome.seconds for _, outcome in self._undisturbed)
        ended_at = began
        while busy:
            ready = wait([self._clients[number].line for number in busy], _POLL_SECONDS)
            for number in [number for number in busy if self._clients[number].line in ready]:
                (turn, undisturbed, turn_began), outcome = busy.pop(number), self._clients[number].outcome()
                ending = (
                    KILLED if number in killed else "ok" if isinstance(outcome, Outcome) else type(outcome).__name__
                )
                ended_at = time.monotonic()
                taken.append(_Taken(number, turn, undisturbed, outcome, ending, ended_at - turn_began))
                unserved.discard(number)
                if unserved and self._clients[number].popen.poll() is None:
                    busy[number] = self._begin(number, None)
            killed |= self._strike({turn.name: (n, turn.fault) for n, (turn, *_) in busy.items() if turn.fault})
            now, served = time.monotonic(), sum(each.ending == "ok" for each in taken)
            passed_over = unserved and endurance.is_passed_over(
                len(self._clients), served, now - began - excused_seconds
            )
            if passed_over or endurance.is_deadlocked(
                len(self._clients), slowest_alone, now - ended_at - excused_seconds
            ):
                turn = busy[number := min(unserved or busy)][0]
                raise FitStalled(
                    f"Client {number} starved in iteration {index}: its turn ({turn}) hadn't ended after "
                    f"{now - began:.0f} s, in which the others had finished {served}."
                )
        return taken

    def _begin(self, number: int, fault: str | None) -> tuple[Turn, Outcome, float]:
        turn, undisturbed = self._undisturbed[self._turns_begun[number] % len(self._undisturbed)]
        self._turns_begun[number] += 1
        if fault is not None:  # with one rank or several, but under no dataset's name, which would rightly stay
            turn = Turn("placed", turn.ranks, fault=fault)
        turn = replace(turn, name=f"{self._prefix}{number}-{self._turns_begun[number]}")
        self._clients[number].begin(turn)
        return turn, undisturbed, time.monotonic()

    def _strike(self, doomed: dict[str, tuple[int, str]]) -> set[int]:
        """Cancel each doomed job, or kill its client, once it is boosting. Returns the clients that were killed."""
        killed, cluster = set(), self._bench.observer.cluster
        doomed = {name: target for name, target in doomed.items() if target[1] in (CANCEL, KILL_CLIENT)}
        for job in jobs.listed(cluster) if doomed else ():
            if job.status == "running" and job.name in doomed and job.round:
                number, fault = doomed[job.name]
                if fault == CANCEL:
                    jobs.cancel(cluster, job.id)
                else:
                    self._clients[number].popen.kill()
                    killed.add(number)
        return killed

    def _check(self, index: int, taken: _Taken, own_faults: list[str], *, is_cluster_hit: bool) -> None:
        turn, outcome = taken.turn, taken.outcome
        who = f"In iteration {index}, the turn of client {taken.client} ({turn})"
        expected = JOB_FAULTS[turn.fault][1] if turn.fault else "ok"
        has_died = taken.ending != KILLED and self._clients[taken.client].popen.poll() is not None
        if isinstance(outcome, LeakDetected):
            raise outcome
        if taken.ending != expected and (has_died or not is_cluster_hit):
            beside = f" The only faults were those of single jobs: {', '.join(own_faults)}." * bool(own_faults)
            cause = f"\n{outcome}" * isinstance(outcome, DtrainError)
            raise TrainingFailed(f"{who} ended as {taken.ending} rather than {expected}.{beside}{cause}")
        may_differ = is_cluster_hit and not self._bench.workload.is_repeatable
        if isinstance(outcome, Outcome) and not may_differ and not outcome.agrees_with(taken.undisturbed):
            raise TrainingFailed(f"{who} gave other scores than it did alone, on the same data.")

    def _record(self, taken: list[_Taken]) -> None:
        report = self._report
        report.metric = self._undisturbed[0][1].metric_name
        report.turns = dict(Counter(report.turns) + Counter(each.ending for each in taken))
        self._longest_seconds = max(self._longest_seconds, *(each.seconds for each in taken))
        faults = ", ".join(f"{count} {name}" for name, count in self._own_faults.items())
        checks = {
            "Models": f"All {report.turns.get('ok', 0):,} turns that finished gave the scores that they gave alone.",
            "Neighbours": faults and f"No job's own fault ended another job ({faults}).",
            "Starvation": f"None of {counted(report.clients, 'client')} starved: "
            f"the longest turn took {self._longest_seconds:.1f} s.",
            "Leftovers": "No task, session or shard was left after any iteration." * bool(self._bench.own),
        }
        report.checks = {name: text for name, text in checks.items() if text}
