"""Whatever a user passes as data, as something that can be placed or scored."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask

from dtrain.read.collections import Partitions, open_collections
from dtrain.read.encode import Source
from dtrain.read.files import Files, FileSource
from dtrain.read.tables import Tables


@dataclass(frozen=True)
class WorkerFiles:
    """Files that the workers list and read themselves."""

    options: Files
    roles: Mapping[str, Any]


Input: TypeAlias = Source | Partitions | WorkerFiles


def open_input(features: Any, roles: Mapping[str, Any], name: str = "X") -> Input:
    """Check what can be checked at once. `roles` holds a column or a column's name for the label and so on."""
    roles = {role: value for role, value in roles.items() if value is not None}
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
