"""Whatever a user passes as data, as something that can be placed or scored."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import dask

from dtrain.read.collections import Partitions, StreamedCollections, open_collections
from dtrain.read.encode import Stream
from dtrain.read.files import Files, FileSource
from dtrain.read.secrets import without_secrets
from dtrain.read.tables import Tables

_NAMED_PATHS = 3


@dataclass
class WorkerFiles:
    """Files that the workers list and read themselves."""

    options: Files
    roles: Mapping[str, Any]
    missing: float | None = None  # a value that is to be stored as NaN


OnWorkers: TypeAlias = Partitions | WorkerFiles  # rows that Dask tasks compute or read
Source: TypeAlias = Stream | OnWorkers  # features and their roles, aligned


def roles_of(
    y: Any = None,
    sample_weight: Any = None,
    base_margin: Any = None,
    qid: Any = None,
    label_lower_bound: Any = None,
    label_upper_bound: Any = None,
) -> dict[str, Any]:
    """Return those of `fit`'s columns that were given, by the role that each plays in a batch."""
    roles = {"label": y, "weight": sample_weight, "margin": base_margin, "group": qid}
    roles |= {"lower": label_lower_bound, "upper": label_upper_bound}
    return {role: value for role, value in roles.items() if value is not None}


def open_source(features: Any, roles: Mapping[str, Any], name: str = "X", missing: float | None = None) -> Source:
    """Check what can be checked at once. `roles` holds a column or a column's name for the label and so on."""
    source = _open(features, {role: value for role, value in roles.items() if value is not None}, name)
    source.missing = missing
    return source


def _open(features: Any, roles: Mapping[str, Any], name: str) -> Source:
    listed = features if isinstance(features, list | tuple) and features else [features]
    if all(isinstance(item, str | os.PathLike) for item in listed):
        features = Files(listed)
    if isinstance(features, Files):
        if features.on_workers:
            return WorkerFiles(features, roles)
        source = FileSource(features, roles)
        source.check()
        return source
    if any(dask.is_dask_collection(value) for value in [features, *roles.values()]):
        return open_collections(features, roles, name)
    return Tables(features, roles, name)


def describe(source: Source) -> str:
    """Say where the rows come from, in words that others may see."""
    if not isinstance(source, FileSource | WorkerFiles):
        return "Dask collections" if isinstance(source, Partitions | StreamedCollections) else "a table in memory"
    paths = source.options.paths
    assert isinstance(paths, tuple)
    shown = [str(path if "://" in str(path) else Path(path).expanduser().absolute()) for path in paths[:_NAMED_PATHS]]
    return ", ".join(map(without_secrets, shown)) + f", and {len(paths) - len(shown):,} more" * (
        len(paths) > len(shown)
    )
