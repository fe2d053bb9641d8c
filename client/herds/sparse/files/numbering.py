"""Numbers the ids of an edge list 0, 1, 2, ... in sorted order, with no PE seeing them all.

Ids go to their owners by a sample sort and come back as numbers. Integers that lie close together
take a short cut: a table of their span, when that is no larger than a PE's share of the edges.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from herds.sparse.build import check_shape
from herds.sparse.rows import Array

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

_SAMPLES_PER_PE = 64
_SMALL_SPAN = 1 << 16


def number(ctx: ProgramContext, ids: Array) -> tuple[Array, int, Array]:
    """The number of each of this PE's `ids`, how many there are, and its own rows' labels."""
    bounds = [int(ids.min()), int(ids.max())] if len(ids) else []
    counts, all_bounds = zip(*ctx.allgather((len(ids), bounds)), strict=True)
    low, high = (pick(itertools.chain(*all_bounds), default=0) for pick in (min, max))
    if high - low < max(_SMALL_SPAN, sum(counts) // ctx.npes):
        return _by_table(ctx, ids, low, high - low + 1)
    return _by_sorting(ctx, ids)


def number_text(ctx: ProgramContext, chunks: list[Any]) -> tuple[Array, int, Array]:
    """`number`, for Arrow arrays of text. Only distinct ids become Python strings."""
    import pyarrow as pa

    text = pa.large_string()
    return _by_sorting(ctx, pa.chunked_array([c.cast(text) for c in chunks], text).combine_chunks())


def _by_table(ctx: ProgramContext, ids: Array, low: int, span: int) -> tuple[Array, int, Array]:
    places = (ids - low if low else ids).view(np.int64)
    present = np.zeros(span, np.uint8)
    present[places] = 1
    present = ctx.allreduce(present, "max")
    found = np.flatnonzero(present)
    check_shape((len(found), len(found)))
    labels = found[ctx.pe :: ctx.npes].astype(ids.dtype) + low
    numbers = np.cumsum(present, dtype=np.uint32) - present
    return numbers[places], len(found), labels


def _by_sorting(ctx: ProgramContext, ids: Any) -> tuple[Array, int, Array]:
    distinct, positions = _distinct(ids)
    step = max(1, len(distinct) // _SAMPLES_PER_PE)
    samples = np.sort(np.concatenate(ctx.allgather(distinct[::step].copy())))
    splitters = samples[np.arange(1, ctx.npes) * len(samples) // ctx.npes]
    cuts = [0, *np.searchsorted(distinct, splitters), len(distinct)]
    asked = send(ctx, [distinct[start:end] for start, end in itertools.pairwise(cuts)])

    owned, ranks = _distinct(np.concatenate(asked))
    counts = ctx.allgather(len(owned))
    first, count = sum(counts[: ctx.pe]), sum(counts)
    check_shape((count, count))
    askers = np.repeat(np.arange(ctx.npes), list(map(len, asked)))
    # Owners answer in the order of asking and hold ascending ranges, so the answers line up.
    (numbers,) = ctx.exchange(askers, ranks + np.uint32(first))
    labels = send(ctx, [owned[(pe - first) % ctx.npes :: ctx.npes] for pe in range(ctx.npes)])
    return numbers[positions], count, np.concatenate(labels)


def _distinct(ids: Any) -> tuple[Array, Array]:
    """The sorted distinct ids, and where each of `ids` is among them. Hashing drops the repeats."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(ids, np.ndarray):
        ids = pa.array(ids, pa.large_string() if ids.dtype == object else None)
    coded = ids.dictionary_encode()
    order = np.asarray(pc.sort_indices(coded.dictionary))
    ranks = np.empty(len(order), np.uint32)
    ranks[order] = np.arange(len(order))
    return np.asarray(coded.dictionary.take(order)), ranks[np.asarray(coded.indices)]


def send(ctx: ProgramContext, shares: list[Array]) -> list[Array]:
    """Give the ids `shares[pe]` to each PE, and return what each of them sent here."""
    packed = list(map(pack, shares))
    pes, sizes = np.arange(ctx.npes, dtype=np.uint16), list(map(len, packed))
    (sizes_here,) = ctx.exchange(pes, sizes)
    (arrived,) = ctx.exchange(np.repeat(pes, sizes), np.concatenate(packed))
    return [unpack(part, shares[0].dtype) for part in np.split(arrived, np.cumsum(sizes_here)[:-1])]


def pack(ids: Array) -> Array:
    """Ids with a fixed width. Text becomes bytes, so that one long id does not widen all others."""
    if ids.dtype != object:
        return ids
    return np.frombuffer(msgspec.json.encode(ids.tolist()), np.uint8)


def unpack(packed: Array, dtype: DTypeLike) -> Array:
    is_text = np.dtype(dtype).hasobject
    return np.array(msgspec.json.decode(packed.data), object) if is_text else packed
