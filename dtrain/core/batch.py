"""The one form in which rows travel and are stored, and where a stream of rows is cut."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dtrain.core.zones import Zoned

# Modules that a rank loads, such as this one, import Arrow only to handle text: it adds 25 MiB to each rank.
if TYPE_CHECKING:
    import pyarrow as pa

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any  # float32, rows by columns: a column-major array, or SciPy CSR
Rows: TypeAlias = slice | Array

FIRST_ROWS, _MOST_ROWS, _FEWEST_ROWS = 1 << 14, 1 << 16, 64
_MOST_CELLS = 1 << 21
_LONG_NAME_BYTES = 128


@dataclass(frozen=True)
class Coded:
    """Text or categories, as positions in `names`; -1 is missing.

    Each batch has its own names, so that batches can be made anywhere and in any order.
    """

    codes: Array
    names: pa.Array
    declared: bool = False  # the user made it categorical, so it is never taken for an ID
    dtype: str = "str"  # or the Arrow type that the names had, if they were numbers or booleans

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Rows) -> Coded:
        return replace(self, codes=self.codes[rows])

    @property
    def is_long(self) -> bool:
        """Whether its names are so long that a batch's worth of them could fill memory."""
        return bool(self.names.nbytes > _LONG_NAME_BYTES * len(self.names) > 0)

    def positions_in(self, vocabulary: pa.Array) -> Array:
        """Return each row's position in `vocabulary`: -1 if missing, -2 if it isn't there."""
        import pyarrow.compute as pc

        found = pc.index_in(self.names, value_set=vocabulary).fill_null(-2).to_numpy()
        positions: Array = np.append(found, np.int32(-1))[self.codes]
        return positions


Column: TypeAlias = Coded | Array


@dataclass(frozen=True)
class Batch:
    names: tuple[str, ...] | None  # None: columns are known by position
    x: Matrix
    # By position, the columns that aren't plain numbers: text, or dates as float64 seconds.
    # Their place in `x` is empty.
    special: Mapping[int, Column]
    # The columns that aren't features, by role: label, weight, margin, group, lower, upper, row.
    roles: Mapping[str, Column]
    # By position, the time zones of the dates in `special` that have any.
    zoned: Mapping[int, Zoned] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return int(self.x.shape[0])

    def __getitem__(self, rows: Rows) -> Batch:
        return Batch(
            self.names,
            take(self.x, rows),
            {position: column[rows] for position, column in self.special.items()},
            {role: column[rows] for role, column in self.roles.items()},
            {position: replace(z, offset_seconds=z.offset_seconds[rows]) for position, z in self.zoned.items()},
        )

    def with_columns(self, names: tuple[str, ...], order: Sequence[int]) -> Batch:
        """Return the same rows with only the columns at the positions `order`, renamed to `names`."""

        def moved(by_position: Mapping[int, Any]) -> dict[int, Any]:
            return {new: by_position[old] for new, old in enumerate(order) if old in by_position}

        return Batch(names, self.x.T[list(order)].T, moved(self.special), self.roles, moved(self.zoned))


def is_sparse(x: object) -> bool:
    """Return whether `x` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(x, "tocsr")


def unique(values: Array) -> Array:
    """Return the sorted distinct values. np.unique hashes integers, which is several times slower."""
    values = np.sort(values, axis=None)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def take(x: Matrix, rows: Rows) -> Matrix:
    if is_sparse(x):
        return x[rows]
    return np.asfortranarray(x[rows]) if isinstance(rows, slice) else x.T.take(rows, axis=1).T


def stack(parts: Sequence[Matrix]) -> Matrix:
    if not is_sparse(parts[0]):
        return np.concatenate([part.T for part in parts], axis=1).T
    from scipy import sparse

    width = max(part.shape[1] for part in parts)
    return sparse.vstack([widen(part, width) for part in parts], format="csr")


def widen(x: Matrix, width: int) -> Matrix:
    """Give a sparse matrix `width` columns. A LIBSVM piece is only as wide as its last entry."""
    if x.shape[1] > width:
        return x[:, :width]
    return type(x)((x.data, x.indices, x.indptr), shape=(x.shape[0], width))


def merged_names(first: pa.Array, later: pa.Array) -> tuple[pa.Array, Array]:
    """Append the later names that are new, and return where each later name now is. Only `later` is hashed."""
    import pyarrow as pa
    import pyarrow.compute as pc

    places = np.full(len(later) + 1, -1, np.int32)
    places[pc.index_in(first, value_set=later).fill_null(-1).to_numpy()] = np.arange(len(first))
    new = np.flatnonzero(places[:-1] < 0)
    places[new] = len(first) + np.arange(len(new))
    return pa.concat_arrays([first, later.take(new)]) if len(new) else first, places[:-1]


def join(parts: Sequence[Column]) -> Column:
    coded = [part for part in parts if isinstance(part, Coded)]
    if len(parts) == 1:
        return parts[0]
    if not coded:
        return np.concatenate([np.asarray(part) for part in parts])
    names, codes = coded[0].names, []
    for part in parts:
        if not isinstance(part, Coded):  # a piece in which a text column is wholly missing can't know that it is text
            codes.append(np.full(len(part), -1, np.int32))
        elif part.names is names:
            codes.append(part.codes)
        else:
            names, places = merged_names(names, part.names)
            codes.append(np.append(places, np.int32(-1))[part.codes])
    return replace(coded[0], codes=np.concatenate(codes), names=names)


def concat(batches: Sequence[Batch]) -> Batch:
    first = batches[0]
    if len(batches) == 1:
        return first
    special = {
        position: join([b.special.get(position, np.full(b.rows, np.nan)) for b in batches])
        for position in sorted({position for b in batches for position in b.special})
    }
    roles = {role: join([b.roles[role] for b in batches]) for role in first.roles}
    zoned = {
        position: Zoned.joined([b.zoned.get(position) for b in batches], [b.rows for b in batches])
        for position in {position for b in batches for position in b.zoned}
    }
    return Batch(first.names, stack([b.x for b in batches]), special, roles, zoned)


def batch_rows(done: int, x: Matrix) -> int:
    """Return the length of the batch that starts at row `done` of a table as wide as `x`.

    It depends on nothing else, so bins are the same for any workers and any split into files.
    Early batches are short, which lets small data spread evenly.
    """
    return _batch_rows(done, x.shape[1], is_sparse(x))


def _batch_rows(done: int, width: int, sparse: bool) -> int:
    rows = min(max(done // 32, FIRST_ROWS), _MOST_ROWS, _MOST_CELLS // (64 if sparse else max(width, 1)))
    return max(rows, _FEWEST_ROWS)


def _rows_needed_to_cut(size: int) -> int:
    """Return how many rows must be left for a batch of `size` to be cut off. A shorter tail joins the batch."""
    return size * 5 // 4


def standard_spans(rows: int, width: int, *, sparse: bool) -> Iterator[range]:
    """Yield the rows of each batch that `rebatch` would make of a whole table."""
    done = 0
    while rows - done >= _rows_needed_to_cut(size := _batch_rows(done, width, sparse)):
        yield range(done, done := done + size)
    yield range(done, rows)


def rebatch(pieces: Iterable[Batch]) -> Iterator[Batch]:
    """Cut pieces of any length at the standard places. A short tail joins the last batch."""
    held: list[Batch] = []
    done = waiting = 0
    for piece in pieces:
        if not piece.rows:
            continue
        held.append(piece)
        waiting += piece.rows
        # Pieces may each repeat the same long names. Joining those of one batch early doesn't change the batch.
        start, size = waiting - sum(part.rows for part in held[-2:]), batch_rows(done, held[0].x)
        one_batch = waiting <= size or size <= start < waiting < _rows_needed_to_cut(size)
        if one_batch and any(isinstance(column, Coded) and column.is_long for column in piece.special.values()):
            held[-2:] = [concat(held[-2:])]
        while held and waiting >= _rows_needed_to_cut(size := batch_rows(done, held[0].x)):
            parts, need = [], size
            while need:
                part = held.pop(0)
                if part.rows > need:
                    held.insert(0, part[need:])
                    part = part[:need]
                parts.append(part)
                need -= part.rows
            yield concat(parts)
            done, waiting = done + size, waiting - size
    if held:
        yield concat(held)
