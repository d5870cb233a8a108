"""Data in files: which files, which of their columns play which role, and their rows as batches."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrain.core.batch import Array, Batch
from dtrain.core.habits import ColumnFormat, FileHabits
from dtrain.errors import InputError, listing
from dtrain.read import libsvm
from dtrain.read.columns import convert, missing_rows
from dtrain.read.encode import Encoder, Origin
from dtrain.read.layout import ColumnRef, Layout, Request, lay_out
from dtrain.read.parquet import Parquet
from dtrain.read.paths import File, expand
from dtrain.read.text.cells import CellReader
from dtrain.read.text.delimited import Delimited
from dtrain.read.text.dialect import sniff
from dtrain.read.text.encoding import inherited_encoding
from dtrain.read.text.expected import Expected
from dtrain.read.text.settle import Settler, TextColumn

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
# A batch, the kept columns as they stand in the file, and the share of the file read.
_Piece: TypeAlias = tuple[Batch, dict[str, Any], float]
_CONVENTIONS = {".": "decimal points", ",": "decimal commas", "dmy": "the day first", "mdy": "the month first"}


@dataclass(frozen=True)
class Files:
    """CSV, TSV, Parquet or LIBSVM files, and how to read them. The options are the CLI's."""

    paths: PathLike | Sequence[PathLike]  # files, globs, folders or fsspec URLs
    drop: Sequence[ColumnRef] = ()
    categorical: Sequence[ColumnRef] = ()
    drop_unlabeled: bool = False
    na: Sequence[str] = ()
    encoding: str | None = None  # by default the model's, or UTF-8
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    on_workers: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)  # for fsspec

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "storage_options", dict(self.storage_options or ()))
        except (TypeError, ValueError):
            raise InputError("storage_options must be a dictionary of the file system's arguments.") from None
        for name in ("paths", "drop", "categorical", "na"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str | int | os.PathLike) else tuple(value))

    def find(self) -> tuple[list[File], list[str]]:
        """Return the files, and notes on any in a folder that were passed over."""
        assert isinstance(self.paths, tuple)
        return expand([os.fspath(path) for path in self.paths], self.storage_options)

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
        first: File | None = None,
    ) -> None:
        """If `files` are a later part of a list, `first` is the start of that list, which sets how they are read."""
        for role, column in roles.items():
            if not isinstance(column, str | int):
                raise InputError(f"With files, the {role} must be a column's name or position.")
        self.shape: tuple[int, int] | None = None
        self.missing: float | None = None
        self.progress: float | None = 0
        self.options, self._first = options, first
        self._request = Request(roles, options.drop, options.categorical, keep)
        self.files, self._notes = options.find() if files is None else (files, [])

    def check(self) -> None:
        """Find the named columns in the first file, before any work is spent."""
        file = self.files[0]
        with file.reading():
            if not libsvm.recognise(file):
                _Reading(self.options, self._request, Encoder()).check(file)

    def pieces(self, encoder: Encoder) -> Iterator[Batch]:
        return (batch for batch, _ in self.pieces_with_kept(encoder))

    def pieces_with_kept(self, encoder: Encoder) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Yield each piece, with the columns named in `keep` as they stand in the file."""
        encoder.profile.notes.update(self._notes)
        reading = _Reading(self.options, self._request, encoder)
        if self._first is not None:
            reading.learn_from(self._first)
        total, done = sum(file.size for file in self.files) or 1, 0
        for file in self.files:
            with file.reading():
                for batch, kept, share in reading.pieces(file):
                    self.progress = (done + share * file.size) / total
                    yield batch, kept
            done += file.size


class _Reading:
    """One pass over a series of files. It holds what the earlier files have settled for the later ones."""

    def __init__(self, options: Files, request: Request, encoder: Encoder) -> None:
        self.options, self._request, self._encoder = options, request, encoder
        self._schema = schema = encoder.schema
        self._habits = schema.file if schema else FileHabits()
        self._first: Layout | None = None
        self._settler = Settler(schema, options.decimal, options.date_order)
        na = [*options.na, *self._habits.na]
        self._feature_cells = CellReader(na, for_model=schema is not None)
        self._role_cells = {role: CellReader(na, role=role, for_model=schema is not None) for role in request.roles}

    def check(self, file: File) -> None:
        """Refuse a header that lacks a named column. Any other fault may vanish once a model says how to read."""
        expected = self._expected()
        try:
            reader = self._reader(file, expected)
        except (UnicodeError, InputError):
            return
        if reader.header:
            lay_out(file, reader, self._request, expected, None)

    def learn_from(self, first: File) -> None:
        """Settle what the top of the first file shows, without counting its rows."""
        encoder, self._encoder = self._encoder, Encoder(self._schema)
        with first.reading():
            if not libsvm.recognise(first):
                reader, layout = self._open(first)
                if self._schema is None and (
                    isinstance(reader, Delimited) or first.folders.keys() & layout.roles.values()
                ):
                    with closing(self._dense(first, reader, layout)) as pieces:
                        next(pieces, None)
                self._finish(first, reader, layout)
        self._encoder = encoder

    def pieces(self, file: File) -> Iterator[_Piece]:
        if libsvm.recognise(file):
            yield from self._sparse(file)
            return
        reader, layout = self._open(file)
        yield from self._dense(file, reader, layout)
        self._finish(file, reader, layout)

    def _open(self, file: File) -> tuple[Delimited | Parquet, Layout]:
        expected = self._expected()
        reader = self._reader(file, expected)
        self._settler.begin_file(self._habits)
        return reader, lay_out(file, reader, self._request, expected, self._first)

    def _expected(self) -> Expected:
        first_columns = self._first.names if self._first else ()
        return Expected(self._schema, self._habits, first_columns, self._request.names, self._feature_cells)

    def _reader(self, file: File, expected: Expected) -> Delimited | Parquet:
        if file.head(4) == b"PAR1":
            return Parquet(file, self._schema.columns if self._schema else ())
        encoding = self.options.encoding
        if encoding is None and self._schema is not None and self._habits.encoding is not None:
            encoding = inherited_encoding(file, self._habits.encoding, lambda: expected.characters)
        return Delimited(file, sniff(file, encoding or "utf-8", self.options.header, expected))

    def _finish(self, file: File, reader: Delimited | Parquet, layout: Layout) -> None:
        """Record how a file was read: in the profile and, unless a model has its own, in the habits for later files."""
        profile, settler = self._encoder.profile, self._settler
        self._first = self._first or layout
        profile.notes.update(f"Left out column {name!r}, a saved row index." for name in layout.left_out_indexes)
        profile.count_lines(file.name, reader.tally)
        dialect = reader.dialect if isinstance(reader, Delimited) else None
        own = FileHabits(
            layout.names,
            layout.header,
            layout.roles.get("label"),
            self.options.na,
            settler.file_convention("date"),
            settler.file_convention("number"),
            dialect.encoding if dialect else None,
            dialect.separator if dialect else None,
            {} if self._schema else settler.formats,  # for a model, files needn't agree with each other
        )
        if self._schema is None:
            profile.file = self._habits = self._habits.followed_by(own, file.name)
            return
        profile.file = profile.file.followed_by(own, file.name)
        departures = settler.departures()
        for way in set(departures.values()):
            names = listing(name for name, found in departures.items() if found == way)
            profile.notes.add(f"Read column {names} with {_CONVENTIONS[way]}, unlike in the training files.")

    def _dense(self, file: File, reader: Delimited | Parquet, layout: Layout) -> Generator[_Piece]:
        encoder = self._encoder
        chosen = [layout.features[p] for p in encoder.select(layout.features, len(layout.features), file.name)]
        titles = encoder.kept_names(chosen)
        assert titles is not None
        place = {name: position for position, name in enumerate(layout.names)}
        needed = dict.fromkeys([*chosen, *layout.roles.values(), *layout.kept])
        wanted, folders = [name for name in needed if name in place], [name for name in needed if name not in place]
        textual = set(needed if isinstance(reader, Delimited) else folders)
        # Beside Parquet, pandas reads a folder's key as categories. A model has its own type for it.
        typed_folders = [] if isinstance(reader, Delimited) or self._schema else [n for n in folders if n in chosen]
        textual.difference_update(typed_folders)
        with closing(_one_ahead(reader.tables([place[name] for name in wanted]))) as tables:
            for columns, rows, share in tables:
                raw = dict(zip(wanted, columns, strict=True))
                raw |= {name: file.folders[name].cells(len(rows)) for name in folders}
                raw |= {name: file.folders[name].categories(len(rows)) for name in typed_folders}
                block = _Block(raw, textual, Origin(file.name, rows))
                if piece := self._encode(block, layout, dict(zip(titles, chosen, strict=True))):
                    yield *piece, share

    def _encode(self, block: _Block, layout: Layout, sources: Mapping[str, str]) -> tuple[Batch, dict[str, Any]] | None:
        """Turn a block into a batch. `sources` maps each feature to this file's name for it."""
        label = layout.roles.get("label") if self.options.drop_unlabeled else None
        if label in block.textual:  # first, so that rows without a label have no say in the columns' formats
            block = self._labeled(block, self._role_cells["label"].clean(block.columns[label]))
        elif label is not None:
            block = self._labeled(block, block.columns[label])
        if not len(block.origin.rows):
            return None
        ids = self._encoder.profile.ids
        text = {
            title: TextColumn(block.columns[name], self._feature_cells, name in layout.categorical)
            for title, name in sources.items()
            if name in block.textual and title not in ids
        }
        role_titles = (self._first or layout).roles
        text |= {
            role_titles[role]: TextColumn(block.columns[name], self._role_cells[role], name in layout.categorical)
            for role, name in layout.roles.items()
            if name in block.textual
        }
        formats = self._settler.settle(text, block.origin)

        def read(title: str, name: str, cells: CellReader) -> Any:
            if title not in text:
                return block.columns[name]
            if cells.role is None and self._schema is not None and title in self._schema.categories:
                return cells.read_categories(block.columns[name], self._schema.categories[title])
            return cells.read(title, block.columns[name], formats.get(title, ColumnFormat()), block.origin)

        if label in block.textual:  # drop unlabeled rows again, since a number may mean missing
            block = self._labeled(block, read(role_titles["label"], label, self._role_cells["label"]))
            if not len(block.origin.rows):
                return None
        roles = {role: read(role_titles[role], name, self._role_cells[role]) for role, name in layout.roles.items()}
        features = []
        for title, name in sources.items():
            column = read(title, name, self._feature_cells)
            features.append(pc.dictionary_encode(column) if name in layout.categorical and not self._schema else column)
        batch = self._encoder.dense(tuple(sources), features, roles, block.origin)
        return batch, {name: block.columns[name] for name in layout.kept}

    def _labeled(self, block: _Block, labels: pa.Array) -> _Block:
        rows = np.flatnonzero(~missing_rows(convert(labels, "The label")))
        self._encoder.profile.unlabeled += len(labels) - len(rows)
        return block if len(rows) == len(labels) else block.take(rows)

    def _sparse(self, file: File) -> Iterator[_Piece]:
        request, tally = self._request, Counter[str]()
        extra = set(request.roles) - {"label", "group"}
        if extra or request.drop or request.keep or str(request.roles.get("label", 0)) != "0":
            raise InputError(
                f"{file.name} is LIBSVM: its label is field 0, its group is qid, and no other column can be named."
            )
        for x, fields, rows, share in libsvm.read(file, tally):
            if "group" in request.roles and len(fields["group"]) != len(rows):
                raise InputError(f"Not every line of {file.name} has a qid.")
            roles = {role: fields[role] for role in request.roles}
            yield self._encoder.sparse(x, roles, Origin(file.name, rows), ragged=True), {}, share
        self._encoder.profile.count_lines(file.name, tally)


@dataclass(frozen=True)
class _Block:
    """Some rows of a file, as they stand in it."""

    columns: Mapping[str, pa.Array]
    textual: set[str]  # the columns that have yet to be given a type
    origin: Origin

    def take(self, rows: Array) -> _Block:
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return _Block(columns, self.textual, replace(self.origin, rows=np.asarray(self.origin.rows)[rows]))


def _one_ahead(items: Generator[T]) -> Generator[T]:
    """Parse the next piece on another core while this one is converted. Arrow holds no GIL in either."""
    with closing(items), ThreadPoolExecutor(1, "dtrain-parse") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
