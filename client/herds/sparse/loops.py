"""The inner loops over compressed rows. Importing this module imports numba.

Indices are uint32, and stored offsets int64. Values never enter a loop that only moves them: it
fills `order` with where each entry came from, or is given an empty one. So each compiles once.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from herds.program.compiled import compiled, prefetch

RUN = 16  # So many keys are sorted without a branch, by counting the smaller ones in vectors.
_AHEAD = 16  # How many items before its use a random place is prefetched.
_ONE = np.uint64(1)
_HALF = np.uint64(32)
_LAST = np.uint64(2**64 - 1)


@compiled
def locate(index: Any, npes: Any) -> tuple[np.uint64, np.uint64]:
    """`divmod(index, npes)`, by a multiplication. The half keeps rounding off the integers."""
    slot = np.uint64(np.int64((index + 0.5) * (1.0 / npes)))
    return slot, np.uint64(index) - slot * np.uint64(npes)


@compiled
def group(
    slots: NDArray[np.uint32],
    items: NDArray[np.uint32],
    offsets: NDArray[np.int64],
    out: NDArray[np.uint32],
    order: NDArray[np.int64],
) -> None:
    """A stable counting sort of `items` by slot. `offsets` is zeroed, with one item to spare."""
    ends = _starts(slots, offsets)
    for i in range(len(slots)):
        at = np.uint64(ends[slots[i]])
        ends[slots[i]] += 1
        out[at] = items[i]
        if len(order):
            order[at] = i


@compiled
def _starts(slots: NDArray[np.uint32], offsets: NDArray[Any]) -> NDArray[Any]:
    """A cursor for each slot, within `offsets`, which is right once they have all been advanced."""
    counts = offsets[2:]
    for slot in slots:
        counts[slot] += 1
    for i in range(1, len(offsets)):
        offsets[i] += offsets[i - 1]
    return offsets[1:]


@compiled
def split(
    offsets: NDArray[np.int64],
    columns: NDArray[np.uint32],
    lengths: NDArray[np.uint32],
    slots: NDArray[np.uint32],
    order: NDArray[np.int64],
) -> NDArray[np.uint64]:
    """Sort entries stably by their column's PE, as slots there. Returns where each PE's end.

    `lengths[pe, row]` is set to the number of that row's entries that are for that PE.
    """
    npes = len(lengths)
    cursors = np.zeros(npes + 1, np.uint64)
    for column in columns:
        cursors[locate(column, npes)[1] + _ONE] += _ONE
    for pe in range(npes):
        cursors[pe + 1] += cursors[pe]
    before = cursors.copy()
    for row in range(len(offsets) - 1):
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            slot, owner = locate(columns[entry], npes)
            at = cursors[owner]
            cursors[owner] = at + _ONE
            slots[at] = slot
            if len(order):
                order[at] = entry
        for pe in range(npes):
            lengths[pe, row], before[pe] = cursors[pe] - before[pe], cursors[pe]
    return cursors[:npes]


@compiled
def join_columns(
    lengths: NDArray[np.uint32],
    slots: NDArray[np.uint32],
    cursors: NDArray[np.uint64],
    offsets: NDArray[Any],
    out: NDArray[np.uint32],
    order: NDArray[np.int64],
) -> None:
    """`group` by slot the rows that the PEs `split`, where `cursors` says that each PE's start.

    Taking the rows in their order leaves each slot's sorted.
    """
    ends, pe = _starts(slots, offsets), 0
    last = np.uint64(len(slots) - 1)
    for row in range(len(lengths)):
        start = cursors[pe]
        cursors[pe] += lengths[row]
        for entry in range(start, cursors[pe]):
            prefetch(out, ends[slots[min(entry + np.uint64(_AHEAD), last)]])
            at = np.uint64(ends[slots[entry]])
            ends[slots[entry]] += 1
            out[at] = row
            if len(order):
                order[at] = entry
        pe = pe + 1 if pe + 1 < len(cursors) else 0


@compiled
def take_rows(
    starts: NDArray[np.int64],
    columns: NDArray[np.uint32],
    offsets: NDArray[np.int64],
    out: NDArray[np.uint32],
    order: NDArray[np.int64],
) -> None:
    """Fill each row of `out` from its start in `columns`."""
    for row in range(len(starts)):
        prefetch(columns, starts[min(row + _AHEAD, len(starts) - 1)])
        shift = np.uint64(starts[row] - offsets[row])
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            out[at] = columns[at + shift]
            if len(order):
                order[at] = at + shift


@compiled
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
        for j in range(RUN):
            spare[count + np.uint64(j)] = _LAST
        for i in range(count):
            run = i & ~np.uint64(RUN - 1)
            rank = run
            for j in range(RUN):
                rank += np.uint64(spare[run + np.uint64(j)] < spare[i])
            keys[rank] = spare[i]
        if count > RUN:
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


@compiled
def _merge_runs(keys: NDArray[np.uint64], spare: NDArray[np.uint64], count: Any) -> None:
    width = RUN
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
