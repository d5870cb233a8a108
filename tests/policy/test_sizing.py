"""How many ranks a fit gets, and which jobs run side by side."""

from dataclasses import fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtrain.net.messages import Share, WorkerInfo
from dtrain.policy import admission, sizing
from dtrain.policy.admission import Claim
from dtrain.policy.estimate import Load
from dtrain.policy.teams import Team

GIB = 1 << 30
BLANK = WorkerInfo(**dict.fromkeys(field.name for field in fields(WorkerInfo)))


class Worker:
    def __init__(self, name, machine, threads=2, gib=8, load=0, used_bytes=0, reserved_share=0):
        sizes = {"threads": threads, "budget_bytes": gib * GIB, "cores": 16, "host_bytes": 64 * GIB}
        sizes |= {"reserved_share": reserved_share}
        self.info = replace(BLANK, name=name, address=name, machine=machine, load=load, used_bytes=used_bytes, **sizes)


def cluster(machines, each=1, **sizes):
    return [Worker(f"{m}.{n}", m, **sizes) for m in range(machines) for n in range(each)]


def work(rows, rounds=200, depth=8):
    return sizing.Work(Load(rows, 20, 1, 1, 20 * 256, 256, min(2**depth, rows // 16 + 1)), rounds)


@pytest.mark.parametrize(
    ("workers", "fit", "teams", "reason"),
    [
        (cluster(1, 6), work(260_000), [6], "share one machine"),
        (cluster(1, 6), work(500, rounds=2), [1], "too small"),
        (cluster(4, 2), work(260_000), [2], "talking"),
        (cluster(4, 2), work(50_000_000), [2, 2, 2, 2], "slower"),
        (cluster(4, threads=64, gib=1), work(8_000_000), [1, 1], "memory"),
    ],
)
def test_fewest_ranks_that_serve(workers, fit, teams, reason):
    chosen = sizing.choose(workers, fit, 99)
    assert [len(team.members) for team in chosen.teams] == teams and reason in chosen.reason


def test_merged_rank_has_no_more_than_the_machine():
    info = Team(cluster(1, 12)).info
    assert (info.threads, info.budget_bytes) == (16, 64 * GIB)


machines = st.lists(st.tuples(st.integers(1, 3), st.sampled_from([1, 4]), st.sampled_from([1, 8])), min_size=1)


@given(machines, st.sampled_from([100, 10**5, 10**7, 10**9]), st.sampled_from([2, 500]), st.randoms())
def test_load_never_changes_the_ranks_that_decide_the_model(machines, rows, rounds, random):
    def sizes(busy):
        workers = [
            Worker(f"{m}.{n}", m, threads, gib, busy * random.randrange(3), busy * random.randrange(GIB))
            for m, (count, threads, gib) in enumerate(machines)
            for n in range(count)
        ]
        random.shuffle(workers)
        teams = sizing.choose(workers, work(rows, rounds), 99).teams
        return [(team.info.threads, team.info.budget_bytes) for team in teams] if len(teams) > 1 else "one rank"

    assert sizes(busy=True) == sizes(busy=False)


def test_one_rank_goes_to_the_least_busy_machine():
    workers = [Worker("busy", 0, load=2), Worker("free", 1)]
    assert sizing.choose(workers, work(100_000), 99).teams[0].host is workers[1]


@pytest.mark.parametrize(("peak", "parts", "borrowed"), [(8 * GIB, [5 * GIB] * 2, 5), (15 * GIB, [None] * 2, 8)])
def test_members_lend_what_the_rank_needs(peak, parts, borrowed):
    shares = list(Team(cluster(1, 2)).shares(peak, Share(0, threads=4)).values())
    assert shares == [Share(parts[0], 4, borrowed * GIB), Share(parts[1])]


def test_big_job_is_passed_only_while_an_older_one_runs():
    old, big, small = Claim(True, 50), Claim(False, 80), Claim(False, 10)
    assert admission.to_admit([old, big, small], 100) == [2]
    assert admission.to_admit([big, replace(old, need_bytes=30), small], 100) == []
    assert admission.to_admit([big, replace(small, is_granted=True), small, small], 100) == [0, 2]


@given(st.lists(st.none() | st.integers(0, 150), min_size=1, max_size=12), st.randoms())
def test_every_job_runs_and_those_side_by_side_fit(needs, random):
    queue = [Claim(False, need, 0) for need in needs]
    while queue:
        for place in admission.to_admit(queue, 100):
            queue[place] = replace(queue[place], is_granted=True)
        running = [claim for claim in queue if claim.is_granted]
        assert queue[0].is_granted or len(running) < len(queue)
        assert len(running) == 1 or sum(claim.need_bytes for claim in running) <= 100
        caps = admission.caps(running, 100)
        assert sum(caps) <= 100 and all(cap >= min(c.held_bytes, 100) for c, cap in zip(running, caps, strict=True))
        queue.remove(random.choice(running))


@pytest.mark.parametrize(("rows", "rounds"), [(500, 2), (260_000, 200)])
def test_fit_avoids_workers_on_which_it_would_wait(rows, rounds):
    workers = [*cluster(1, 2, reserved_share=0.99), *(Worker(name, 1, load=3, reserved_share=0.5) for name in "ab")]
    assert sizing.choose(workers, work(rows, rounds), 99).teams[0].host.info.name == "a"


def test_merged_ranks_together_set_aside_no_more_than_their_machine_has():
    shares = Team(cluster(1, 4, gib=64)).shares(32 * GIB, Share(0, 1))
    assert all(share.memory_bytes > 32 * GIB for share in shares.values())


@pytest.mark.parametrize("machine", [0, 1])
@pytest.mark.parametrize(("rows", "host"), [(60_000, "slow"), (20_000_000, "fast")])
def test_only_a_short_fit_takes_a_slower_worker_rather_than_wait(machine, rows, host):
    workers = [Worker("fast", 0, threads=15, load=1, reserved_share=1), Worker("slow", machine, threads=1)]
    assert sizing.choose(workers, work(rows), 1).teams[0].host.info.name == host
