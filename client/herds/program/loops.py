"""The inner loops of `gather` and `scatter_add`. Importing this module imports numba.

A loop that takes `slots` stops at one that is out of range, and returns how many it has done. All
subscripts are unsigned, which spares them numba's test for negative indices.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from herds.program.columns import Array
from herds.program.compiled import compiled, prefetch

_ONE = np.uint64(1)
_AHEAD = 32
_CACHED_ITEMS = 1 << 22  # In a smaller table, prefetching costs more than it saves.


@compiled
def deal(
    indices: Array, first: int, lengths: Array, slots: Array, positions: Array | None, fill: Array
) -> tuple[int, int]:
    """Append each index's slot, and its position counted from `first`, to its PE's row.

    Returns how many were dealt and the PE whose row is then full. That is -1 if none is, which
    before the end means that the next index is out of range.
    """
    npes = np.uint64(len(lengths))
    capacity = np.uint64(slots.shape[1])
    limit = np.uint64(0)
    for length in lengths:
        limit = max(limit, length * npes)
    reciprocal = 1.0 / npes
    for i in range(len(indices)):
        index = indices[np.uint64(i)]
        if np.uint64(index) >= limit:
            return i, -1
        # The half keeps rounding errors from crossing an integer, for indices below 2**50.
        slot = np.uint64(np.int64((index + 0.5) * reciprocal))
        pe = np.uint64(index) - slot * npes
        if slot >= lengths[pe]:
            return i, -1
        at = fill[pe]
        slots[pe, at] = slot
        if positions is not None:
            positions[pe, at] = first + i
        fill[pe] = at + _ONE
        if at + _ONE == capacity:
            return i + 1, int(np.int64(pe))
    return len(indices), -1


@compiled
def add_one_value(local: Array, slots: Array, value: Any) -> int:
    for i in range(len(slots)):
        if len(local) > _CACHED_ITEMS:
            prefetch(local, slots[min(i + _AHEAD, len(slots) - 1)])
        slot = np.uint64(slots[i])
        if slot >= np.uint64(len(local)):
            return i
        local[slot] += value
    return len(slots)


@compiled
def add_values(local: Array, slots: Array, values: Array) -> int:
    for i in range(len(slots)):
        if len(local) > _CACHED_ITEMS:
            prefetch(local, slots[min(i + _AHEAD, len(slots) - 1)])
        slot = np.uint64(slots[i])
        if slot >= np.uint64(len(local)):
            return i
        local[slot] += values[i]
    return len(slots)


@compiled
def take(source: Array, slots: Array, out: Array) -> int:
    for i in range(len(slots)):
        if len(source) > _CACHED_ITEMS:
            prefetch(source, slots[min(i + _AHEAD, len(slots) - 1)])
        slot = np.uint64(slots[i])
        if slot >= np.uint64(len(source)):
            return i
        out[i] = source[slot]
    return len(slots)


@compiled
def put(out: Array, positions: Array, values: Array) -> None:
    for i in range(len(positions)):
        out[positions[i]] = values[i]
