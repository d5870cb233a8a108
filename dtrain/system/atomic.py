"""Output files that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dtrain.errors import InputError


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Refuse a destination before any work is spent on it."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Can't write {path}: it isn't a regular file.")
    if not target.parent.is_dir():
        raise InputError(f"Can't write {path}: the folder {target.parent} doesn't exist.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Can't write {path}: no permission to write in {target.parent}.")
    return target


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` only if the block succeeds."""
    target = check_writable(path)
    draft = target.with_name(f".{uuid.uuid4().hex[:8]}-{target.name}")
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)
