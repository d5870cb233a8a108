"""Deciding, before a matrix is built, whether a fit goes in memory, goes on disk or is refused."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from dask.utils import format_bytes

from dtrain.core.profile import MANY_CLASSES, QUANTITY_ADVICE, Profile
from dtrain.core.schema import Schema
from dtrain.core.spec import OLD_XGBOOST, FitSpec
from dtrain.net.messages import WorkerInfo
from dtrain.policy import wording
from dtrain.policy.balance import W
from dtrain.policy.estimate import Estimate, Load, estimate


def refuse_early(shares: Mapping[W, float], rows: int) -> None:
    """Raise if this many rows certainly can't fit, which can be known before or while they are sent."""
    most_bytes = max(worker.info.room_bytes for worker in shares)
    for worker, share in shares.items():
        if (least := estimate(Load(int(rows * share), 0, 0, 1, 0, 0, 0)).least_bytes) > most_bytes:
            raise wording.cannot_fit(worker.info, int(rows * share), least)


def goes_on_disk(spec: FitSpec, worker: WorkerInfo, needs: Estimate) -> bool:
    """Return whether a worker's matrix must lie on disk. If it is a small part of the need, that would only be slow."""
    is_tight = needs.peak_bytes >= worker.room_bytes and needs.matrix_bytes >= 0.1 * worker.room_bytes
    return is_tight and spec.binned and not spec.on_gpu


def load_for(spec: FitSpec, schema: Schema, profile: Profile, rows: int, eval_rows: int) -> Load:
    """Describe the work of a rank that has so many of a fit's rows."""
    features, params = len(schema.features), spec.params
    density = min(profile.cells / (profile.rows * len(schema.columns)), 1)
    sizes = [len(known.names) for known in schema.categories.values()]
    bins = sum(sizes) + (features - len(sizes)) * min(spec.max_bin, max(int(profile.rows * density), 1))
    depth, leaves = int(params.get("max_depth", 6)) or 30, int(params.get("max_leaves", 0)) or np.inf
    # A tree seldom has more nodes than a small share of its rows, whatever its depth.
    nodes = min(2**depth, 2 * leaves, profile.rows // 16 + 1, int(params.get("max_cached_hist_node", 1 << 16)))
    outputs = int(params.get("num_class", profile.roles.get("label", 1)))
    widest = max([min(spec.max_bin, profile.rows), *sizes])
    loads_pandas = bool(sizes) or OLD_XGBOOST
    return Load(rows, features, density, outputs, bins, widest, int(nodes), eval_rows, spec.binned, loads_pandas)


def page_cells(worker: WorkerInfo, rows: int, profile: Profile) -> int:
    """Return how many cells go in one page of an on-disk matrix.

    Each page costs memory while boosting, and each cell of one while it is built.
    """
    return max(min(rows * profile.cells // profile.rows // 48, worker.room_bytes // 64, 1 << 27), 1)


def advice(spec: FitSpec, needs: Estimate) -> str:
    """Return advice on what to change, if classes or histograms took most of a failed fit's memory."""
    if (classes := int(spec.params.get("num_class", 0))) > MANY_CLASSES:
        return f"Every row needs memory for each of the {classes:,} classes. {QUANTITY_ADVICE}\n"
    if needs.histogram_bytes < max(needs.matrix_bytes, 32 << 20):
        return ""
    return (
        f"Trees of max_depth {spec.params.get('max_depth', 6)} on this many features can cache "
        f"{format_bytes(needs.histogram_bytes)} of histograms. Lower max_depth, max_bin or max_cached_hist_node.\n"
    )
