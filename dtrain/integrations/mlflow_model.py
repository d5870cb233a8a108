"""What MLflow runs to score with a logged model. Logged models name this module, so it must stay where it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dtrain.core.model import Model
from dtrain.core.output import Output
from dtrain.errors import InputError
from dtrain.read.encode import Encoder
from dtrain.read.tables import Tables

# All the packages that this module needs in order to score. Dask is not among them.
REQUIREMENTS = ("numpy", "pandas", "pyarrow", "scipy", "xgboost", "xxhash")


@dataclass(frozen=True)
class LoggedModel:
    model: Model
    output: Output

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        """Score raw rows in this process."""
        model, output = self.model, self.output
        batches = Tables(self._with_dates(model_input), {}).pieces(Encoder(model.schema))
        scores = [model.scores(batch, [output])[0].values for batch in batches]
        return output.present(np.concatenate(scores) if scores else model.blank(output), model.schema)

    def _with_dates(self, rows: Any) -> Any:
        """Parse the dates that have come as text, as they do in a request to MLflow's server."""
        if not isinstance(rows, pd.DataFrame):
            return rows
        texts = [name for name in self.model.schema.dates if name in rows and rows[name].dtype.kind == "O"]
        return rows.assign(**{name: _dates(rows[name]) for name in texts})


def _dates(texts: pd.Series) -> pd.Series:
    # With offsets they are instants, which may differ in offset. Without, they are read on the clock as written.
    has_offsets = texts.dropna().astype(str).str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d(?::?\d\d)?)$")
    if has_offsets.any() and not has_offsets.all():
        raise InputError(f"Some times in column {texts.name!r} have a UTC offset and others don't. Give all or none.")
    try:
        return pd.to_datetime(texts, format="ISO8601", utc=bool(has_offsets.any()))
    except ValueError:
        raise InputError(f"Column {texts.name!r} must hold dates, or text such as 2024-05-31T14:30:00.") from None


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> LoggedModel:
    """Load a model file. MLflow calls this by its name."""
    kind = (model_config or {}).get("output", "value")
    if kind not in ("value", "proba", "margin"):
        raise InputError(f'The model\'s output is {kind!r}; it must be "value", "proba" or "margin".')
    model = Model.load(path)
    model.check(output := Output(kind))
    return LoggedModel(model, output)
