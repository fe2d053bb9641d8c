"""PageRank by power iteration, as LDBC Graphalytics defines it."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from herds.apps.graphs import check_square
from herds.sparse import spmd
from herds.sparse.matrix import Matrix
from herds.sparse.routing import Halo, by_owner
from herds.sparse.rows import Array

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

TOLERANCE = 1e-10  # Of the errors of all vertices together.


def pagerank(
    graph: Matrix, damping: float = 0.85, iterations: int | None = None
) -> NDArray[np.float64]:
    """Each vertex's rank, after so many iterations or else at convergence. The ranks sum to 1.

    Weights are ignored. A vertex without edges spreads its rank over all vertices.
    """
    if not 0 <= damping <= 1:
        raise ValueError(f"damping must be from 0 to 1, not {damping}")
    if iterations is None and damping == 1:
        raise ValueError("with a damping of 1 the ranks need not converge; give iterations")
    if iterations is not None and operator.index(iterations) < 0:
        raise ValueError(f"iterations must not be negative, but is {iterations}")
    return spmd.call_dealt(check_square(graph).caller, _pagerank, graph, float(damping), iterations)


def _pagerank(ctx: ProgramContext, graph: Matrix, damping: float, iterations: int | None) -> Array:
    from herds.apps import graph_loops as loops

    n, rows = max(graph.shape[0], 1), graph.local_rows()
    halo = Halo.of(rows.columns, n)
    slots, outgoing = by_owner(halo.vertices, ctx.npes)
    incoming = ctx.alltoall([slots[places] for places in outgoing])

    degrees = rows.lengths()
    dangling, fractions = np.flatnonzero(degrees == 0), damping / np.maximum(degrees, 1)
    ranks, totals = np.full(rows.height, 1 / n), np.empty(len(halo.vertices))
    stranded = ctx.allreduce(ranks[dangling].sum())
    for _ in range(_enough(damping) if iterations is None else iterations):
        totals.fill(0)
        loops.spread(rows.offsets, halo.places, ranks * fractions, totals)
        before, ranks = ranks, np.full(rows.height, (1 - damping + damping * stranded) / n)
        # Adding in rank order gives the same bits in every run.
        arrived = ctx.alltoall([totals.take(places) for places in outgoing])
        for where, amounts in zip(incoming, arrived, strict=True):
            np.add.at(ranks, where, amounts)
        sums = np.array([ranks.take(dangling).sum(), np.abs(ranks - before).sum()])
        stranded, change = ctx.allreduce(sums)
        if iterations is None and change * damping <= TOLERANCE * (1 - damping):
            break
    return ranks


def _enough(damping: float) -> int:
    """The error starts below 2, and each iteration multiplies it by at most the damping."""
    return math.ceil(math.log(TOLERANCE / 2, damping)) if damping else 1
