"""Telling which workers share a machine, and opening a file that one of the others has open."""

import hashlib
import os
import uuid
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import psutil


def identity() -> str:
    """Return a text that is equal for one user's processes with the same kernel, container, cgroup and cores."""
    try:
        facts = [Path(path).read_text() for path in ("/proc/sys/kernel/random/boot_id", "/proc/self/cgroup")]
        facts += [str((Path("/proc/self/ns/pid").readlink(), os.getuid(), psutil.Process().cpu_affinity()))]
    except OSError:  # only Linux can tell, so elsewhere each worker counts as a machine
        return uuid.uuid4().hex
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class OpenFile:
    """Where another process of this machine finds a file that is open here, even one with no name."""

    path: str
    status: os.stat_result

    @classmethod
    def of(cls, descriptor: int) -> "OpenFile":
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor))

    def open(self) -> FileIO:
        """Open the file for reading. Raises `OSError` if that isn't allowed, or its owner has since closed it."""
        file = FileIO(self.path)
        if not os.path.samestat(os.fstat(file.fileno()), self.status):
            file.close()
            raise FileNotFoundError(self.path)
        return file
