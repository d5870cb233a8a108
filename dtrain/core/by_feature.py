"""Parameters that name or number the caller's columns, restated for the features that the booster sees.

The two differ when an ID column is left out, when a date becomes five features, or when a model that is trained
further has its columns in another order.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dtrain.core.batch import Array
from dtrain.core.schema import DATE_PARTS, Schema, positional_names, positions
from dtrain.errors import InputError

CONSTRAINTS = ("monotone_constraints", "interaction_constraints")


class ColumnMap:
    """Finds the features that come from each of the caller's columns."""

    def __init__(self, schema: Schema, offered: Sequence[str]) -> None:
        """`offered` names the caller's columns in the caller's order. It is empty for sparse data."""
        self._schema = schema
        self._offered = list(offered or schema.columns)
        unnamed = tuple(offered) == positional_names(len(offered)) and not set(schema.columns) <= set(offered)
        places = schema.positions(None if unnamed else self._offered, len(self._offered))
        self._parts = date_parts(schema)
        self._features = {place: [own, *self._parts.get(own, ())] for own, place in enumerate(places)}

    def constraints(self, params: Mapping[str, Any]) -> dict[str, str]:
        """Restate whichever constraints `params` holds, as the text that XGBoost parses."""
        restated = {}
        for name, restate in zip(CONSTRAINTS, (self._monotone, self._interactions), strict=True):
            if (given := params.get(name)) is None:
                continue
            try:
                restated[name] = restate(ast.literal_eval(given) if isinstance(given, str) else given)
            except (InputError, ValueError, TypeError, SyntaxError) as error:
                raise InputError(f"{name} is {given!r}, which can't be used: {error}") from None
        return restated

    def weights(self, given: Array) -> Array:
        """Give each feature the `feature_weights` entry of its column."""
        if given.shape != (len(self._offered),):
            raise InputError(f"feature_weights has {given.size} entries, but X has {len(self._offered)} columns.")
        weights = np.zeros(len(self._schema.features), np.float32)
        for place, features in self._features.items():
            weights[features] = given[place]
        return weights

    def _monotone(self, given: Any) -> str:
        directions = [0] * len(self._schema.features)
        for column, direction in given.items() if isinstance(given, Mapping) else enumerate(np.atleast_1d(given)):
            if direction not in (-1, 0, 1):
                raise ValueError("each direction must be 1, -1 or 0.")
            for own in self._features_of(column)[:1]:
                directions[own] = int(direction)
        return f"({','.join(map(str, directions))})"

    def _interactions(self, given: Any) -> str:
        groups = [[feature for column in group for feature in self._features_of(column)] for group in given]
        listed = {feature for group in groups for feature in group}
        # A column that no group lists interacts only with itself, and a date's parts are all one column.
        groups += [[own, *parts] for own, parts in self._parts.items() if groups and own not in listed]
        return str([group for group in groups if group])

    def _features_of(self, column: Any) -> list[int]:
        """The features of a column, given by name or position. A date's part, such as "day.hour", may be named too."""
        if not isinstance(column, str):
            if not 0 <= column < len(self._offered):
                raise ValueError(f"X has {len(self._offered)} columns, counted from 0, so there is no column {column}.")
            return self._features.get(int(column), [])
        for names in (list(self._schema.features), self._schema.xgboost_names or []):
            if column in names and column not in self._offered:
                return [names.index(column)]
        return self._features.get(positions([column], self._offered, "X")[0], [])


def date_parts(schema: Schema) -> dict[int, range]:
    """The positions of each date's month, day, weekday and hour, by the position of the date's own feature."""
    first, count = len(schema.columns), len(DATE_PARTS)
    return {
        list(schema.columns).index(date): range(first + number * count, first + (number + 1) * count)
        for number, date in enumerate(schema.dates)
    }


def muted_features(schema: Schema, monotone: str) -> tuple[int, ...]:
    """The parts of dates that have a monotone constraint. A split on the month or the hour would break it."""
    directions = np.atleast_1d(ast.literal_eval(monotone))
    return tuple(part for own, parts in date_parts(schema).items() if directions[own : own + 1].any() for part in parts)
