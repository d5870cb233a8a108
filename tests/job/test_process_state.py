"""dtrain leaves alone what the whole process shares, even for a moment, and its private clusters leave nothing."""

import gc
import logging
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from xml.etree import ElementTree

import dask
import dask.dataframe as dd
import distributed
import matplotlib
import numpy as np
import pandas as pd
import psutil

import dtrain
from dtrain.cluster import private
from dtrain.report import plots
from dtrain.report.svg import svg_text

FRAME = pd.DataFrame({"a": np.arange(100.0), "y": np.arange(100) % 2})


def settings():
    logger = logging.getLogger("distributed")
    return deepcopy(dask.config.config), dict(os.environ), [logger.level, *(h.level for h in logger.handlers)]


def test_fits_from_threads_set_nothing_that_the_process_shares(monkeypatch):
    def fit(_):
        d = dd.from_pandas(FRAME, npartitions=3).sort_values("a")
        return dtrain.DaskXGBClassifier(n_estimators=1).fit(d[["a"]], d.y).report_.status

    def watched(enter):
        def spy(*arguments, **options):
            if sys._getframe(1).f_globals["__name__"].startswith("dtrain"):
                callers.append(sys._getframe(1).f_code.co_name)
            return enter(*arguments, **options)

        return spy

    fit(0)
    callers, before = [], settings()
    monkeypatch.setattr(dask.config.set, "__init__", watched(dask.config.set.__init__))
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", watched(warnings.catch_warnings.__enter__))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fit, range(3))) == ["ok"] * 3
    assert callers == [] and settings() == before


def test_a_private_cluster_is_quiet_and_hides_none_of_the_users_logs(monkeypatch):
    logger, seen = logging.getLogger("distributed"), []
    handler = logging.Handler()
    handler.emit = lambda record: seen.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    with ExitStack() as stack:
        private.start(stack, 1, on_gpu=False)
        logging.getLogger("distributed.worker").warning("the user's own")
    assert seen == ["the user's own"] and handler.filters == []


def test_private_clusters_in_a_row_leave_nothing():
    def counts():
        gc.collect()
        workers = sum(type(thing).__name__ == "_Worker" for thing in gc.get_objects())
        return np.array([threading.active_count(), psutil.Process().num_fds(), workers])

    def use(clusters):
        for _ in range(clusters):
            with dtrain.Trainer() as trainer:
                trainer.place(FRAME, "y")
                assert isinstance(trainer.client, distributed.Client)

    use(2)
    before = counts()
    use(8)
    deadline = time.monotonic() + 5
    while (gained := counts() - before).max() > 1 and time.monotonic() < deadline:
        time.sleep(0.2)
    assert gained.max() <= 1, f"threads, descriptors and workers gained: {gained}"


def test_a_script_that_never_closes_its_trainer_ends_quietly():
    script = "import numpy, dtrain; trainer = dtrain.Trainer(); data = trainer.place(numpy.eye(4), [0, 1, 0, 1])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_charts_keep_any_text_without_matplotlibs_settings():
    name, seen = "$\\bad$ <名前>", []

    def chart(axes):
        seen.append(dict(matplotlib.rcParams.items()) == before)
        axes.plot([0, 1], label=name)

    before = dict(matplotlib.rcParams.items())
    with warnings.catch_warnings(action="error"):
        image = ElementTree.fromstring(svg_text(plots._drawn([chart])))
    assert seen == [True] and name in [text.text for text in image.findall(".//{*}text")]
