"""Moves entries and rows between PEs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from herds.sparse import spmd
from herds.sparse.rows import Array, Indices, Rows, compress, grouped, moved, outputs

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


class _Parcel(NamedTuple):
    """Rows on their way to another PE."""

    lengths: Array  # In the narrowest type that holds them.
    columns: Indices
    values: Array | None

    @classmethod
    def of(cls, lengths: Array, columns: Indices, values: Array | None) -> _Parcel:
        return cls(lengths.astype(np.min_scalar_type(lengths.max(initial=0))), columns, values)

    @classmethod
    def of_rows(cls, rows: Rows) -> _Parcel:
        return cls.of(rows.lengths(), rows.columns, rows.values)


def _joined(parts: Sequence[Any]) -> Any:
    return None if parts[0] is None else np.concatenate(parts)


def transposed(ctx: ProgramContext, rows: Rows, width: int) -> Rows:
    """This PE's rows of the transpose."""
    from herds.sparse import loops

    lengths, columns, values = zip(*ctx.alltoall(_by_column_pe(rows, ctx.npes)), strict=True)
    cursors = np.cumsum([0, *map(len, columns[:-1])], dtype=np.uint64)
    slots, unsorted = _joined(columns), _joined(values)
    del columns, values
    narrow = np.uint32 if len(slots) < 2**32 else np.int64  # Twice as many stay in the cache.
    offsets = np.zeros(len(spmd.own(ctx, width)) + 2, narrow)
    out, order = outputs(len(slots), unsorted)
    loops.join_columns(spmd.interleave(lengths, np.uint32), slots, cursors, offsets, out, order)
    return Rows(offsets[:-1].astype(np.int64), out, moved(unsorted, order))


def _by_column_pe(rows: Rows, npes: int) -> list[_Parcel]:
    from herds.sparse import loops

    lengths = np.empty((npes, rows.height), np.uint32)
    slots, order = outputs(len(rows.columns), rows.values)
    ends = loops.split(rows.offsets, rows.columns, lengths, slots, order).tolist()
    parts = map(slice, [0, *ends], ends)
    return [
        _Parcel.of(counts, slots[part], moved(rows.values, order[part]))
        for counts, part in zip(lengths, parts, strict=True)
    ]


def renumbered(ctx: ProgramContext, rows: Rows, numbers: Indices) -> Rows:
    """This PE's rows once every row has gone to its number, in a permutation."""
    slots, groups = by_owner(numbers, ctx.npes)
    arrived = ctx.alltoall([(slots[each], *_Parcel.of_rows(rows.take(each))) for each in groups])
    slots, *parts = map(_joined, zip(*arrived, strict=True))
    del arrived
    sources = np.empty(len(slots), np.int64)
    sources[slots] = np.arange(len(slots))
    return Rows.of(*parts).take(sources)


def by_owner(indices: Indices, npes: int) -> tuple[Indices, list[Indices]]:
    """Each index's slot on its PE; and for each PE, the positions of its indices."""
    slots = indices // np.uint32(npes)
    groups = grouped(npes, indices - slots * np.uint32(npes), np.arange(len(slots), dtype="u4"))
    return slots, np.split(groups.columns, groups.offsets[1:-1])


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
    is_wanted = np.full(height, len(wanted) > 4 * height)  # Then most are, as a rule.
    if not is_wanted[:1].any():
        is_wanted[wanted] = True
    requests = ctx.alltoall([np.packbits(is_wanted[host::npes]) for host in range(npes)])
    for distance in range(1, npes):
        guest, host = (pe - distance) % npes, (pe + distance) % npes
        asked, lengths = (
            np.unpackbits(requests[guest], count=rows.height).view(bool),
            rows.lengths(),
        )
        is_most = 2 * lengths.dot(asked) > len(rows.columns)
        parcels: list[Any] = [None] * npes
        parcels[guest] = _Parcel.of_rows(rows if is_most else rows.where(asked.repeat(lengths)))
        yield host, Rows.of(*ctx.alltoall(parcels)[host])
