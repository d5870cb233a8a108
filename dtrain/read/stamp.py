"""Noticing that a file has changed since it was listed."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fsspec.implementations.local import LocalFileSystem

# What the file systems of fsspec call the facts that change with a file's content.
_CONTENT_TAGS = ("ETag", "etag", "generation")
_TIMES_AND_INODE = ("mtime", "created", "ino", "LastModified", "last_modified", "updated", "modificationTime")


@dataclass(frozen=True)
class Stamp:
    system: Any  # an fsspec file system
    path: str
    facts: Mapping[str, Any]
    host: str

    @classmethod
    def of(cls, system: Any, path: str) -> Stamp:
        info = system.info(path)
        keys = [key for key in _CONTENT_TAGS if key in info] or _TIMES_AND_INODE
        return cls(system, path, {key: info[key] for key in ("size", *keys) if key in info}, socket.gethostname())

    def for_this_host(self) -> Stamp:
        """Allow for a host that has its own copy of a local file, which shares only its size with the listed one."""
        if self.host == socket.gethostname() or not isinstance(self.system, LocalFileSystem):
            return self
        here = Stamp.of(self.system, self.path)
        return replace(here, facts={**here.facts, "size": self.facts["size"]})

    def change(self) -> str | None:
        """Say how the file has changed, or return None if it hasn't."""
        self.system.invalidate_cache(self.path)
        try:
            now = self.system.info(self.path)
        except FileNotFoundError:
            return "it is gone"
        before, after = self.facts.get("size"), now.get("size")
        if before and after is not None and before != after:
            return f"it had {before:,} bytes, and now has {after:,}"
        same = all(now.get(key, value) == value for key, value in self.facts.items())
        return None if same else "it has been written to or replaced"
