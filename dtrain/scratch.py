"""Folders for XGBoost's on-disk matrices, whose files have names and so could outlive their rank."""

import fcntl
import os
import shutil
import socket
import uuid
from contextlib import suppress
from pathlib import Path

# With the host, since a lock may not be seen from another host that shares the disk.
_PREFIX = f"dtrain-cache-{socket.gethostname()}-"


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
