"""Whether a series of measurements is growing, in spite of noise and one-off steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_FEWEST_POINTS, _MOST_POINTS = 5, 1000


@dataclass(frozen=True)
class Trend:
    growth_per_fit: float  # the median slope over all pairs of points (Theil-Sen)
    steady: bool  # the first half and the second both rise, which a single step up doesn't make them do
    growth: float  # what that slope adds up to over the whole series


def trend(values: Sequence[float]) -> Trend:
    if len(values) < _FEWEST_POINTS:
        return Trend(0, False, 0)
    series, middle = np.asarray(values, float), len(values) // 2
    slope = _slope(series)
    steady = slope > 0 and min(_slope(series[: middle + 1]), _slope(series[middle:])) > slope / 4
    return Trend(slope, bool(steady), slope * (len(values) - 1))


def steady_growth(values: Sequence[float], at_least: float) -> Trend | None:
    """Return the trend of the whole series or of its latest points, if it has steadily added `at_least`."""
    for span in (len(values), 32, 8):
        if len(recent := values[-span:]) and max(recent) - min(recent) >= at_least:
            found = trend(recent)
            if found.steady and found.growth >= at_least:
                return found
    return None


def _slope(series: np.ndarray) -> float:
    places = np.unique(np.linspace(0, len(series) - 1, _MOST_POINTS).astype(int))
    first, second = (places[side] for side in np.triu_indices(len(places), 1))
    return float(np.median((series[second] - series[first]) / (second - first)))
