"""Finds the triangle in a shuffled triangular matrix.

The last row of an upper triangular matrix has one entry. So rows with one entry go last, their
columns are struck out, and that leaves other rows with one entry. A row keeps only the count and
the exclusive or of its columns, which names the last one. Each PE goes as far as it can with its
own rows before the PEs tell one another which columns they have struck.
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
    link = np.uint32 if len(rows.columns) < 2**32 else np.uint64
    heads, links = np.zeros(n, link), np.empty((len(rows.columns) + 1, 2), link)
    left, room = np.empty((2, rows.height + 1, 2), np.uint32)
    loops.link_columns(rows.offsets, rows.columns, heads, links, left)

    ready = np.flatnonzero(rows.lengths() == 1).astype(np.uint32)
    struck, found, unplaced = ready[:0], [room[:0]], n
    while unplaced:
        mine = loops.peel(struck, ready, heads, links, left, room).copy()
        mine[:, 0] = mine[:, 0] * ctx.npes + ctx.pe
        level = ctx.alltoall([mine] * ctx.npes)
        if not any(map(len, level)):
            break
        found += level
        unplaced -= sum(map(len, level))
        others = [pivots[:, 1] for pivots in level if pivots is not mine]
        struck, ready = np.concatenate([ready[:0], *others]), ready[:0]

    pivots = np.concatenate(found)
    uses = np.bincount(pivots[:, 1], minlength=1)
    if uses.max() > 1:
        reason = f"two rows both need column {uses.argmax()} for their diagonal entry"
    elif unplaced:
        reason = f"none of the {unplaced:,} rows that remain has a single entry left"
    else:
        return pivots[::-1][ctx.pe :: ctx.npes]
    raise ValueError(
        f"no permutations make {matrix.name!r} triangular with a full diagonal: {reason}"
    )
