"""Time zones of date columns, and moving times from the clock they came on to the model's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_UTC_SPELLINGS = {"utc", "etc/utc", "gmt", "etc/gmt", "z", "+00:00", "-00:00"}


@dataclass(frozen=True)
class Zoned:
    """The zones and UTC offsets of a date column, which turn its clock times back into instants."""

    zones: frozenset[str]  # every zone that the rows may be in
    offset_seconds: NDArray[np.float32]  # how far each row's clock is ahead of UTC; NaN if it names no zone

    @classmethod
    def in_zone(cls, zone: str, offset_seconds: NDArray[np.floating]) -> Zoned:
        return cls(frozenset(["UTC" if zone.lower() in _UTC_SPELLINGS else zone]), offset_seconds.astype(np.float32))

    @classmethod
    def at_offsets(cls, offset_seconds: NDArray[np.floating]) -> Zoned | None:
        """Describe times that give only their offsets, as text does. Return None if none gives one."""
        minutes = np.unique(offset_seconds[~np.isnan(offset_seconds)] // 60).astype(int).tolist()
        zones = [f"{'-' if m < 0 else '+'}{abs(m) // 60:02}:{abs(m) % 60:02}" if m else "UTC" for m in minutes]
        return cls(frozenset(zones), offset_seconds.astype(np.float32)) if zones else None

    @classmethod
    def joined(cls, parts: Sequence[Zoned | None], lengths: Sequence[int]) -> Zoned:
        """Join consecutive pieces, where None stands for a piece with no zone."""
        offsets = [
            part.offset_seconds if part else np.full(rows, np.nan, np.float32)
            for part, rows in zip(parts, lengths, strict=True)
        ]
        return cls(frozenset(zone for part in parts if part for zone in part.zones), np.concatenate(offsets))

    def on_clock_of(self, zone: str, seconds: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return what a clock in `zone` showed at these times. A time that names no zone stays as it is."""
        if self.zones == {zone}:
            return seconds
        import pyarrow as pa
        import pyarrow.compute as pc

        instants = np.floor(np.nan_to_num(seconds - self.offset_seconds)).astype(np.int64)
        local = pc.local_timestamp(pa.array(instants, pa.timestamp("s", zone))).cast(pa.int64()).to_numpy()
        moved: NDArray[np.float64] = seconds + np.nan_to_num(local - instants - self.offset_seconds)
        return moved


def common_zone(zones: Collection[str]) -> str:
    """Return the zone that a model uses for a column: its only zone, or else UTC, whatever the rows' order."""
    return next(iter(zones)) if len(zones) == 1 else "UTC"
