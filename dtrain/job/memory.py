"""Deciding, before a matrix is built, whether a fit goes in memory, goes on disk or is refused."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from dask.utils import format_bytes

from dtrain.core.profile import Profile
from dtrain.core.schema import Schema
from dtrain.core.spec import OLD_XGBOOST, Recipe
from dtrain.job.link import Link
from dtrain.policy import explain
from dtrain.policy.estimate import Estimate, Load, estimate


def room_bytes(link: Link) -> int:
    return link.info.room_bytes


def refuse_early(shares: Mapping[Link, float], rows: int) -> None:
    """From the number of rows alone, so before or while they are sent."""
    for link, share in shares.items():
        least = estimate(Load(int(rows * share), 0, 0, 1, 0, 0, 0)).least_bytes
        if least > room_bytes(link) and least > room_bytes(max(shares, key=room_bytes)):
            raise explain.cannot_fit(link.info, int(rows * share), least)


def estimate_for(recipe: Recipe, schema: Schema, profile: Profile, rows: int, eval_rows: int) -> Estimate:
    features, params = len(schema.features), recipe.params
    density = min(profile.cells / (profile.rows * len(schema.columns)), 1)
    sizes = [len(known.names) for known in schema.categories.values()]
    bins = sum(sizes) + (features - len(sizes)) * min(recipe.max_bin, max(int(profile.rows * density), 1))
    depth, leaves = int(params.get("max_depth", 6)) or 30, int(params.get("max_leaves", 0)) or np.inf
    # A tree seldom has more nodes than a small share of its rows, whatever its depth.
    nodes = min(2**depth, 2 * leaves, profile.rows // 16 + 1, int(params.get("max_cached_hist_node", 1 << 16)))
    outputs = int(params.get("num_class", profile.roles.get("label", 1)))
    widest = max([min(recipe.max_bin, profile.rows), *sizes])
    heavy = bool(sizes) or OLD_XGBOOST
    return estimate(Load(rows, features, density, outputs, bins, widest, int(nodes), eval_rows, recipe.binned, heavy))


def page_cells(link: Link, rows: int, profile: Profile) -> int:
    """Of a matrix on disk. Each page costs memory while boosting, and each cell of one while it is built."""
    return max(min(rows * profile.cells // profile.rows // 48, room_bytes(link) // 64, 1 << 27), 1)


def advice(recipe: Recipe, needs: Estimate) -> str:
    """Name the setting that most of a failed fit's memory went to."""
    if needs.histogram_bytes < max(needs.matrix_bytes, 32 << 20):
        return ""
    return (
        f"Trees of max_depth {recipe.params.get('max_depth', 6)} on this many features can cache "
        f"{format_bytes(needs.histogram_bytes)} of histograms. Lower max_depth, max_bin or max_cached_hist_node.\n"
    )
