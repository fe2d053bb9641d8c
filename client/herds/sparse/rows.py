"""One PE's rows of a matrix, in compressed sparse row form. Nothing here communicates."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.uint32]

SIDE_MAX = 2**32 - 1  # Rows or columns. Narrow indices halve memory and traffic.
DUPLICATES = ("sum", "min", "first")


class Rows(NamedTuple):
    """Slot `k` is `columns[offsets[k]:offsets[k + 1]]`, with the `values` beside them, if any.

    On PE `p`, slot `k` holds the matrix's row `k * npes + p`. Its columns ascend without repeats.
    """

    offsets: NDArray[np.int64]
    columns: Indices
    values: Array | None = None

    @classmethod
    def of(cls, lengths: Array, columns: Indices, values: Array | None = None) -> Rows:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
        return cls(offsets, columns, values)

    @property
    def height(self) -> int:
        return len(self.offsets) - 1

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def entry_rows(self, pe: int = 0, npes: int = 1) -> Indices:
        """Each entry's slot; or, given the PE and their number, its row in the matrix."""
        numbers = np.arange(pe, pe + self.height * npes, npes).astype(np.uint32)
        return np.repeat(numbers, self.lengths())

    def numbers(self) -> Array:
        """The values, which for a pattern are ones."""
        return np.ones(len(self.columns), np.int64) if self.values is None else self.values

    def where(self, keep: NDArray[np.bool_]) -> Rows:
        """Only the entries that `keep` marks."""
        kept = np.flatnonzero(keep)
        values = None if self.values is None else self.values[kept]
        return Rows(np.searchsorted(kept, self.offsets), self.columns[kept], values)

    def take(self, slots: Array) -> Rows:
        """These rows, in this order."""
        from herds.sparse import loops

        offsets = Rows.of(self.lengths().take(slots), self.columns).offsets
        columns, order = outputs(offsets[-1], self.values)
        loops.take_rows(self.offsets.take(slots), self.columns, offsets, columns, order)
        return Rows(offsets, columns, moved(self.values, order))

    def sort(self) -> bool:
        """Sort each row in place, stably, and say whether one repeats a column."""
        from herds.sparse import loops

        order = np.arange(0 if self.values is None else len(self.values))
        scratch = np.empty((2, self.lengths().max(initial=0) + loops.RUN), np.uint64)
        repeats = loops.sort_rows(self.offsets, self.columns, order, scratch)
        if self.values is not None:
            self.values[:] = self.values.take(order)
        return repeats


def outputs(count: int, values: Array | None) -> tuple[Indices, NDArray[np.int64]]:
    """Room for a loop to move `count` entries to, and to note where their values are."""
    return np.empty(count, np.uint32), np.empty(0 if values is None else count, np.int64)


def moved(values: Array | None, order: NDArray[np.int64]) -> Array | None:
    return None if values is None else values.take(order)


def spans(starts: Array, lengths: Array) -> Array:
    """The ranges from each start, of each length, joined."""
    ends = np.cumsum(lengths)
    joined = np.repeat(starts - ends + lengths, lengths)
    joined += np.arange(len(joined))
    return joined


def batches(costs: Array, budget: int) -> Iterator[slice]:
    """Consecutive slices, each of which costs at most the budget and one item more."""
    spent = np.cumsum(costs)
    cuts = np.searchsorted(spent, np.arange(0, spent[-1] if len(spent) else 0, budget), "right")
    return itertools.starmap(slice, itertools.pairwise([*np.unique(cuts).tolist(), len(costs)]))


def grouped(height: int, slots: Indices, items: Indices, values: Array | None = None) -> Rows:
    """The entries by slot, and within a slot in their given order."""
    from herds.sparse import loops

    offsets, (columns, order) = np.zeros(height + 2, np.int64), outputs(len(items), values)
    loops.group(slots, items, offsets, columns, order)
    return Rows(offsets[:-1], columns, moved(values, order))


def compress(
    height: int, slots: Indices, columns: Indices, values: Array | None, duplicates: str = "sum"
) -> Rows:
    """Entries in any order as rows. Those in one place merge as `duplicates` says."""
    rows = grouped(height, slots, columns, values)
    return _merge_repeats(rows, duplicates) if rows.sort() else rows


def _merge_repeats(rows: Rows, duplicates: str) -> Rows:
    is_first = np.ones(len(rows.columns) + 1, np.bool_)
    np.not_equal(rows.columns[1:], rows.columns[:-1], out=is_first[1:-1])
    is_first[rows.offsets] = True
    is_first = is_first[:-1]
    if rows.values is None or duplicates == "first":
        return rows.where(is_first)
    merge = np.add if duplicates == "sum" else np.minimum
    values = merge.reduceat(rows.values, np.flatnonzero(is_first), dtype=rows.values.dtype)
    return rows._replace(values=None).where(is_first)._replace(values=values)
