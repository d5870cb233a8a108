"""Matching one file's columns to the roles, the flags and the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dtrain.core.schema import positions
from dtrain.errors import InputError
from dtrain.read.parquet import Parquet
from dtrain.read.paths import File
from dtrain.read.text.delimited import Delimited
from dtrain.read.text.expected import Expected

ColumnRef: TypeAlias = str | int  # a name, or a position from 0


@dataclass(frozen=True)
class Request:
    """The columns that the caller has named."""

    roles: Mapping[str, ColumnRef]
    drop: Sequence[ColumnRef]
    categorical: Sequence[ColumnRef]
    keep: Sequence[ColumnRef]

    @property
    def names(self) -> frozenset[str]:
        """The names that a header must have, with letter case folded."""
        named = [*self.roles.values(), *self.drop, *self.keep]
        return frozenset(name.casefold() for name in named if isinstance(name, str) and not name.isdigit())


@dataclass(frozen=True)
class Layout:
    """One file's columns, by what is done with them."""

    names: Sequence[str]  # the columns in the file itself
    numbered: Sequence[str]  # the file's and the folders' columns, in the order that positions count
    header: bool
    roles: Mapping[str, str]
    features: Sequence[str]
    categorical: set[str]
    kept: Sequence[str]
    left_out_indexes: Sequence[str]


def lay_out(
    file: File, reader: Delimited | Parquet, request: Request, expected: Expected, first: Layout | None
) -> Layout:
    """Decide what each column of a file is for. `first` is the layout of the first file, unless this is it."""
    schema, is_parquet = expected.schema, isinstance(reader, Parquet)
    names = _names(file, reader, expected, first)
    folders = {name: column for name, column in file.folders.items() if name not in names}
    # Where pandas has an index, it isn't among the columns that positions count.
    last = [name for name in names if is_parquet and name in reader.index_names]
    numbered = [name for name in names if name not in last] + list(folders) + last

    def find(reference: ColumnRef) -> str:
        # A position means the same column in every file, even if a later one has another order.
        order = first.numbered if first else numbered
        if str(reference) not in numbered and str(reference).isdigit():
            if int(reference) >= len(order):
                raise InputError(f"No column {reference} in {file.name}: it has {len(order)}, counted from 0.")
            reference = order[int(reference)]
        return numbered[positions([str(reference)], numbered, file.name)[0]]

    roles = {role: find(reference) for role, reference in request.roles.items()}
    if "label" in roles and schema is not None and schema.file.label in numbered:
        roles["label"] = schema.file.label
    categorical = set(map(find, request.categorical))
    indexes = set(reader.index_names).intersection(folders)
    indexes |= {name for name, own in zip(names, reader.names, strict=True) if own in reader.index_names}
    outer = {name for name, f in folders.items() if not (f.parquet_feature if is_parquet else f.text_feature)}
    if schema is not None and not schema.named:
        outer |= {name for name, column in folders.items() if not column.text_feature}
    # An index or an outer folder's key is a feature only if the caller or the model asks for it.
    asked_for = categorical | set(schema.columns if schema else ())
    spare = (indexes | outer) - (asked_for if is_parquet else asked_for - indexes) - set(roles.values())
    unused = {*roles.values(), *map(find, request.drop), *spare}
    return Layout(
        names,
        numbered,
        reader.header,
        roles,
        features=[name for name in numbered if name not in unused],
        categorical=categorical,
        kept=[find(reference) for reference in request.keep],
        left_out_indexes=sorted(spare & indexes),
    )


def _names(file: File, reader: Delimited | Parquet, expected: Expected, first: Layout | None) -> list[str]:
    """Return the file's own names, or lend it the model's or the first file's where either side has none."""
    names, schema = list(reader.names), expected.schema
    if schema is not None and schema.named:
        if reader.header and (schema.file.header or set(schema.columns) <= set(names)):
            return names
        if (lent := expected.layout(len(names))) is None:
            raise InputError(
                f"{file.name} has {len(names)} columns, which must be matched by position, "
                f"but the model was trained on {len(schema.file.columns or schema.columns)}."
            )
        return lent
    if first is None or (reader.header and first.header):
        return names
    if len(names) != len(first.names):
        raise InputError(f"{file.name} has {len(names)} columns, but the first file has {len(first.names)}.")
    return list(first.names)
