import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtrain import InputError, Limits
from dtrain.policy import endurance
from dtrain.policy.leak import trend
from dtrain.report.facts import Iteration, Usage
from dtrain.system.cgroup import host_bytes


@given(st.integers(30, 1500), st.integers(0, 99))
def test_slope_shows_through_noise_and_spikes(points, seed):
    rng = np.random.default_rng(seed)
    found = trend(5 * np.arange(points) + rng.normal(0, 3, points) + 1e6 * (rng.random(points) < 0.04))
    assert found.steady and found.growth_per_fit == pytest.approx(5, rel=0.1)


@given(st.integers(10, 300), st.floats(0, 1))
def test_one_step_up_is_no_trend(points, where):
    assert not trend(100.0 * (np.arange(points) > where * points)).steady


def iterations(seconds=lambda n: 1, **growing):
    def usage(n):
        level = {"pid": 1, "rss_bytes": 10**8, "threads": 9, "descriptors": 9}
        return Usage(**{name: value + int(growing.get(name, 0) * n) for name, value in level.items()})

    return [Iteration(n, seconds(n), "ok", 0, None, {"worker": usage(n)}) for n in range(100)]


def test_soak_verdicts():
    def leaks(**growing):
        return endurance.growth(iterations(**growing), 100 << 10)[0].leaks

    assert leaks() == leaks(rss_bytes=90 << 10) == leaks(rss_bytes=1 << 20, pid=0.2) == []
    assert leaks(rss_bytes=1 << 20, descriptors=1) == ["1.00 MiB a fit", "1.00 descriptors a fit"]
    assert endurance.slowdown(iterations()) is endurance.slowdown(iterations(lambda n: 1 + (n > 70))) is None
    assert "slowed down" in endurance.slowdown(iterations(lambda n: 1 + n / 30))


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::/slurm/job/step", "", "memory.max"), ("4:cpu,memory:/slurm/job/step", "memory", "memory.limit_in_bytes")],
)
def test_limit_of_an_enclosing_cgroup(tmp_path, line, folder, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"9:pids:/other\n{line}\n")
    (step := tmp_path / "sys/fs/cgroup" / folder / "slurm/job/step").mkdir(parents=True)
    (step / name).write_text("max\n")
    (step.parent / name).write_text("123456\n")
    assert host_bytes(str(tmp_path)) == 123456


def test_limits_take_text():
    assert Limits("5m", "90", "4GiB") == Limits(300, 90, 4 << 30)
    for bad in ({"memory": "lots"}, {"memory": "1e999"}, {"timeout": -1}, {"stall_timeout": None}):
        with pytest.raises(InputError, match=next(iter(bad))):
            Limits(**bad)
