"""The inner loops of `randperm`. Importing this module imports numba.

Bounded integers follow Lemire: the high half of `draw * bound` is uniform once the draws whose
low half is below `2**bits % bound` are rejected. A rejected draw is simply skipped, and the
caller comes back with more.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from herds.program.compiled import compiled

_ONE = np.uint64(1)


@compiled
def throw(draws: NDArray[np.uint16], first: int, rows: NDArray[Any], fill: NDArray[Any]) -> int:
    """Append `first`, `first + 1`, ... each to a uniformly random row; return the next number.

    Stops when the draws are used up or a row is full.
    """
    bound, capacity = np.uint64(rows.shape[0]), np.uint64(rows.shape[1])
    threshold = np.uint64(1 << 16) % bound
    dart = first
    for draw in draws:
        product = np.uint64(draw) * bound
        if product & np.uint64(0xFFFF) < threshold:
            continue
        row = product >> np.uint64(16)
        at = fill[row]
        rows[row, at] = dart
        fill[row] = at + _ONE
        dart += 1
        if at + _ONE == capacity:
            break
    return dart


@compiled
def find_starts(labels: NDArray[np.uint8], cursors: NDArray[np.uint64]) -> None:
    """Set each of the zeroed cursors to the number of labels below its own."""
    for label in labels:
        cursors[label] += _ONE
    start = np.uint64(0)
    for bucket in range(len(cursors)):
        start, cursors[bucket] = start + cursors[bucket], start


@compiled
def drop(
    darts: NDArray[Any], labels: NDArray[np.uint8], cursors: NDArray[np.uint64], out: NDArray[Any]
) -> None:
    """Append each dart to the bucket of `out` that its label names."""
    for i in range(len(darts)):
        at = cursors[labels[i]]
        out[at] = darts[i]
        cursors[labels[i]] = at + _ONE


@compiled
def shuffle(items: NDArray[np.int64], draws: NDArray[np.uint32]) -> int:
    """Fisher-Yates from the end, with fewer draws than items; return how many are left to do."""
    left = np.uint64(len(items))
    for draw in draws:
        product = np.uint64(draw) * left
        low = product & np.uint64(0xFFFFFFFF)
        if low < left and low < np.uint64(1 << 32) % left:  # The first test spares the division.
            continue
        other = product >> np.uint64(32)
        left -= _ONE
        items[left], items[other] = items[other], items[left]
    return int(np.int64(left))
