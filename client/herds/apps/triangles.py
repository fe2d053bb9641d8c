"""Counts triangles.

With each edge kept once, and no cycles, a triangle is one path i, j, k that an edge (i, k) closes.
Pointing edges towards the higher degree keeps every row short, hubs' too. Paths are never stored:
each PE visits the rows of one other at a time, and counts as it goes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from herds.apps.graphs import check_square
from herds.sparse import spmd
from herds.sparse.matrix import Matrix
from herds.sparse.routing import Halo, collect, visits
from herds.sparse.rows import Rows

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

_SHORT_ROW = 64  # Among rows up to this long, there is no hub that is worth turning edges for.


def triangles(graph: Matrix) -> int:
    """The triangles of the simple undirected graph: directions, loops and values are ignored."""
    return spmd.call(check_square(graph).caller, _triangles, graph)


def _triangles(ctx: ProgramContext, graph: Matrix) -> int:
    from herds.apps import graph_loops as loops

    n = graph.shape[0]
    rows = graph.local_rows()._replace(values=None)
    if not _is_oriented(ctx, rows):
        rows = _oriented(ctx, rows, n)
    marks = np.zeros(n // 32 + 1, np.uint32)
    closed = sum(
        loops.close_wedges(*rows[:2], *theirs[:2], host, ctx.npes, marks)
        for host, theirs in visits(ctx, rows, rows.columns, n)
    )
    return ctx.allreduce(int(closed))


def _is_oriented(ctx: ProgramContext, rows: Rows) -> bool:
    """Whether the matrix is strictly triangular, with short rows."""
    lengths = rows.lengths()
    filled = np.flatnonzero(lengths)
    numbers = filled * ctx.npes + ctx.pe
    is_lower = (rows.columns[rows.offsets[filled + 1] - 1] < numbers).all()
    is_upper = (rows.columns[rows.offsets[filled]] > numbers).all()
    is_short = lengths.max(initial=0) <= _SHORT_ROW
    return bool(ctx.allreduce(np.array([is_lower, is_upper]) & is_short, "min").any())


def _oriented(ctx: ProgramContext, rows: Rows, n: int) -> Rows:
    halo = Halo.of(rows.columns, n)
    degrees = rows.lengths()
    ctx.scatter_add(degrees, halo.vertices, np.bincount(halo.places, minlength=len(halo.vertices)))
    degrees = degrees.clip(max=2**32 - 1).astype(np.uint32)
    tails, heads = rows.entry_rows(ctx.pe, ctx.npes), rows.columns
    tail_degrees = np.repeat(degrees, rows.lengths())
    head_degrees = ctx.gather(degrees, halo.vertices).take(halo.places)
    turned = (tail_degrees > head_degrees) | ((tail_degrees == head_degrees) & (tails > heads))
    del tail_degrees, head_degrees
    swap = (tails ^ heads) * turned
    tails, heads = tails ^ swap, heads ^ swap
    if (is_loop := tails == heads).any():
        tails, heads = tails[~is_loop], heads[~is_loop]
    return collect(ctx, n, tails, heads)
