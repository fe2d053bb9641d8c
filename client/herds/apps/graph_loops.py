"""The inner loops of the graph apps. Importing this module imports numba.

`places` are the entries' columns as positions in a `Halo`, and `slots` are rows of this PE.
"""

from __future__ import annotations

import numpy as np
from numba import njit
from numpy.typing import NDArray

Offsets = NDArray[np.int64]
Indices = NDArray[np.uint32]
Reals = NDArray[np.float64]
Flags = NDArray[np.bool_]

_ONE = np.uint64(1)


@njit(cache=True, nogil=True)
def relax(
    slots: Indices,
    distances: Reals,
    offsets: Offsets,
    places: Indices,
    weights: Reals,
    best: Reals,
    is_listed: Flags,
    improved: Indices,
) -> int:
    """Lower `best` along the edges of `slots`, which weigh 1 if `weights` is empty.

    Lists the places that improved, each once, and returns how many.
    """
    count = np.uint64(0)
    for slot in slots:
        for entry in range(np.uint64(offsets[slot]), np.uint64(offsets[slot + _ONE])):
            place = places[entry]
            distance = distances[slot] + (weights[entry] if len(weights) else 1.0)
            is_better = distance < best[place]
            best[place] = min(best[place], distance)
            improved[count] = place
            count += np.uint64(is_better & ~is_listed[place])
            is_listed[place] |= is_better
    for place in improved[:count]:
        is_listed[place] = False
    return int(np.int64(count))


@njit(cache=True, nogil=True)
def accept(slots: Indices, offers: Reals, distances: Reals, is_pending: Flags) -> Indices:
    """Take the offers that are better, and return the slots that are newly pending."""
    fresh, count = np.empty(len(slots), np.uint32), 0
    for i in range(len(slots)):
        slot = slots[i]
        is_better = offers[i] < distances[slot]
        distances[slot] = min(distances[slot], offers[i])
        fresh[count] = slot
        count += is_better & ~is_pending[slot]
        is_pending[slot] |= is_better
    return fresh[:count]


@njit(cache=True, nogil=True)
def spread(offsets: Offsets, places: Indices, amounts: Reals, totals: Reals) -> None:
    """Add each row's amount to the total of each of its columns."""
    for slot in range(len(amounts)):
        amount = amounts[slot]
        for entry in range(np.uint64(offsets[slot]), np.uint64(offsets[slot + 1])):
            totals[places[entry]] += amount


@njit(cache=True, nogil=True)
def unite(tails: Indices, heads: Indices, parents: Indices) -> None:
    """Union-find over these edges. Every vertex ends up pointing to the least in its set."""
    for i in range(len(tails)):
        a, b = tails[i], heads[i]
        while parents[a] != parents[b]:  # Rem's algorithm, with splicing.
            if parents[a] < parents[b]:
                a, b = b, a
            above = parents[a]
            parents[a] = parents[b]
            a = above
    for vertex in range(len(parents)):
        parents[vertex] = parents[parents[vertex]]


@njit(cache=True, nogil=True)
def close_wedges(
    offsets: Offsets,
    columns: Indices,
    their_offsets: Offsets,
    their_columns: Indices,
    host: np.uint32,
    npes: np.uint32,
    is_neighbour: NDArray[np.uint8],
    spans: NDArray[np.uint64],
) -> int:
    """Count the paths i, j, k with an edge (i, k), where i is ours and j is PE `host`'s."""
    closed = 0
    for row in range(len(offsets) - 1):
        start, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        # Looking up all of the row's spans first lets their cache misses overlap.
        found = np.uint64(0)
        for entry in range(start, end):
            column = columns[entry]
            is_neighbour[column] = 1
            slot = np.uint32(column // npes)
            spans[found, 0] = slot
            found += np.uint64(column - slot * npes == host)
        for i in range(found):
            slot = spans[i, 0]
            spans[i, 0], spans[i, 1] = their_offsets[slot], their_offsets[slot + _ONE]
        for i in range(found):
            for entry in range(spans[i, 0], spans[i, 1]):
                closed += is_neighbour[their_columns[entry]]
        for entry in range(start, end):
            is_neighbour[columns[entry]] = 0
    return closed


@njit(cache=True, nogil=True)
def strike(
    places: Indices,
    vertices: Indices,
    offsets: Offsets,
    slots: Indices,
    left: NDArray[np.uint32],
    single: Indices,
) -> int:
    """Take these columns out of the rows that have them; list the rows that are down to one.

    A row's `left` is the number of its remaining columns and their exclusive or.
    """
    count = np.uint64(0)
    for place in places:
        for entry in range(np.uint64(offsets[place]), np.uint64(offsets[place + _ONE])):
            slot = slots[entry]
            left[slot, 0] -= 1
            left[slot, 1] ^= vertices[place]
            single[count] = slot
            count += np.uint64(left[slot, 0] == 1)
    return int(np.int64(count))
