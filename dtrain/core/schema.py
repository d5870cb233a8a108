"""What a model expects of its input, and how that is stored with the model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from dtrain.core.batch import Array
from dtrain.core.habits import ColumnFormat, FileHabits
from dtrain.errors import InputError, listing

if TYPE_CHECKING:
    import pyarrow as pa

FORMAT_VERSION = 2
# A date's own feature is days since 1970; these follow all the columns.
DATE_PARTS = ("month", "day", "weekday", "hour")

Task: TypeAlias = Literal["classify", "regress", "rank"]


@dataclass(frozen=True)
class Categories:
    names: Sequence[str]
    dtype: str = "str"  # the Arrow type that the names had, if they were numbers or booleans

    @cached_property
    def array(self) -> pa.Array:
        import pyarrow as pa

        return pa.array(self.names, pa.string())

    @cached_property
    def lookup(self) -> frozenset[str]:
        return frozenset(self.names)


@dataclass(frozen=True)
class Schema:
    task: Task
    columns: Sequence[str]
    named: bool = True  # False: the input had no names, and `columns` are f0, f1, ...
    categories: Mapping[str, Categories] = field(default_factory=dict)
    coded: Sequence[str] = ()  # numbers that `feature_types` declares to be category codes
    dates: Sequence[str] = ()
    left_out: Sequence[str] = ()
    missing: float | None = None
    classes: Sequence[str | float] = ()
    classes_dtype: str = "int64"
    multilabel: bool = False
    file: FileHabits = field(default_factory=FileHabits)
    # The time zone of each date column that had one. Other date columns keep their own clock times.
    zones: Mapping[str, str] = field(default_factory=dict)

    @property
    def features(self) -> dict[str, str]:
        """Each feature's name, and whether it is "numeric" or "categorical"."""
        categorical = {*self.categories, *self.coded}
        kinds = {name: "categorical" if name in categorical else "numeric" for name in self.columns}
        for name in (f"{date}.{part}" for date in self.dates for part in DATE_PARTS):
            while name in kinds:
                name += "_"
            kinds[name] = "numeric"
        return kinds

    @property
    def xgboost_names(self) -> list[str] | None:
        """The features' names, less the three characters that XGBoost refuses."""
        escapes = str.maketrans({"[": "%5B", "]": "%5D", "<": "%3C"})
        return [name.translate(escapes) for name in self.features] if self.named else None

    @property
    def xgboost_types(self) -> list[str]:
        return ["c" if kind == "categorical" else "float" for kind in self.features.values()]

    @cached_property
    def class_array(self) -> Array:
        return np.array(self.classes, dtype=self.classes_dtype)

    def positions(self, names: Sequence[str] | None, width: int, where: str = "the data") -> Sequence[int]:
        """Return the position of each of the model's columns in an input, matching by name if both have names."""
        if names is not None and self.named:
            return positions(self.columns, names, where)
        if width == len(self.columns):
            return range(width)
        if not self.named and width == len(self.columns) + len(self.left_out):
            return positions(self.columns, positional_names(width), where)
        raise InputError(f"The model takes {len(self.columns):,} columns, but {where} has {width:,}.")

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> Schema:
        fields = json.loads(text)
        if (version := fields.pop("format")) > FORMAT_VERSION:
            raise InputError(
                f"The model has format {version}, but this dtrain reads up to {FORMAT_VERSION}. Upgrade dtrain."
            )
        fields["categories"] = {name: Categories(**value) for name, value in fields["categories"].items()}
        # Format 1 has no zones and fewer habits. Their defaults leave each file to show them, as format 1 did.
        formats = {name: ColumnFormat(**form) for name, form in fields["file"].pop("formats", {}).items()}
        fields["file"] = FileHabits(**fields["file"], formats=formats)
        return cls(**fields)


def positional_names(width: int) -> tuple[str, ...]:
    return tuple(f"f{position}" for position in range(width))


def positions(wanted: Sequence[str], names: Sequence[str], where: str) -> list[int]:
    """Find columns by name. Letter case and outer spaces count only where they tell two apart."""
    exact = {name: position for position, name in enumerate(names)}
    if absent := [name for name in wanted if name not in exact]:
        claimed = set(wanted)
        spare = [name for name in names if name not in claimed]
        loose = [name.strip().casefold() for name in spare]
        for name in absent:
            if loose.count(key := name.strip().casefold()) == 1:
                exact[name] = exact[spare[loose.index(key)]]
        if absent := [name for name in absent if name not in exact]:
            raise InputError(f"No column {listing(absent)} in {where}, which has {listing(names, 30)}.")
    return [exact[name] for name in wanted]
