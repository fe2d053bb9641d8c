"""Moves entries and rows between PEs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from herds.sparse import spmd
from herds.sparse.rows import Array, Indices, Rows, compress

if TYPE_CHECKING:
    from herds.program.context import ProgramContext


def collect(
    ctx: ProgramContext,
    height: int,
    rows: Indices,
    columns: Indices,
    values: Array | None = None,
    duplicates: str = "sum",
) -> Rows:
    """Send each entry to its row's PE, and return the rows that come together here."""
    slots = rows // np.uint32(ctx.npes)
    pes = rows - slots * np.uint32(ctx.npes)
    if values is None:
        slots, columns = ctx.exchange(pes, slots, columns)
    else:
        slots, columns, values = ctx.exchange(pes, slots, columns, values)
    del pes
    return compress(len(spmd.own(ctx, height)), slots, columns, values, duplicates)
