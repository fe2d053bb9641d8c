"""Cuts a matrix into runs of consecutive rows, small enough to hold one at a time."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from herds.sparse import spmd
from herds.sparse.matrix import Matrix

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

_PIECE_ENTRIES = 1 << 20


def pieces(matrix: Matrix, at_least: int = 1) -> list[range]:
    """Runs of about equally many entries, where a row counts as one too. It is collective."""
    height = matrix.shape[0]
    count = max(at_least, -(-(matrix.nnz + height) // _PIECE_ENTRIES))
    cuts = spmd.call(matrix.caller, _cuts, matrix, count) if count > 1 else []
    bounds = sorted({0, *(min(cut, height) for cut in cuts), height})
    return [range(start, end) for start, end in itertools.pairwise(bounds)]


def _cuts(ctx: ProgramContext, matrix: Matrix, count: int) -> list[int]:
    # The PEs' k-th offsets add up to the number of entries above row k * npes.
    slots = matrix.shape[0] // ctx.npes + 1
    above = ctx.allreduce(matrix.local_rows().offsets[:slots]) + np.arange(slots) * ctx.npes
    targets = np.linspace(0, matrix.nnz + matrix.shape[0], count + 1)[1:-1]
    return [int(slot) * ctx.npes for slot in np.searchsorted(above, targets)]
