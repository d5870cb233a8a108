import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask
import psutil

from dtrain.worker.outcomes import MOST_OUTCOMES, Outcomes


def test_the_oldest_go_first_and_each_loss_has_its_reason():
    def add(job_id, size_bytes):
        with tempfile.TemporaryFile() as file:
            file.truncate(size_bytes)
            outcomes.add(job_id, os.dup(file.fileno()), is_awaited=True)

    now, descriptors = 0, psutil.Process().num_fds()
    with ThreadPoolExecutor(1) as disk, dask.config.set({"dtrain.results-size": 1000}):
        outcomes = Outcomes(disk, SimpleNamespace(now=lambda: now))
        for job_id, size_bytes in {"old": 400, "newer": 400, "huge": 1001, "newest": 400}.items():
            add(job_id, size_bytes)
        assert list(outcomes.kept) == ["newer", "newest"]
        for number in range(MOST_OUTCOMES - 1):
            add(str(number), 1)
        now = 24 * 3600 - 1
        outcomes.expire()
        assert len(outcomes.kept) == MOST_OUTCOMES and "newer" not in outcomes.kept
        now += 1
        outcomes.expire()
    assert not outcomes.kept and psutil.Process().num_fds() <= descriptors
    for job_id, words in {"old": "made way", "huge": "it took", "newest": "expired after 24hr"}.items():
        assert words in outcomes.why_gone(job_id)
    assert outcomes.why_gone("unknown") is None
