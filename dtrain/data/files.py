"""Data in files: which files, which of their columns play which role, and their rows as batches."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrain.data import libsvm
from dtrain.data.batch import Batch
from dtrain.data.cells import Cells
from dtrain.data.columns import convert, missing_rows
from dtrain.data.delimited import Delimited
from dtrain.data.encode import Encoder, Origin
from dtrain.data.parquet import Parquet
from dtrain.data.paths import File, expand
from dtrain.data.schema import FileHabits, Schema, positions
from dtrain.errors import InputError

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
ColumnRef: TypeAlias = str | int  # a name, or a position from 0


@dataclass(frozen=True)
class Files:
    """CSV, TSV, Parquet or LIBSVM files, and how to read them. The options are the CLI's."""

    paths: PathLike | Sequence[PathLike]  # files, globs, folders or fsspec URLs
    drop: Sequence[ColumnRef] = ()
    categorical: Sequence[ColumnRef] = ()
    drop_unlabeled: bool = False
    na: Sequence[str] = ()
    encoding: str = "utf-8"
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    on_workers: bool = False

    def __post_init__(self) -> None:
        for name in ("paths", "drop", "categorical", "na"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str | int | os.PathLike) else tuple(value))

    def find(self) -> tuple[list[File], list[str]]:
        """The files, and notes on any that a folder holds besides."""
        assert isinstance(self.paths, tuple)
        return expand([os.fspath(path) for path in self.paths])

    def is_libsvm(self) -> bool:
        first = self.find()[0][0]
        with first.reading():
            return libsvm.recognise(first)


class FileSource:
    def __init__(
        self,
        options: Files,
        roles: Mapping[str, Any],
        files: Sequence[File] | None = None,
        keep: Sequence[ColumnRef] = (),
    ) -> None:
        for role, column in roles.items():
            if not isinstance(column, str | int):
                raise InputError(f"With files, the {role} must be a column's name or position.")
        self.shape: tuple[int, int] | None = None
        self.progress: float | None = 0
        self._options, self._roles, self._keep = options, roles, keep
        self.files, self._notes = options.find() if files is None else (files, [])

    def check(self) -> None:
        """Find the named columns in the first file, before any work is spent."""
        file = self.files[0]
        with file.reading():
            if not libsvm.recognise(file):
                self._plan(self._open(file, None, ()), file, None, None)

    def pieces(self, encoder: Encoder) -> Iterator[Batch]:
        return (batch for batch, _ in self.pieces_with_kept(encoder))

    def pieces_with_kept(self, encoder: Encoder) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Each piece, with the columns named in `keep` as they stand in the file."""
        schema, profile = encoder.schema, encoder.profile
        profile.notes.update(self._notes)
        cells = Cells(self._options, schema)
        total, done = sum(file.size for file in self.files) or 1, 0
        first: _Plan | None = None
        for file in self.files:
            with file.reading():
                if libsvm.recognise(file):
                    pieces = self._sparse(file, encoder)
                else:
                    reader = self._open(file, schema, first.names if first else ())
                    plan = self._plan(reader, file, schema, first)
                    first = first or plan
                    pieces = self._dense(file, reader, plan, cells, encoder)
                for batch, kept, share in pieces:
                    self.progress = (done + share * file.size) / total
                    yield batch, kept
            done += file.size
        if first is not None:
            label = first.roles.get("label")
            profile.file = FileHabits(first.names, first.header, label, self._options.na, cells.date_order)

    def _open(self, file: File, schema: Schema | None, earlier: Sequence[str]) -> Delimited | Parquet:
        if file.head(4) == b"PAR1":
            return Parquet(file)
        named = [*self._roles.values(), *self._options.drop, *self._keep, *earlier]
        named += schema.columns if schema else ()
        known = {name for name in named if isinstance(name, str) and not name.isdigit()}
        return Delimited(file, self._options.encoding, self._options.header, known)

    def _plan(self, reader: Delimited | Parquet, file: File, schema: Schema | None, first: _Plan | None) -> _Plan:
        names = list(reader.names)
        if first is not None and not (reader.header and first.header):
            if len(names) != len(first.names):
                raise InputError(f"{file.name} has {len(names)} columns, but the first file has {len(first.names)}.")
            names = list(first.names)
        elif schema is not None and schema.named and not (reader.header and schema.file.header):
            names = _names_by_position(names, reader.header, schema, file)
        everything = names + [name for name in file.partitions if name not in names]

        def find(reference: ColumnRef) -> str:
            # A position means the same column in every file, even if a later one has another order.
            layout = first.names if first else everything
            if str(reference) not in everything and str(reference).isdigit():
                if int(reference) >= len(layout):
                    raise InputError(f"No column {reference} in {file.name}: it has {len(layout)}, counted from 0.")
                reference = layout[int(reference)]
            return everything[positions([str(reference)], everything, file.name)[0]]

        roles = {role: find(reference) for role, reference in self._roles.items()}
        if "label" in roles and schema is not None and schema.file.label in everything:
            roles["label"] = schema.file.label
        spare = {names[position] for position in reader.row_numbers} - set(roles.values())
        unused = {*roles.values(), *map(find, self._options.drop), *spare}
        return _Plan(
            names,
            reader.header,
            roles,
            features=[name for name in everything if name not in unused],
            categorical={find(reference) for reference in self._options.categorical},
            kept=[find(reference) for reference in self._keep],
            spare=spare,
        )

    def _dense(
        self, file: File, reader: Delimited | Parquet, plan: _Plan, cells: Cells, encoder: Encoder
    ) -> Iterator[tuple[Batch, dict[str, Any], float]]:
        encoder.profile.notes.update(f"Left out column {name!r}, a saved row index." for name in plan.spare)
        chosen = [plan.features[p] for p in encoder.select(plan.features, len(plan.features), file.name)]
        titles = encoder.kept_names(chosen)
        assert titles is not None
        wanted = [n for n in dict.fromkeys([*chosen, *plan.roles.values(), *plan.kept]) if n in plan.names]
        place = {name: position for position, name in enumerate(plan.names)}
        with closing(_one_ahead(reader.tables([place[name] for name in wanted]))) as tables:
            for number, (columns, rows, share) in enumerate(tables):
                if number == 0 and isinstance(reader, Delimited):
                    cells.begin_file(columns)
                raw = dict(zip(wanted, columns, strict=True))
                raw |= {n: pa.repeat(value, len(rows)) for n, value in file.partitions.items() if n not in raw}
                origin = Origin(file.name, rows)
                textual = raw.keys() if isinstance(reader, Delimited) else raw.keys() - set(wanted)
                roles = {
                    role: cells.role(role, name, raw[name], origin, text=name in plan.categorical)
                    if name in textual
                    else raw[name]
                    for role, name in plan.roles.items()
                }
                if self._options.drop_unlabeled and "label" in roles:
                    labeled = np.flatnonzero(~missing_rows(convert(roles["label"], "The label")))
                    encoder.profile.unlabeled += len(rows) - len(labeled)
                    raw, roles = ({k: pc.take(v, labeled) for k, v in group.items()} for group in (raw, roles))
                    origin = replace(origin, rows=rows[labeled])
                if not len(origin.rows):
                    continue
                features = []
                for name, title in zip(chosen, titles, strict=True):
                    column, forced = raw[name], name in plan.categorical
                    if name in textual and title not in encoder.profile.ids:
                        column = cells.feature(title, column, origin, text=forced)
                    features.append(pc.dictionary_encode(column) if forced else column)
                yield encoder.dense(titles, features, roles, origin), {n: raw[n] for n in plan.kept}, share

    def _sparse(self, file: File, encoder: Encoder) -> Iterator[tuple[Batch, dict[str, Any], float]]:
        extra = set(self._roles) - {"label", "group"}
        if extra or self._options.drop or self._keep or str(self._roles.get("label", 0)) != "0":
            raise InputError(
                f"{file.name} is LIBSVM: its label is field 0, its group is qid, and no other column can be named."
            )
        for x, fields, rows, share in libsvm.read(file):
            if "group" in self._roles and len(fields["group"]) != len(rows):
                raise InputError(f"Not every line of {file.name} has a qid.")
            roles = {role: fields[role] for role in self._roles}
            yield encoder.sparse(x, roles, Origin(file.name, rows), ragged=True), {}, share


@dataclass(frozen=True)
class _Plan:
    """One file's columns, by what is done with them."""

    names: Sequence[str]
    header: bool
    roles: Mapping[str, str]
    features: Sequence[str]
    categorical: set[str]
    kept: Sequence[str]
    spare: set[str]


def _names_by_position(names: list[str], header: bool, schema: Schema, file: File) -> list[str]:
    """Lend the training file's names, where it or this file has none. The label may be absent."""
    if header and set(schema.columns) <= set(names):
        return names
    trained = list(schema.file.columns or schema.columns)
    for layout in (trained, [name for name in trained if name != schema.file.label], list(schema.columns)):
        if len(layout) == len(names):
            return layout
    raise InputError(
        f"{file.name} has {len(names)} columns, which must be matched by position, "
        f"but the model was trained on {len(trained)}."
    )


def _one_ahead(items: Generator[T]) -> Generator[T]:
    """Parse the next piece on another core while this one is converted. Arrow holds no GIL in either."""
    with closing(items), ThreadPoolExecutor(1, "dtrain-parse") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
