"""What is known of a whole dataset, gathered piece by piece, and the schema that follows from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dtrain.core.batch import Array, Batch, Coded, is_sparse, merged_names, unique
from dtrain.core.habits import FileHabits
from dtrain.core.schema import Categories, Schema, Task, positional_names, positions
from dtrain.core.tally import describe_tally
from dtrain.core.zones import common_zone
from dtrain.errors import InputError, listing

MAX_COLUMNS = 20_000
MAX_SPARSE_COLUMNS = 2_000_000
MAX_CATEGORIES = 100_000
MAX_CATEGORY_BYTES = 16 << 20  # the names of all columns' categories together
MAX_CLASSES = 100_000  # no memory would hold more, since every row has a score and gradients for each
MANY_CLASSES = 1_000  # a label with more may well be a quantity, and is taken for one if it has fractions
MAX_CLASS_BYTES = 1 << 20
QUANTITY_ADVICE = "If the label is a quantity, use a regressor (--task regress)."
FEW_GROUPS = 5_000
_ID_SHARE, _ID_FEWEST_ROWS = 0.9, 50


@dataclass(frozen=True)
class Vocabulary:
    names: pa.Array
    rows: int  # the number of rows that have a value
    declared: bool
    dtype: str
    keeps_order: bool  # every piece declared the same names in the same order

    def __add__(self, other: Vocabulary) -> Vocabulary:
        same = self.names.equals(other.names)
        return Vocabulary(
            self.names if same else merged_names(self.names, other.names)[0],
            self.rows + other.rows,
            self.declared or other.declared,
            self.dtype if self.dtype == other.dtype else "str",
            self.keeps_order and other.keeps_order and same,
        )

    @property
    def is_id(self) -> bool:
        return not self.declared and self.rows >= _ID_FEWEST_ROWS and len(self.names) > _ID_SHARE * self.rows

    def categories(self) -> Categories:
        names = self.names.to_pylist()
        if not self.keeps_order:
            names.sort(key=int if "int" in self.dtype else None)
        return Categories(names, self.dtype)


@dataclass
class Profile:
    rows: int = 0
    names: tuple[str, ...] | None = None
    width: int = 0
    sparse: bool = False
    offered: tuple[str, ...] = ()  # the caller's dense feature columns in the caller's order, used or not
    cells: int = 0  # the number of cells that aren't missing
    numeric: set[str] = field(default_factory=set)
    dates: set[str] = field(default_factory=set)
    zones: dict[str, frozenset[str]] = field(default_factory=dict)  # time zones, by date column
    text: dict[str, Vocabulary] = field(default_factory=dict)
    ids: set[str] = field(default_factory=set)
    blurred: set[str] = field(default_factory=set)  # columns in which float32 merges many values
    roles: dict[str, int] = field(default_factory=dict)  # each role's number of columns
    labels: Array | None = None  # distinct and sorted, until there are too many for classes
    groups: Array | None = None  # distinct and sorted; only the first FEW_GROUPS + 1
    file: FileHabits = field(default_factory=FileHabits)
    unlabeled: int = 0  # rows left out, on request, for having no label
    lines: Counter[tuple[str, str]] = field(default_factory=Counter)  # passed over or filled in, by kind and file
    notes: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, batch: Batch, present: Array | None, known: Profile) -> Profile:
        """Describe one piece. `present` counts each dense column's numbers."""
        new = cls(batch.rows, batch.names, batch.x.shape[1], is_sparse(batch.x))
        new.roles = {role: 1 if isinstance(c, Coded) else c[:1].size for role, c in batch.roles.items()}
        label = batch.roles.get("label")
        if isinstance(label, Coded):
            used = label.names.take(unique(label.codes))
            new.labels = np.sort(used.to_numpy(zero_copy_only=False))
        elif label is not None and not known._has_too_many_classes():
            new.labels = unique(label)
        if "group" in batch.roles and (known.groups is None or len(known.groups) <= FEW_GROUPS):
            new.groups = unique(np.asarray(batch.roles["group"]))
        if present is None:
            new.cells = batch.x.nnz
            return new
        names = new.columns
        new.cells = int(present.sum())
        new.zones = {names[position]: zoned.zones for position, zoned in batch.zoned.items()}
        new.numeric = {names[position] for position in np.flatnonzero(present)}
        for position, column in batch.special.items():
            if isinstance(column, Coded):
                rows = int(np.count_nonzero(column.codes >= 0))
                if len(column.names):
                    new.text[names[position]] = Vocabulary(
                        column.names, rows, column.declared, column.dtype, keeps_order=column.declared
                    )
            else:
                rows = int(np.count_nonzero(~np.isnan(column)))
                new.dates.add(names[position])
            new.cells += rows
        return new

    @property
    def columns(self) -> tuple[str, ...]:
        return positional_names(self.width) if self.names is None else self.names

    def count_lines(self, file: str, tally: Mapping[str, int]) -> None:
        """Record how many lines of each kind a file's reader passed over or filled in."""
        self.lines.update({(kind, file): count for kind, count in tally.items() if count})

    def add(self, other: Profile, where: str) -> None:
        self.unlabeled += other.unlabeled
        self.notes |= other.notes
        self.lines.update(other.lines)
        self.file = self.file.followed_by(other.file, where)
        self.offered = self.offered or other.offered
        if not other.rows:
            return
        if not self.rows:
            self.names, self.sparse, self.roles = other.names, other.sparse, other.roles
        elif not self.sparse:
            same_columns(self.columns, other.columns, where)
        self.rows += other.rows
        self.cells += other.cells
        self.width = max(self.width, other.width)
        self.numeric |= other.numeric
        self.dates |= other.dates
        self.zones |= {name: zones.union(self.zones.get(name, ())) for name, zones in other.zones.items()}
        self.blurred |= other.blurred
        self.ids |= other.ids
        self.text = {name: words for name, words in self.text.items() if name not in self.ids}
        for name in other.text.keys() - self.ids:
            self.text[name] = self.text[name] + other.text[name] if name in self.text else other.text[name]
        if mixed := (self.numeric & self.dates) | ((self.numeric | self.dates) & self.text.keys()):
            raise InputError(
                f"Column {listing(sorted(mixed))} changes between numbers, dates and text in {where}. "
                "Give it one type throughout, or read it as text (--categorical)."
            )
        self._limit_categories()
        if other.groups is not None:
            groups = other.groups if self.groups is None else np.union1d(self.groups, other.groups)
            self.groups = groups[: FEW_GROUPS + 1]
        if other.labels is not None:
            self._add_labels(other.labels, where)

    def _limit_categories(self) -> None:
        for name in [name for name, words in self.text.items() if len(words.names) > MAX_CATEGORIES]:
            self._leave_out_id(name, f"has more than {MAX_CATEGORIES:,} categories")
        sizes = {name: words.names.nbytes for name, words in sorted(self.text.items())}
        while sum(sizes.values()) > MAX_CATEGORY_BYTES:
            del sizes[name := max(sizes, key=sizes.__getitem__)]
            self._leave_out_id(name, f"takes the names of all categories past {MAX_CATEGORY_BYTES >> 20} MiB")

    def _leave_out_id(self, name: str, excess: str) -> None:
        """Stop collecting the values of a column that is past a limit. Refuse it unless it is an ID."""
        if not self.text.pop(name).is_id:
            raise InputError(
                f"Column {name!r} {excess}, which is the limit. Group its rare values, or leave it out (--drop)."
            )
        self.ids.add(name)

    def _add_labels(self, labels: Array, where: str) -> None:
        if self.labels is not None:
            if (self.labels.dtype == object) != (labels.dtype == object):
                raise InputError(f"The label changes between numbers and text in {where}.")
            labels = np.union1d(self.labels, labels)
        self.labels = labels[: MAX_CLASSES + 1]
        if labels.dtype == object and len("".join(self.labels).encode()) > MAX_CLASS_BYTES:
            raise InputError(
                f"The label's distinct values in {where} take more than {MAX_CLASS_BYTES >> 20} MiB, which is the "
                "limit on the names of classes. Check that it is the right column, or shorten them."
            )

    def _has_too_many_classes(self) -> bool:
        if (labels := self.labels) is None or len(labels) <= MANY_CLASSES:
            return False
        return len(labels) > MAX_CLASSES or (labels.dtype.kind == "f" and bool((labels % 1).any()))

    def few_groups(self) -> tuple[int, ...]:
        """Return all the query groups, sorted, or none if there are more than FEW_GROUPS."""
        return () if self.groups is None or len(self.groups) > FEW_GROUPS else tuple(self.groups.tolist())

    def natural_task(self) -> Task:
        if self.labels is None:
            return "regress"
        few = len(self.labels) == 2 or self.labels.dtype in (object, bool)
        return "classify" if few else "regress"

    def check_labels(self, task: Task | None) -> None:
        """Refuse labels that can't suit the task, whatever the later pieces hold."""
        if self.labels is None:
            return
        is_text = self.labels.dtype == object
        if (task == "classify" or (is_text and task is None)) and self._has_too_many_classes():
            most = f"{MAX_CLASSES:,} distinct values" if len(self.labels) > MAX_CLASSES else ""
            raise InputError(
                f"The label has more than {most or f'{MANY_CLASSES:,} distinct fractions'}, which is too many classes. "
                f"{QUANTITY_ADVICE}"
            )
        if is_text and task in ("regress", "rank"):
            raise InputError(f"To {task}, the label must be a number, but it holds {listing(self.labels)}.")

    def schema(self, task: Task, missing: float | None, types: Sequence[str] | None) -> Schema:
        left_out = self.ids | {name for name, words in self.text.items() if words.is_id}
        columns = [name for name in self.columns if name not in left_out]
        if not columns:
            raise InputError("There is no column to learn from: each is the label, an ID or left out.")
        if types is not None and len(types) != self.width:
            raise InputError(f"feature_types has {len(types)} entries, but the data has {self.width} columns.")
        declared = dict(zip(self.columns, types or (), strict=False))
        schema = Schema(
            task,
            columns,
            named=self.names is not None,
            categories={name: self.text[name].categories() for name in columns if name in self.text},
            coded=[name for name, kind in declared.items() if kind == "c" and name not in self.text],
            dates=[name for name in columns if name in self.dates],
            left_out=sorted(left_out),
            missing=missing,
            file=self.file,
            zones={name: common_zone(self.zones[name]) for name in columns if name in self.zones},
        )
        return replace(schema, **self._classes()) if task == "classify" else schema

    def _classes(self) -> dict[str, Any]:
        assert self.labels is not None
        classes = self.labels.tolist()
        if len(classes) < 2:
            raise InputError(
                f"A classifier needs two classes, but there is only one class: every label is {classes[0]!r}."
            )
        multilabel = self.roles["label"] > 1
        if multilabel and classes != [0, 1]:
            raise InputError(f"Labels in several columns must be 0 or 1, but they hold {listing(classes)}.")
        return {"classes": classes, "classes_dtype": self.labels.dtype.name, "multilabel": multilabel}

    def reading_notes(self) -> list[str]:
        """Return the notes on files, lines and rows that were passed over, for data of any use."""
        unlabeled = [f"Rows left out for having no label: {self.unlabeled:,}."] if self.unlabeled else []
        return [*sorted(self.notes), *describe_tally(self.lines), *unlabeled]

    def remarks(self, schema: Schema) -> list[str]:
        """Return the notes that tell a user how the data was read."""
        remarks = self.reading_notes()
        remarks += [
            f"Column {name!r} has times in {listing(sorted(zones))}, "
            f"so its hours and days are those of {schema.zones[name]}."
            for name, zones in self.zones.items()
            if len(zones) > 1 and name in schema.zones
        ]
        remarks += [
            f"Left out column {name!r}: nearly all its values differ, so it looks like an ID. "
            "To keep it, make it categorical (--categorical)."
            for name in schema.left_out
        ]
        remarks += [
            f"Column {name!r} has more digits than XGBoost's float32, so many of its values become equal. "
            "If their differences matter, subtract an offset, or make it a date or a category."
            for name in sorted(self.blurred)
        ]
        if len(schema.classes) > MANY_CLASSES:
            remarks.append(f"There are {len(schema.classes):,} classes, each with trees of its own. {QUANTITY_ADVICE}")
        return remarks

    def check_against(self, schema: Schema, what: str) -> None:
        """Refuse data that a model with `schema` can't be trained or evaluated on."""
        self.check_labels(schema.task)
        if not self.sparse:
            schema.positions(self.names, self.width, what)
        if lost := self.ids.intersection(schema.columns):
            raise InputError(f"Column {listing(sorted(lost))} of {what} was taken for an ID when it was placed.")
        if schema.classes and self.labels is not None:
            known = set(schema.classes)
            if unknown := [label for label in self.labels.tolist() if label not in known]:
                raise InputError(
                    f"The labels {listing(unknown)} in {what} aren't among the classes {listing(schema.classes)}."
                )


def same_columns(first: Sequence[str], names: Sequence[str], where: str) -> list[int]:
    """Match a later piece's columns to the first piece's."""
    order = positions(first, names, where)
    if len(names) > len(first):
        extra = [names[position] for position in sorted(set(range(len(names))) - set(order))]
        raise InputError(f"Column {listing(extra)} is in {where} but not in the rows before it. See --drop.")
    return order


def check_width(width: int, *, sparse: bool) -> None:
    most = MAX_SPARSE_COLUMNS if sparse else MAX_COLUMNS
    if width > most:
        kind = "sparse" if sparse else "dense"
        raise InputError(f"The data has {width:,} columns; the limit for {kind} data is {most:,}.")
