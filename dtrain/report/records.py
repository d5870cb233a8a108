"""The reports that users get: recorded facts, with methods that show them.

Pickled estimators name these classes by this module, and likewise those in `__all__`.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dtrain.report.facts import (
    CrossValidationFacts,
    Facts,
    FitFacts,
    Memory,
    Recovery,
    Round,
    SearchFacts,
    SoakFacts,
    WorkerShare,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

__all__ = [
    "CrossValidationReport",
    "FitReport",
    "Memory",
    "Recovery",
    "Report",
    "Round",
    "SearchReport",
    "SoakReport",
    "WorkerShare",
]


class Report(Facts):
    def to_frame(self) -> pd.DataFrame:
        """Return a frame with a row for each round, fold, trial or iteration."""
        from dtrain.report.frames import frame

        return frame(self)

    def plot(self) -> Figure:
        """Draw memory over time, and the learning curves."""
        from dtrain.report.plots import figure

        return figure(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that works offline."""
        from dtrain.report.page import save_page

        save_page(self, path)

    def _repr_html_(self) -> str:
        from dtrain.report.page import compact

        return compact(self)


class FitReport(FitFacts, Report):
    """What happened in one fit."""


@dataclass
class CrossValidationReport(CrossValidationFacts, Report):
    """Each fold's scores, and the report of its fit."""

    fits: Sequence[FitReport] = field(default_factory=list)


@dataclass(repr=False)
class SearchReport(SearchFacts, Report):
    """Each trial of a search, and the report of the best one's fit."""

    fit: FitReport | None = None


@dataclass(repr=False)
class SoakReport(SoakFacts, Report):
    """The measurements after each iteration of a soak test, and each process's growth."""

    # These are for a test with many clients at once.
    clients: int = 0
    turns: dict[str, int] = field(default_factory=dict)  # how many ended in each way
    checks: dict[str, str] = field(default_factory=dict)  # what has held, by subject
