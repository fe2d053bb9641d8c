"""Moves entries and rows between PEs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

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


def alltoall(ctx: ProgramContext, parcels: list[Any]) -> list[Any]:
    mine, parcels[ctx.pe] = parcels[ctx.pe], None
    got = [each[ctx.pe] for each in ctx.allgather(parcels)]
    got[ctx.pe] = mine
    return got


class Halo(NamedTuple):
    """The columns that a PE's rows touch, so that a table over them is no larger than the rows."""

    vertices: Indices  # Ascending.
    places: Indices  # Each entry's column, as a position in `vertices`.

    @classmethod
    def of(cls, columns: Indices, width: int) -> Halo:
        if width <= 2 * len(columns):  # Taking them all spares a sort.
            return cls(np.arange(width, dtype=np.uint32), columns)
        vertices, places = np.unique(columns, return_inverse=True)
        return cls(vertices, places.astype(np.uint32))

    def find(self, vertices: Indices) -> Indices:
        """The places of those of `vertices` that are here."""
        count = len(self.vertices)
        if not count or self.vertices[-1] == count - 1:
            return vertices[vertices < count]
        places = np.searchsorted(self.vertices, vertices).clip(max=count - 1)
        return places[self.vertices[places] == vertices].astype(np.uint32)


def lookup(ctx: ProgramContext, share: Array, columns: Indices, width: int) -> Array:
    """A dealt vector's item for each column. A hub's item travels once."""
    halo = Halo.of(columns, width)
    return ctx.gather(share, halo.vertices).take(halo.places, axis=0)


def visits(
    ctx: ProgramContext, rows: Rows, wanted: Indices, height: int
) -> Iterator[tuple[int, Rows]]:
    """Each PE's rank and `rows` in turn, of which those that are not `wanted` may be empty."""
    pe, npes = ctx.pe, ctx.npes
    yield pe, rows
    is_wanted = np.zeros(height, np.bool_)
    is_wanted[wanted] = True
    requests = alltoall(ctx, [is_wanted[host::npes] for host in range(npes)])
    for distance in range(1, npes):
        guest, host = (pe - distance) % npes, (pe + distance) % npes
        asked, lengths = requests[guest], rows.lengths()
        is_most = 2 * lengths.dot(asked) > len(rows.columns)
        parcels: list[Rows | None] = [None] * npes
        parcels[guest] = rows if is_most else rows.where(np.repeat(asked, lengths))
        yield host, alltoall(ctx, parcels)[host]
