"""Finds the triangle in a shuffled triangular matrix.

The last row of an upper triangular matrix has one entry. So rows with one entry go last, their
columns are struck out, and that leaves other rows with one entry. A row keeps only the count and
the exclusive or of its columns, which names the last one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from herds.apps.graphs import check_square
from herds.sparse import spmd
from herds.sparse.matrix import Matrix
from herds.sparse.routing import Halo
from herds.sparse.rows import Array, grouped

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
    halo = Halo.of(rows.columns, n)
    by_column = grouped(len(halo.vertices), halo.places, rows.entry_rows())
    prefixes = np.zeros(len(rows.columns) + 1, np.uint32)
    np.bitwise_xor.accumulate(rows.columns, out=prefixes[1:])
    prefixes = prefixes[rows.offsets]
    left = np.column_stack([rows.lengths().astype(np.uint32), prefixes[1:] ^ prefixes[:-1]])

    pivots, unplaced = np.empty((rows.height, 2), np.uint32), n  # A row and a column each.
    ready, single = np.flatnonzero(left[:, 0] == 1), np.empty(rows.height + 1, np.uint32)
    while unplaced:
        found = np.column_stack([ready * ctx.npes + ctx.pe, left[ready, 1]]).astype(np.uint32)
        level = np.concatenate(ctx.allgather(found))
        columns = np.sort(level[:, 1])
        if not len(level) or (columns[1:] == columns[:-1]).any():
            raise ValueError(_impossible(matrix, unplaced, columns))
        unplaced -= len(level)
        skipped = (ctx.pe - unplaced) % ctx.npes
        mine = level[skipped :: ctx.npes]
        pivots[(unplaced + skipped) // ctx.npes :][: len(mine)] = mine
        count = loops.strike(halo.find(columns), halo.vertices, *by_column[:2], left, single)
        ready = single[:count]
        ready = ready[left[ready, 0] == 1].astype(np.int64)
    return pivots


def _impossible(matrix: Matrix, unplaced: int, columns: Array) -> str:
    if len(columns):
        shared = columns[np.argmax(columns[1:] == columns[:-1])]
        reason = f"two rows both need column {shared} for their diagonal entry"
    else:
        reason = f"none of the {unplaced:,} rows that remain has a single entry left"
    return f"no permutations make {matrix.name!r} triangular with a full diagonal: {reason}"
