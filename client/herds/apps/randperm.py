"""A uniformly random permutation, by throwing darts.

Each number is thrown to a uniformly random PE, there into a uniformly random bucket, and each
bucket is shuffled. No number is treated differently from another, so all orders are equally
likely. The buckets fit the cache, which a shuffle of a PE's whole piece would keep missing.
"""

from __future__ import annotations

import itertools
import operator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from herds.sparse.generators import check_seed
from herds.sparse.spmd import Caller, check_caller
from herds_proto.errors import ProgramError

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

_BATCH_DARTS = 1 << 17
_ROUND_DARTS = 1 << 20  # One batch for every PE.
_BUCKET_DARTS = 1 << 15
_BUCKETS_MAX = 256  # A dart's bucket is one random byte.


def randperm(caller: Caller, n: int, seed: int | None = None) -> NDArray[np.int64]:
    """A permutation of `range(n)`, which the seed and the number of PEs determine.

    A client gets all of it. In a program each PE gets a piece of about `n / npes` numbers, and
    the pieces join in rank order.
    """
    check_caller(caller)
    n = operator.index(n)
    if n < 0:
        raise ValueError(f"n must not be negative, but is {n}")
    check_seed(seed)
    if caller.pe is None:
        return np.concatenate(caller.run(randperm, n, seed))
    ctx = cast("ProgramContext", caller)
    if len(set(sizes := ctx.allgather(n))) > 1:
        raise ProgramError(f"the ranks called randperm with different n: {sizes}")
    bits = np.random.PCG64DXSM(np.random.SeedSequence(seed, spawn_key=[caller.pe]))
    return _shuffled(_throw(ctx, n, bits), bits)


def _throw(ctx: ProgramContext, n: int, bits: np.random.BitGenerator) -> list[NDArray[Any]]:
    """The numbers that land on this PE, in ascending batches."""
    from herds.apps import darts

    start, end = n * ctx.pe // ctx.npes, n * (ctx.pe + 1) // ctx.npes
    narrow = np.uint32 if n <= 1 << 32 else np.int64
    by_pe = np.empty((ctx.npes, min(_BATCH_DARTS, _ROUND_DARTS // ctx.npes)), narrow)
    landed: list[NDArray[Any]] = []
    spare = np.empty(0, narrow)

    def land(batch: NDArray[Any]) -> None:
        # One large array gets huge pages, where each batch's own would fault in 4 KiB at a time.
        nonlocal spare
        if len(batch) > len(spare):
            spare = np.empty(max(len(batch), n // ctx.npes // 4), narrow)
        landed.append(spare[: len(batch)])
        landed[-1][:] = batch
        spare = spare[len(batch) :]

    with ctx.conveyor(land) as conveyor:
        while start < end:
            draws = _random(bits, min(by_pe.size, end - start), np.uint16)
            fill = np.zeros(ctx.npes, np.uint64)
            start = darts.throw(draws, start, by_pe, fill)
            for pe, count in enumerate(fill.tolist()):
                conveyor.push(pe, by_pe[pe, :count])
    # Each sender throws its own ascending range, so this undoes the order of arrival.
    return sorted(landed, key=lambda batch: int(batch[0]))


def _shuffled(batches: list[NDArray[Any]], bits: np.random.BitGenerator) -> NDArray[np.int64]:
    from herds.apps import darts

    piece = np.empty(sum(map(len, batches)), np.int64)
    buckets = min(_BUCKETS_MAX, 1 << (len(piece) // _BUCKET_DARTS).bit_length())
    labels = _random(bits, len(piece), np.uint8)
    labels &= buckets - 1
    cursors = np.zeros(buckets, np.uint64)
    darts.find_starts(labels, cursors)
    for batch in batches:
        darts.drop(batch, labels, cursors, piece)
        labels = labels[len(batch) :]
    for start, end in itertools.pairwise([0, *cursors.tolist()]):
        while end - start > 1:
            draws = _random(bits, end - start - 1, np.uint32)
            end = start + darts.shuffle(piece[start:end], draws)
    return piece


def _random(bits: np.random.BitGenerator, count: int, dtype: type[np.generic]) -> NDArray[Any]:
    words = -(-count * np.dtype(dtype).itemsize // 8)
    return bits.random_raw(words).view(dtype)[:count]
