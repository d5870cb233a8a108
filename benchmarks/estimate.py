"""The memory estimate beside a new rank's real peak."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from scipy import sparse

import dtrain
from benchmarks.measure import MIB, Bench
from dtrain.soaking.iteration import higgs_shaped


def _cases() -> Iterator[tuple[str, Any, Any, dict[str, Any], dict[str, Any]]]:
    rng = np.random.default_rng(0)
    X, y = higgs_shaped(2_000_000)
    yield "10k rows", X[:10_000], y[:10_000], {}, {}
    yield "2M rows", X, y, {}, {}
    yield "2M rows, 1,024 bins", X, y, {"max_bin": 1024}, {}
    yield "2M rows, a tenth missing", X.mask(rng.random(X.shape) < 0.1), y, {}, {}
    yield "2M rows, 1M to evaluate", X, y, {}, {"eval_set": [(X[:1_000_000], y[:1_000_000])]}
    X, y = X[:500_000], y[:500_000]
    yield "500k rows, 20 classes", X, pd.qcut(X.x0, 20, labels=False), {}, {}
    yield "500k rows, approx", X, y, {"tree_method": "approx"}, {}
    yield "500k rows, depth 14", X, y, {"max_depth": 14}, {}
    yield "20k rows, 2,000 columns", rng.random((20_000, 2000), np.float32), y[:20_000], {}, {}
    yield "200k sparse rows", sparse.random(200_000, 5000, 0.004, "csr", np.float32, rng), y[:200_000], {}, {}


def run(bench: Bench) -> None:
    for name, X, y, params, options in _cases():
        if bench.wants(name):
            with dtrain.Trainer() as trainer:
                peak = []

                def note_peak(done: dtrain.Round, peak: list[int] = peak) -> None:
                    status = Path(f"/proc/{psutil.Process().children()[0].pid}/status").read_text()
                    peak.append(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) << 10)

                model = dtrain.DaskXGBClassifier(n_estimators=3, **params)
                estimate = trainer.fit(model, X, y, on_round=note_peak, **options).report_.workers[0].estimate_bytes
            print(f"{name:28} peak {peak[-1] // MIB:5} MiB, estimate {estimate // MIB:5} ({estimate / peak[-1]:.2f}x)")
