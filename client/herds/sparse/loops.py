"""The inner loops over compressed rows. Importing this module imports numba.

Indices are always uint32 and offsets int64. Values never enter a loop that only moves them: it
fills `order` with where each entry came from, or is given an empty one. So each compiles once.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

_RUN = 16  # So many keys are sorted without a branch, by counting the smaller ones in vectors.
_HALF = np.uint64(32)
_LAST = np.uint64(2**64 - 1)


@njit(cache=True, nogil=True)
def group(
    slots: NDArray[np.uint32],
    items: NDArray[np.uint32],
    offsets: NDArray[np.int64],
    out: NDArray[np.uint32],
    order: NDArray[np.int64],
) -> None:
    """A stable counting sort of `items` by slot. `offsets` is zeroed, with one item to spare."""
    ends = offsets[1:]
    counts = offsets[2:]
    for slot in slots:
        counts[slot] += 1
    for i in range(1, len(offsets)):
        offsets[i] += offsets[i - 1]
    for i in range(len(slots)):
        at = np.uint64(ends[slots[i]])
        ends[slots[i]] += 1
        out[at] = items[i]
        if len(order):
            order[at] = i


@njit(cache=True, nogil=True)
def sort_rows(
    offsets: NDArray[np.int64],
    columns: NDArray[np.uint32],
    order: NDArray[np.int64],
    scratch: NDArray[np.uint64],
) -> bool:
    """Sort each row, stably, and say whether one repeats a column.

    `scratch` has two rows, each longer than the longest row by a run.
    """
    repeats = False
    keys, spare = scratch[0], scratch[1]
    for row in range(len(offsets) - 1):
        start, count = np.uint64(offsets[row]), np.uint64(offsets[row + 1] - offsets[row])
        for i in range(count):
            spare[i] = np.uint64(columns[start + i]) << _HALF | i
        for j in range(_RUN):
            spare[count + np.uint64(j)] = _LAST
        for i in range(count):
            run = i & ~np.uint64(_RUN - 1)
            rank = run
            for j in range(_RUN):
                rank += np.uint64(spare[run + np.uint64(j)] < spare[i])
            keys[rank] = spare[i]
        if count > _RUN:
            _merge_runs(keys, spare, np.int64(count))
        previous = _LAST
        for i in range(count):
            column = keys[i] >> _HALF
            columns[start + i] = column
            repeats |= column == previous
            previous = column
        if len(order):
            for i in range(count):
                spare[i] = order[start + np.uint32(keys[i])]
            for i in range(count):
                order[start + i] = spare[i]
    return repeats


@njit(cache=True, nogil=True)
def _merge_runs(keys: NDArray[np.uint64], spare: NDArray[np.uint64], count: Any) -> None:
    width = _RUN
    while width < count:
        for start in range(0, count - width, 2 * width):
            for i in range(width):
                spare[i] = keys[start + i]
            left, right, at = 0, start + width, start
            end = min(right + width, count)
            while left < width:
                a = spare[np.uint64(left)]
                b = keys[np.uint64(right)] if right < end else _LAST
                keys[np.uint64(at)] = min(a, b)
                left += a < b
                right += a > b
                at += 1
        width *= 2
