"""Finds the triangle in a shuffled triangular matrix.

The first column of an upper triangular matrix has one entry. So columns with one entry go first,
their rows are struck out, and that leaves other columns with one entry. For each column a PE keeps
only the count and the sum of its own rows, which names the last one, and how many other
PEs have any. It goes as far as it can before the PEs tell one another which columns they have left.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from herds.apps.graphs import check_square
from herds.sparse import spmd
from herds.sparse.matrix import Matrix
from herds.sparse.rows import Array

if TYPE_CHECKING:
    from herds.program.context import ProgramContext


def toposort(matrix: Matrix) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """`rows, cols` such that `matrix.permute(name, rows, cols)` is upper triangular.

    Its diagonal is then full. Raises `ValueError` if no such permutations exist.
    """
    rows, cols = spmd.call_dealt(check_square(matrix).caller, _toposort, matrix).T
    return rows.astype(np.int64), cols.astype(np.int64)


def _toposort(ctx: ProgramContext, matrix: Matrix) -> Array:
    from herds.apps import graph_loops as loops

    n, rows = matrix.shape[0], matrix.local_rows()
    left = np.zeros(n, np.uint64)
    is_held = loops.tally_columns(rows.offsets, rows.columns, left)
    others = ctx.allreduce(is_held.astype(np.min_scalar_type(ctx.npes))) - is_held
    ready = loops.mark_shared(others, left)

    state = rows.offsets, rows.columns, left, others, np.empty((3, n + 1), np.uint32)
    heard, found, unplaced = ready[:0], [np.empty((0, 2), np.uint32)], n
    while unplaced:
        level = ctx.alltoall([loops.peel(ready, heard, *state, ctx.pe, ctx.npes)] * ctx.npes)
        pivots, emptied = zip(*level, strict=True)
        if not (placed := sum(map(len, pivots))):
            break
        found += pivots
        unplaced -= placed
        ready = ready[:0]
        heard = np.concatenate([ready, *emptied[: ctx.pe], *emptied[ctx.pe + 1 :]])

    order = np.concatenate(found)
    if not unplaced:
        return order[ctx.pe :: ctx.npes]
    is_empty = (left == 0) & (others == 0)
    is_empty[order[:, 1]] = False
    if (column := ctx.allreduce(int(is_empty.argmax()) if is_empty.any() else n, "min")) < n:
        reason = f"no row is left for the diagonal entry of column {column}"
    else:
        reason = f"none of the {unplaced:,} columns that remain has a single entry left"
    raise ValueError(
        f"no permutations make {matrix.name!r} triangular with a full diagonal: {reason}"
    )
