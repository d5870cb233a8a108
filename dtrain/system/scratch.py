"""A worker's scratch disk, and the folders there for XGBoost's on-disk matrices, which could outlive their rank."""

import fcntl
import os
import shutil
import socket
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

# The name includes the host, since a lock may not be seen from another host that shares the disk.
_PREFIX = f"dtrain-cache-{socket.gethostname()}-"
_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "cifs", "smb", "ceph", "glusterfs", "panfs", "wekafs", "sshfs")


def unfit(directory: str) -> str | None:
    """Return why a directory is a poor place for shards, or None if it isn't."""
    path = Path(directory).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if kind in ("tmpfs", "ramfs"):
        return f"is in RAM ({kind})"
    return f"is on a network file system ({kind})" if kind.removeprefix("fuse.").startswith(_NETWORK) else None


def new_name(worker_directory: str) -> Path:
    return Path(worker_directory, f"{_PREFIX}{uuid.uuid4().hex}")


def claim(folder: Path) -> None:
    """Make the folder, locked for as long as this process lives."""
    if not folder.exists():
        (draft := folder.with_name(f".{folder.name}")).mkdir(mode=0o700)
        fcntl.flock(os.open(draft, os.O_RDONLY), fcntl.LOCK_SH)
        draft.rename(folder)


def sweep(worker_directory: str) -> None:
    """Remove the folders of dead ranks, those of neighbouring workers included."""
    for folder in Path(worker_directory).parent.glob(f"*/{_PREFIX}{'?' * 32}"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)
