"""Columns that come from folders named key=value."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa

_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class FolderColumn:
    """One key's value for all the rows of a file."""

    text: str | None
    whole_numbers: bool = False  # the value is a whole number for every file
    # Whether the column is a feature by default, in Parquet and in other files. If not, it is read only when named.
    parquet_feature: bool = True
    text_feature: bool = True

    def cells(self, rows: int) -> pa.Array:
        return pa.repeat(pa.scalar(self.text, pa.string()), rows)

    def categories(self, rows: int) -> pa.Array:
        """Type the column as pandas and Dask do for Parquet: as categories, of integers if all are."""
        if self.text is None:
            return pa.nulls(rows)
        value = pa.scalar(int(self.text), pa.int32()) if self.whole_numbers else pa.scalar(self.text)
        return pa.repeat(value, rows).dictionary_encode()


def folder_values(path: str | PurePosixPath) -> dict[str, str | None]:
    """Return the keys and values in the folders of a file's path."""
    pairs = (part.split("=", 1) for part in PurePosixPath(path).parts[:-1] if "=" in part)
    return {unquote(key): None if value == _NULL_FOLDER else unquote(value) for key, value in pairs if key}


def folder_columns(paths: Iterable[str], inner_keys: Collection[str], *, listed: bool) -> list[dict[str, FolderColumn]]:
    """Return each file's columns. A file that lacks another's key has a missing value there.

    `inner_keys` were found inside a folder that the caller named. If the files were `listed`, by a glob or one
    by one, pandas and Dask take the keys of the whole path for columns of Parquet.
    """
    values = [folder_values(path) for path in paths]
    keys = dict.fromkeys(key for found in values for key in found)
    whole = {key: all(_fits_int32(found.get(key) or "0") for found in values) for key in keys}
    return [
        {key: FolderColumn(found.get(key), whole[key], listed or key in inner_keys, key in inner_keys) for key in keys}
        for found in values
    ]


def _fits_int32(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]+", text) is not None and -(2**31) <= int(text) < 2**31
