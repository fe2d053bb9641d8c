"""What the graph apps ask of their arguments. Entry (i, j) is an edge from i to j."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np

from herds.sparse.matrix import Matrix, check_matrix

if TYPE_CHECKING:
    from herds.program.context import ProgramContext


def check_square(matrix: Matrix) -> Matrix:
    height, width = check_matrix(matrix).shape
    if height != width:
        raise ValueError(f"{matrix.name!r} must be square, but is {height:,} x {width:,}")
    return matrix


def row_of(ctx: ProgramContext, graph: Matrix, label: Any) -> int:
    """Collectively, the row that has this label."""
    if not isinstance(label, numbers.Integral | str) or isinstance(label, bool):
        raise TypeError(f"a vertex's id is an integer or text, not {label!r:.80}")
    label = str(label) if isinstance(label, str) else int(label)
    if not graph.has_labels:
        if isinstance(label, int) and 0 <= label < graph.shape[0]:
            return label
        raise ValueError(
            f"there is no vertex {label!r:.80}: those of {graph.name!r} are the numbers "
            f"below {graph.shape[0]:,}"
        )
    labels = graph.local_labels()
    is_text = labels.dtype.hasobject
    wanted = np.array(label, object) if is_text else label  # NumPy's own text drops final NULs.
    slots = np.flatnonzero(labels == wanted) if is_text == isinstance(label, str) else ()
    row = ctx.allreduce(next((int(slot) * ctx.npes + ctx.pe for slot in slots), -1), "max")
    if row < 0:
        kind = "text" if is_text else "integers"
        raise ValueError(
            f"there is no vertex {label!r:.80} in {graph.name!r}, whose ids are {kind}"
        )
    return row
