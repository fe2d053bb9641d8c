"""The inner loops of the graph apps. Importing this module imports numba.

`places` are the entries' columns as positions in a `Halo`, and `slots` are rows of this PE.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from herds.program.compiled import LINE_BYTES, compiled, copy_line, prefetch
from herds.sparse.loops import locate

Offsets = NDArray[np.int64]
Indices = NDArray[np.uint32]
Reals = NDArray[np.float64]
Flags = NDArray[np.bool_]
Tallies = NDArray[np.uint64]  # The sum of some slots in the high half, their count in the low.
Counts = NDArray[Any]  # Of PEs, in the narrowest type that holds them.

_ONE = np.uint64(1)
_AHEAD = 8  # How many items before its use a random place is prefetched.
_STEP = np.uint64(_AHEAD)
_HALF, _COUNT = np.uint64(32), np.uint64(2**32 - 1)
_SHARED = np.uint64(1 << 31)  # In a count. With other PEs, no PE has more rows than this.
_LINE = LINE_BYTES // 4  # In indices.
_BLOCK = 256  # Items that are looked up together, so that their cache misses overlap.


@compiled
def take_near(
    pending: Indices, waiting: Reals, bound: float, is_pending: Flags
) -> tuple[Indices, Indices, float]:
    """The slots that wait at a distance within the bound; the others, and their least."""
    near, far = np.empty_like(pending), np.empty_like(pending)
    count, lowest = np.uint64(0), np.inf
    for i in range(len(pending)):
        is_near = waiting[i] <= bound
        near[count] = far[np.uint64(i) - count] = pending[i]
        is_pending[pending[i]] = not is_near
        count += np.uint64(is_near)
        lowest = min(lowest, np.inf if is_near else waiting[i])
    return near[:count], far[: np.uint64(len(pending)) - count], lowest


@compiled
def relax(
    slots: Indices,
    distances: Reals,
    offsets: Offsets,
    places: Indices,
    weights: Reals,
    best: Reals,
    improved: Indices,
) -> Indices:
    """Lower `best` along the edges of `slots`, which weigh 1 if `weights` is empty.

    Returns the places that improved, each once. Their `best` is left negative to say so.
    """
    count, last = np.uint64(0), len(slots) - 1
    for i in range(len(slots)):
        far, soon = slots[min(i + 2 * _AHEAD, last)], slots[min(i + _AHEAD, last)]
        prefetch(offsets, far)
        prefetch(distances, far)
        for entry in (offsets[soon], offsets[soon + _ONE] - 1):
            prefetch(places, entry)
            prefetch(weights if len(weights) else best, entry if len(weights) else 0)
        following = slots[min(i + 2, last)]
        for entry in range(np.uint64(offsets[following]), np.uint64(offsets[following + _ONE])):
            prefetch(best, places[entry])
        slot = slots[i]
        base = distances[slot]
        for entry in range(np.uint64(offsets[slot]), np.uint64(offsets[slot + _ONE])):
            place = places[entry]
            distance, known = base + (weights[entry] if len(weights) else 1.0), best[place]
            is_better = distance < abs(known)
            best[place] = -distance if is_better else known
            improved[count] = place
            count += np.uint64(is_better & (known > 0))
    return improved[:count]


@compiled
def make_offers(
    improved: Indices, vertices: Indices, best: Reals, npes: int
) -> tuple[Offsets, Indices, Reals, float]:
    """Where each PE's offers end, their slots and distances, and the least. Restores `best`."""
    targets, found = np.empty_like(improved), np.empty(len(improved))
    for i in range(len(improved)):
        targets[i] = vertices[improved[i]]
        found[i] = best[improved[i]] = -best[improved[i]]
    cursors = np.zeros(npes + 1, np.int64)
    for vertex in targets:
        cursors[locate(vertex, npes)[1] + _ONE] += 1
    for pe in range(npes):
        cursors[pe + 1] += cursors[pe]
    slots, offers, lowest = np.empty_like(targets), np.empty_like(found), np.inf
    for i in range(len(targets)):
        slot, owner = locate(targets[i], npes)
        at = np.uint64(cursors[owner])
        cursors[owner] += 1
        slots[at], offers[at], lowest = slot, found[i], min(lowest, found[i])
    return cursors[:npes], slots, offers, lowest


@compiled
def accept(slots: Indices, offers: Reals, distances: Reals, is_pending: Flags) -> Indices:
    """Take the offers that are better, and return the slots that are newly pending."""
    fresh, count = np.empty(len(slots), np.uint32), np.uint64(0)
    for i in range(len(slots)):
        slot, later = slots[i], slots[min(i + 2 * _AHEAD, len(slots) - 1)]
        prefetch(distances, later)
        prefetch(is_pending, later)
        is_better = offers[i] < distances[slot]
        distances[slot] = min(distances[slot], offers[i])
        fresh[count] = slot
        count += np.uint64(is_better & ~is_pending[slot])
        is_pending[slot] |= is_better
    return fresh[:count]


@compiled
def spread(offsets: Offsets, places: Indices, amounts: Reals, totals: Reals) -> None:
    """Add each row's amount to the total of each of its columns."""
    last = np.uint64(len(places) - 1)
    for slot in range(len(amounts)):
        amount = amounts[slot]
        for entry in range(np.uint64(offsets[slot]), np.uint64(offsets[slot + 1])):
            prefetch(totals, places[min(entry + np.uint64(4 * _AHEAD), last)])
            totals[places[entry]] += amount


@compiled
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


@compiled
def close_wedges(
    offsets: Offsets,
    columns: Indices,
    their_offsets: Offsets,
    their_columns: Indices,
    host: int,
    npes: int,
    marks: Indices,
) -> int:
    """Count the paths i, j, k with an edge (i, k), where i is ours and j is PE `host`'s.

    `marks` has a cleared bit for each vertex.
    """
    closed, spans = 0, np.empty((0, 2), np.uint64)
    ends, thirds = np.empty(_BLOCK, np.uint64), np.empty(_BLOCK + _LINE, np.uint32)
    for first in range(0, len(offsets) - 1, _BLOCK):
        block = offsets[first : first + _BLOCK + 1]
        if len(spans) <= block[-1] - block[0] + 2 * _AHEAD:
            spans = np.zeros((2 * (block[-1] - block[0] + 2 * _AHEAD), 2), np.uint64)
        _find_spans(block, columns, their_offsets, host, npes, spans, ends)
        found = np.uint64(0)
        for row in range(len(block) - 1):
            start, end, held = np.uint64(block[row]), np.uint64(block[row + 1]), np.uint64(0)
            for entry in range(start, end):
                marks[np.uint32(columns[entry] >> 5)] |= 1 << (columns[entry] & 31)
            for i in range(found, ends[row]):
                prefetch(their_columns, spans[i + np.uint64(2 * _AHEAD), 0])
                prefetch(their_columns, spans[i + np.uint64(2 * _AHEAD), 0] + np.uint64(_LINE - 1))
                at, stop = spans[i, 0], spans[i, 1]
                while True:
                    count = min(stop - at, np.uint64(_LINE))
                    if at + np.uint64(_LINE) <= np.uint64(len(their_columns)):
                        copy_line(thirds, held, their_columns, at)
                    else:
                        for j in range(count):
                            thirds[held + j] = their_columns[at + j]
                    held, at = held + count, at + count
                    if held >= _BLOCK:
                        closed, held = closed + _count_marked(thirds, held, marks), np.uint64(0)
                    if at == stop:
                        break
            closed, found = closed + _count_marked(thirds, held, marks), ends[row]
            for entry in range(start, end):
                marks[np.uint32(columns[entry] >> 5)] = 0
    return closed


@compiled
def _find_spans(
    block: Offsets,
    columns: Indices,
    their_offsets: Offsets,
    host: int,
    npes: int,
    spans: NDArray[np.uint64],
    ends: NDArray[np.uint64],
) -> None:
    """List the spans of the host's rows that these rows point to, and where each row's end."""
    found = np.uint64(0)
    for row in range(len(block) - 1):
        for entry in range(np.uint64(block[row]), np.uint64(block[row + 1])):
            spans[found, 0], owner = locate(columns[entry], npes)
            found += np.uint64(owner == np.uint64(host))
        ends[row] = found
    for i in range(found):
        slot = spans[i, 0]
        spans[i, 0], spans[i, 1] = their_offsets[slot], their_offsets[slot + _ONE]


@compiled
def _count_marked(vertices: Indices, count: Any, marks: Indices) -> int:
    total = 0
    for i in range(count):
        total += marks[np.uint32(vertices[i] >> 5)] >> (vertices[i] & 31) & 1
    return total


@compiled
def tally_columns(offsets: Offsets, columns: Indices, left: Tallies) -> Flags:
    """Tally each column's slots in `left`. Has it any?"""
    for slot in range(len(offsets) - 1):
        tally = np.uint64(slot) << _HALF | _ONE
        for entry in range(np.uint64(offsets[slot]), np.uint64(offsets[slot + 1])):
            left[columns[entry]] += tally
    is_held: Flags = left != 0
    return is_held


@compiled
def mark_shared(others: Counts, left: Tallies) -> Indices:
    """Flag the count of each column that other PEs have too. List those with one entry in all."""
    for column in range(len(left)):
        left[column] += _SHARED * np.uint64(others[column] != 0)
    return np.flatnonzero(left & _COUNT == _ONE).astype(np.uint32)


@compiled
def peel(
    ready: Indices,
    heard: Indices,
    offsets: Offsets,
    columns: Indices,
    left: Tallies,
    others: Counts,
    room: Indices,
    pe: int,
    npes: int,
) -> tuple[Indices, Indices]:
    """Strike out the row of each column that is `ready`, or so comes down to one entry.

    Another PE has left each column that was `heard`. Returns the rows, each with its column, in the
    order in which they were struck; and the columns that this PE has left to others.
    """
    queue, emptied, slots = room[0], room[1], room[2]
    queue[: len(ready)] = ready
    queued, gone = np.uint64(len(ready)), np.uint64(0)
    for column in heard:
        others[column] -= 1
        left[column] = rest = left[column] - _SHARED * np.uint64(others[column] == 0)
        queue[queued] = column
        queued += np.uint64(rest & _COUNT == _ONE)

    at = struck = np.uint64(0)
    while at < queued:
        far, soon = min(at + _STEP + _STEP, queued - _ONE), min(at + _STEP, queued - _ONE)
        prefetch(offsets, left[queue[far]] >> _HALF)
        start = offsets[left[queue[soon]] >> _HALF]
        prefetch(columns, start)
        prefetch(columns, start + _LINE - 1)
        pivot, at = queue[at], at + _ONE
        tally = left[pivot]
        if tally == 0:  # Its row went for another column.
            continue
        slot = tally >> _HALF
        for entry in range(np.uint64(offsets[slot]), np.uint64(offsets[slot + _ONE])):
            column = columns[entry]
            left[column] = rest = left[column] - tally
            queue[queued] = emptied[gone] = column
            queued += np.uint64(rest & _COUNT == _ONE)
            gone += np.uint64(rest == _SHARED)
        slots[struck], queue[struck] = slot, pivot
        struck += _ONE

    pivots = np.empty((np.int64(struck), 2), np.uint32)
    for i in range(struck):
        pivots[i, 0], pivots[i, 1] = slots[i] * npes + pe, queue[i]
    return pivots, emptied[:gone].copy()
