"""The columns that the caller gave a model, as opposed to the features that its booster sees.

The two differ when an ID column is left out, and when a date becomes five features.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np

from dtrain.core.batch import Array
from dtrain.core.by_feature import date_parts
from dtrain.core.model import Model
from dtrain.core.schema import positional_names

# Apart from the schema, so that releases which don't know it can still open the model.
_ATTRIBUTE = "dtrain_inputs"


def save_input_columns(model: Model, offered: Sequence[str]) -> None:
    """Store the caller's columns in the booster, if its schema doesn't already list them all in that order."""
    own = model.schema.columns
    differs = list(offered) != list(own) and set(own) <= set(offered)
    model.booster.set_attr(**{_ATTRIBUTE: json.dumps(list(offered)) if differs else None})


def input_columns(model: Model) -> list[str]:
    """Return the caller's columns. A model of release 0.1.0 doesn't know where its IDs stood, so they come last."""
    saved = model.booster.attr(_ATTRIBUTE)
    return json.loads(saved) if saved else [*model.schema.columns, *model.schema.left_out]


def input_importances(model: Model, kind: str | None) -> Array:
    """Return each of the caller's columns' share of an XGBoost `importance_type`. A date's splits count together."""
    schema, booster = model.schema, model.booster
    places = {name: place for place, name in enumerate(input_columns(model))}
    owners = [places[name] for name in schema.columns]
    owners += [owners[date] for date, parts in date_parts(schema).items() for _ in parts]

    def total(kind: str) -> Array:
        scores = booster.get_score(importance_type=kind)
        values = np.array([scores.get(name, 0.0) for name in booster.feature_names or positional_names(len(owners))])
        sums = np.zeros((len(places), *values.shape[1:]))
        np.add.at(sums, owners, values)
        return sums

    kind = kind or ("weight" if model.kinds["booster"] == "gblinear" else "gain")
    values = total(f"total_{kind}") / np.maximum(total("weight"), 1) if kind in ("gain", "cover") else total(kind)
    return np.asarray(values / (values.sum() or 1), np.float32)
