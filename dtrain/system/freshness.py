"""Telling whether the code that a rank has imported is still the code that its worker has."""

import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypeAlias

Stamp: TypeAlias = tuple[str, int, int]  # a module's file, the time of its last change, and its size


def stamps(modules: Iterable[str]) -> dict[str, Stamp]:
    """Describe the files that these imported modules came from."""
    origins = {name: getattr(sys.modules[name], "__spec__", None) for name in modules}
    return {
        name: _stamp(spec.origin) for name, spec in origins.items() if spec and spec.has_location and spec.name == name
    }


def is_stale(imported: Mapping[str, Stamp]) -> bool:
    """Whether any of these files has changed, or is now hidden by another of its name on this process's path."""
    for name, stamp in imported.items():
        first = None if "." in name else PathFinder.find_spec(name)
        if _stamp(first.origin if first and first.origin else stamp[0]) != stamp:
            return True
    return False


def _stamp(origin: str) -> Stamp:
    """Describe a module's file. A module inside a ZIP goes by the archive, and a deleted one by its folder."""
    path = Path(origin).absolute()
    status = next(each for each in (path, *path.parents) if each.exists()).stat()
    return str(path), status.st_ctime_ns, status.st_size
