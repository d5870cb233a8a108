from dataclasses import replace

import pytest

import dtrain
from dtrain.net.messages import Failure, Pulse, RankActivity, Sample, SchedulerSample
from dtrain.policy.watchdog import Observation, Watched, judge
from dtrain.policy.wording import Moment

LIMITS = dtrain.Limits(stall_timeout=60, timeout="1h")


def worker(name, idle=0, unresponsive=False, in_callback=0, heard_at=1000, failure=None, failed_at=1000):
    pulse = Pulse(0, 7, "the callback C" if in_callback else None, in_callback)
    sample = Sample(1, 1, 999, RankActivity(idle, unresponsive, pulse))
    return Watched(name, name, heard_at, None, sample, failure and Failure(failure, "because"), failed_at)


def verdict(*workers, **changes):
    scheduler = SchedulerSample(10, 100, {}, {"fat": 5})
    seen = Observation(1000, 1000, Moment("boost", 7), workers, scheduler, 1000, False, moved_at=0)
    error = judge(replace(seen, **changes), LIMITS)
    return error and f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("workers", "changes", "expected"),
    [
        ([worker("a"), worker("b", idle=900)], {}, None),
        ([worker("a", idle=900)], {"moved_at": 990}, None),
        ([worker("a", in_callback=599)], {}, None),
        ([worker("a", idle=59, unresponsive=True)], {}, None),
        ([worker("a", in_callback=601)], {}, "FitStalled: Worker a"),
        ([worker("a", idle=99), worker("b", idle=61, in_callback=61)], {}, "FitStalled: Worker b"),
        ([worker("a"), worker("b", idle=61, unresponsive=True)], {}, "FitStalled: Worker b"),
        ([worker("a", idle=99), worker("b", heard_at=939)], {}, "FitStalled: Worker b"),
        ([worker("a", idle=61), worker("b", idle=61)], {}, "FitStalled: Nothing moved"),
        ([worker("a")], {"elapsed_seconds": 3601}, "FitTimeout"),
        ([worker("a", heard_at=0)], {"scheduler_heard_at": 0}, "ClusterUnavailable"),
        ([worker("a", failure="lost", failed_at=0)], {"scheduler_lost": True}, "ClusterUnavailable"),
        ([worker("a")], {"scheduler": SchedulerSample(81, 100, {}, {})}, "LeakDetected"),
        ([worker("a", failure="peer", failed_at=999.5)], {}, None),
        ([worker("a", failure="peer", failed_at=998)], {}, "TrainingFailed: Worker a couldn't talk"),
        ([worker("a", failure="peer", failed_at=998), worker("b", failure="lost")], {}, None),
        (
            [worker("a", failure="peer", failed_at=998), worker("b", failure="lost", failed_at=999)],
            {},
            "WorkerLost: Worker b",
        ),
        (
            [worker("a", failure="raised"), worker("b", failure="crashed", failed_at=999)],
            {},
            "TrainingFailed: The rank on worker b",
        ),
        ([worker("fat", failure="lost")], {}, "OutOfMemory"),
    ],
)
def test_verdict(workers, changes, expected):
    found = verdict(*workers, **changes)
    assert found is None if expected is None else found.startswith(expected)
