"""Paths, globs, folders and URLs as a list of files that can be opened."""

from __future__ import annotations

import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec
import pyarrow as pa
from dask.utils import natural_sort_key

from dtrain.errors import DtrainError, InputError, listing
from dtrain.read.folders import FolderColumn, folder_columns, folder_values
from dtrain.read.secrets import without_secrets
from dtrain.read.stamp import Stamp

LONGEST_ROW_BYTES = 1 << 21  # in a delimited file; a row of over half this size may be refused
_DATA_SUFFIXES = {".csv", ".tsv", ".tab", ".parquet", ".parq", ".pq", ".libsvm", ".svm", ".part"}
_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_READ_ERRORS = (OSError, EOFError, UnicodeError, pa.ArrowException, lzma.LZMAError, zlib.error, zipfile.BadZipFile)


@dataclass(frozen=True)
class File:
    system: Any  # an fsspec file system
    path: str
    name: str  # for messages
    size: int
    stamp: Stamp  # of the file, or of the archive that holds it, when it was listed
    folders: Mapping[str, FolderColumn] = field(default_factory=dict)  # from folders named key=value
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)  # to be kept out of messages

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], Callable[[], float]]]:
        """Yield a stream of the uncompressed bytes, and a function that gives the share of the file read."""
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
        """Put the file's name to whatever goes wrong in reading it, and refuse it if it has changed since listing."""
        try:
            stamp = self.stamp.for_this_host()
            self._refuse_change(stamp)
            try:
                yield
            except Exception:
                self._refuse_change(stamp)  # a change can look like any other fault
                raise
            self._refuse_change(stamp)
        except Exception as error:
            reason = without_secrets(str(error), self.storage_options)
            # A remote file system has errors of its own, which may quote its credentials.
            if not isinstance(error, _READ_ERRORS) and (isinstance(error, DtrainError) or reason == str(error)):
                raise
            if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
                raise InputError(
                    f"{self.name} isn't text in the expected encoding. If it isn't UTF-8, name its encoding, "
                    "as in --encoding cp1252 or --encoding utf-16."
                ) from None
            raise InputError(f"Can't read {self.name}: {reason}") from None

    def row_too_long(self) -> InputError:
        return InputError(
            f"{self.name} has a row of more than {LONGEST_ROW_BYTES >> 21} MiB, which is the limit for text files. "
            "Shorten it, or save the file as Parquet."
        )

    def _refuse_change(self, stamp: Stamp) -> None:
        if change := stamp.change():
            raise InputError(
                f"{self.name} has changed since it was listed: {change}. Rows may have been lost or mixed. "
                "Try again once nothing is writing to it."
            ) from None


def expand(paths: Sequence[str], storage_options: Mapping[str, Any] | None = None) -> tuple[list[File], list[str]]:
    """Return the files, and notes on any passed over.

    They are in the order given, and by name within a glob or folder, with part-2 before part-10.
    """
    files: list[File] = []
    notes: list[str] = []
    inner_keys: set[str] = set()
    listed = len(paths) > 1
    for given in paths:
        name = without_secrets(given)
        try:
            system, path = fsspec.url_to_fs(given, **storage_options or {})
            system.invalidate_cache()
            matches = [path] if system.exists(path) else _glob(system, path)
            listed |= matches != [path]
            found = [
                file
                for match in matches
                for file in _inside(system, match, name if match == path else without_secrets(match), notes, inner_keys)
            ]
        except Exception as error:  # each file system has errors of its own
            raise InputError(f"Can't read {name}: {without_secrets(str(error), storage_options)}") from None
        if not found:
            raise InputError(f"{name} holds no data file." if matches else f"No such file: {name}")
        files += found
    if not files:
        raise InputError("No file was named.")
    folders = folder_columns([file.path for file in files], inner_keys, listed=listed)
    return [
        replace(file, folders=columns, storage_options=storage_options)
        for file, columns in zip(files, folders, strict=True)
    ], notes


def _glob(system: Any, pattern: str) -> list[str]:
    """Find the matches, less the markers and summaries that Spark and Dask leave beside their parts."""
    markers = ("_SUCCESS", "_metadata", "_common_metadata")
    found = (match for match in system.glob(pattern) if PurePosixPath(match).name not in markers)
    return sorted((match for match in found if not match.endswith(".crc")), key=natural_sort_key)


def _inside(system: Any, path: str, name: str, notes: list[str], inner_keys: set[str]) -> list[File]:
    """List a file, a folder or an archive. Add to `notes`, and add the keys of folders inside it to `inner_keys`."""
    info, archive = system.info(path), None
    if path.lower().endswith(".zip") and info["type"] != "directory":
        archive, url = Stamp.of(system, path), system.unstrip_protocol(path)
        options = system.storage_options
        system, path = fsspec.filesystem("zip", fo=url, target_options=options, skip_instance_cache=True), ""
    elif info["type"] == "other":
        raise InputError(f"{name} is a pipe or a device; data must be in a file that can be read twice.")
    elif info["type"] != "directory":
        return [File(system, path, name, info["size"] or 0, Stamp.of(system, path))]
    sizes = {PurePosixPath(child): details["size"] for child, details in system.find(path, detail=True).items()}
    children = [child.relative_to(path) for child in sorted(sizes, key=lambda child: natural_sort_key(str(child)))]
    shown = [child for child in children if not any(part.startswith((".", "_")) for part in child.parts)]
    data = [child for child in shown if _is_named_as_data(child)] or shown
    folder = name.rstrip("/")
    if others := sorted(f"{folder}/{child}" for child in set(shown) - set(data)):
        notes.append(f"Passed over {listing(others)}: not named as CSV, TSV, Parquet or LIBSVM.")
    hidden = (child for child in set(children) - set(shown) if not child.name.startswith("."))
    if others := sorted(f"{folder}/{child}" for child in hidden if _is_named_as_data(child)):
        notes.append(f"Passed over {listing(others)}: a name that begins with _ or . marks what isn't data.")
    inner_keys.update(key for child in data for key in folder_values(child))
    return [
        File(system, str(path / c), f"{folder}/{c}", sizes[path / c], archive or Stamp.of(system, str(path / c)))
        for c in data
    ]


def _is_named_as_data(path: PurePosixPath) -> bool:
    return not _DATA_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes)
