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


def spans(starts: Array, lengths: Array) -> Array:
    """The ranges from each start, of each length, joined."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


def batches(costs: Array, budget: int) -> Iterator[slice]:
    """Consecutive slices, each of which costs at most the budget and one item more."""
    spent = np.cumsum(costs)
    cuts = np.searchsorted(spent, np.arange(0, spent[-1] if len(spent) else 0, budget), "right")
    return itertools.starmap(slice, itertools.pairwise([*np.unique(cuts).tolist(), len(costs)]))


def grouped(height: int, slots: Indices, items: Indices, values: Array | None = None) -> Rows:
    """The entries by slot, and within a slot in their given order."""
    offsets, columns, order = _group(height, slots, items, values)
    return Rows(offsets, columns, None if values is None else values[order])


def compress(
    height: int, slots: Indices, columns: Indices, values: Array | None, duplicates: str = "sum"
) -> Rows:
    """Entries in any order as rows. Those in one place merge as `duplicates` says."""
    from herds.sparse import loops

    offsets, columns, order = _group(height, slots, columns, values)
    scratch = np.empty((2, np.diff(offsets).max(initial=0) + 16), np.uint64)
    repeats = loops.sort_rows(offsets, columns, order, scratch)
    rows = Rows(offsets, columns, None if values is None else values[order])
    return _merge_repeats(rows, duplicates) if repeats else rows


def _group(
    height: int, slots: Indices, items: Indices, values: Array | None
) -> tuple[Array, Indices, Array]:
    from herds.sparse import loops

    offsets, out = np.zeros(height + 2, np.int64), np.empty_like(items)
    order = np.empty(0 if values is None else len(items), np.int64)
    loops.group(slots, items, offsets, out, order)
    return offsets[:-1], out, order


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
