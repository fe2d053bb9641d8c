"""Shortest paths by delta-stepping, and breadth-first search as its case of unit weights.

In each step every PE relaxes the edges of its pending vertices up to a bound, and offers the
improvements to their owners. It remembers its best offer for each vertex, so a hub hears from a PE
at most once in a step. Since steps are dear, the bound moves on by a bucket in each, without
waiting for the last bucket to drain, and a nearly empty bucket is topped up from the next ones.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from herds.apps.graphs import check_square, row_of
from herds.sparse import spmd
from herds.sparse.matrix import Matrix
from herds.sparse.routing import Halo
from herds.sparse.rows import Array, Rows

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

_WORTHWHILE_VERTICES = 256  # Relaxing fewer takes less time than the step's messages do.


def bfs(graph: Matrix, source: int | str) -> NDArray[np.int64]:
    """The number of edges from `source` to each vertex; -1 where there is no path."""
    return spmd.call_dealt(check_square(graph).caller, _bfs, graph, source)


def sssp(graph: Matrix, source: int | str, *, delta: float | None = None) -> NDArray[np.float64]:
    """The distance from `source` to each vertex; inf where there is no path.

    A pattern's edges weigh 1. `delta`, the width of a bucket, changes only the speed.
    """
    if (dtype := check_square(graph).dtype) is not None and dtype.kind == "c":
        raise TypeError(f"shortest paths need real weights, but {graph.name!r} is {graph.dtype}")
    if delta is not None and not delta > 0:
        raise ValueError(f"delta must be positive, not {delta}")
    return spmd.call_dealt(graph.caller, _sssp, graph, source, delta)


def _bfs(ctx: ProgramContext, graph: Matrix, source: Any) -> Array:
    hops = _distances(ctx, graph, graph.local_rows()._replace(values=None), source, 1)
    return np.where(np.isinf(hops), -1, hops).astype(np.int64)


def _sssp(ctx: ProgramContext, graph: Matrix, source: Any, delta: float | None) -> Array:
    rows = graph.local_rows()
    if rows.values is None:
        return _distances(ctx, graph, rows, source, 1)
    weights = rows.values.astype(np.float64, copy=False)

    def sample() -> Array:
        if not weights.min(initial=0) >= 0:
            entry = np.argmin(weights >= 0)
            row = (np.searchsorted(rows.offsets, entry, "right") - 1) * ctx.npes + ctx.pe
            tail, head = graph.labels[[row, rows.columns[entry]]].tolist()
            raise ValueError(
                "shortest paths need weights that are not negative, but the edge from "
                f"{tail!r} to {head!r} weighs {weights[entry]}"
            )
        return weights[:: len(weights) // 64 + 1]

    samples = np.concatenate(spmd.agree(ctx, sample))
    if delta is None:
        # About one edge of a vertex stays within a bucket, so few are relaxed twice.
        positive = np.sort(samples[samples > 0])
        typical = float(positive[len(positive) // 2]) if len(positive) else 1
        delta = 1.5 * typical * (graph.shape[0] / max(graph.nnz, 1))
    return _distances(ctx, graph, rows._replace(values=weights), source, delta)


def _distances(ctx: ProgramContext, graph: Matrix, rows: Rows, source: Any, delta: float) -> Array:
    from herds.apps import graph_loops as loops

    start = row_of(ctx, graph, source)
    halo = Halo.of(rows.columns, graph.shape[0])
    weights = np.empty(0) if rows.values is None else rows.values
    best, room = np.full(len(halo.vertices), np.inf), np.empty(len(halo.vertices) + 1, np.uint32)
    distances, is_pending = np.full(rows.height, np.inf), np.zeros(rows.height, np.bool_)
    pending = np.array([start // ctx.npes] if start % ctx.npes == ctx.pe else [], np.uint32)
    distances[pending] = lowest = bound = 0.0
    while lowest < math.inf:
        bound, waiting = max(bound, lowest) + delta, distances.take(pending)
        least = max(_WORTHWHILE_VERTICES, len(pending) // 32)
        reach = np.partition(waiting, least)[least] if least < len(pending) else math.inf
        near, pending, left = loops.take_near(pending, waiting, max(bound, reach), is_pending)

        improved = loops.relax(near, distances, rows.offsets, halo.places, weights, best, room)
        ends, slots, offers, offered = loops.make_offers(improved, halo.vertices, best, ctx.npes)
        parts, lowest = map(slice, [0, *ends], ends), min(left, offered)
        parcels = ctx.alltoall([(lowest, slots[part], offers[part]) for part in parts])

        lowest = min(parcel[0] for parcel in parcels)
        fresh = [loops.accept(to, offer, distances, is_pending) for _, to, offer in parcels]
        pending = np.concatenate([pending, *fresh])
    return distances
