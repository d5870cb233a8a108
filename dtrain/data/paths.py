"""Paths, globs, folders and URLs as a list of files that can be opened."""

from __future__ import annotations

import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from dask.utils import natural_sort_key

from dtrain.errors import InputError, listing

_DATA_SUFFIXES = {".csv", ".tsv", ".tab", ".parquet", ".parq", ".pq", ".libsvm", ".svm", ".part"}
_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


@dataclass(frozen=True)
class File:
    system: Any  # an fsspec file system
    path: str
    name: str  # for messages
    size: int
    partitions: Mapping[str, str] = field(default_factory=dict)  # from folders named key=value

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], Callable[[], float]]]:
        """The bytes, uncompressed, and a function that gives the share of the file read."""
        suffix = PurePosixPath(self.path).suffix.lower()
        with self.system.open(self.path, "rb") as raw:
            stream = lzma.LZMAFile(raw) if suffix == ".xz" else raw  # noqa: SIM115
            if suffix in _ARROW_CODECS:
                stream = pa.CompressedInputStream(raw, _ARROW_CODECS[suffix])
            yield stream, lambda: 1.0 if raw.closed else min(raw.tell() / max(self.size, 1), 1.0)

    def head(self, size: int) -> bytes:
        with self.open() as (stream, _):
            return stream.read(size)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Put the file's name to whatever goes wrong in reading it."""
        try:
            yield
        except (OSError, EOFError, UnicodeError, pa.ArrowException, lzma.LZMAError, zlib.error) as error:
            if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
                raise InputError(
                    f"{self.name} isn't text in the expected encoding. If it isn't UTF-8, name its encoding, "
                    "as in --encoding cp1252 or --encoding utf-16."
                ) from None
            raise InputError(f"Can't read {self.name}: {error}") from None


def expand(paths: Sequence[str]) -> tuple[list[File], list[str]]:
    """Files in the order given, and by name within a glob or folder, with part-2 before part-10."""
    files: list[File] = []
    notes: list[str] = []
    for given in paths:
        try:
            system, path = fsspec.url_to_fs(given)
            matches = [path] if system.exists(path) else sorted(system.glob(path), key=natural_sort_key)
            found = [
                file for match in matches for file in _inside(system, match, given if match == path else match, notes)
            ]
        except (OSError, ImportError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"Can't read {given}: {error}") from None
        if not found:
            raise InputError(f"{given} holds no data file." if matches else f"No such file: {given}")
        files += found
    if not files:
        raise InputError("No file was named.")
    return files, notes


def _inside(system: Any, path: str, name: str, notes: list[str]) -> list[File]:
    info = system.info(path)
    if path.lower().endswith(".zip") and info["type"] != "directory":
        url = system.unstrip_protocol(path)
        system, path = fsspec.filesystem("zip", fo=url, skip_instance_cache=True), ""
    elif info["type"] == "other":
        raise InputError(f"{name} is a pipe or a device; data must be in a file that can be read twice.")
    elif info["type"] != "directory":
        return [File(system, path, name, info["size"] or 0)]
    files = []
    for child, details in sorted(system.find(path, detail=True).items(), key=lambda i: natural_sort_key(i[0])):
        relative = PurePosixPath(child).relative_to(path)
        if not any(part.startswith((".", "_")) for part in relative.parts):
            pairs = (part.split("=", 1) for part in relative.parts[:-1] if "=" in part)
            partitions = {k: "" if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}
            files.append(File(system, child, f"{name.rstrip('/')}/{relative}", details["size"], partitions))
    data = [f for f in files if _DATA_SUFFIXES.intersection(PurePosixPath(f.path.lower()).suffixes)]
    if data and len(data) < len(files):
        others = sorted({file.name for file in files} - {file.name for file in data})
        notes.append(f"Passed over {listing(others)}: not named as CSV, TSV, Parquet or LIBSVM.")
    return data or files
