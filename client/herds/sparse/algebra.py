"""The collectives behind `Matrix`'s methods. Each works on this PE's rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from herds.sparse import spmd, store
from herds.sparse.routing import by_owner, lookup, renumbered, transposed, visits
from herds.sparse.rows import Array, Indices, Rows, batches, compress, spans
from herds.sparse.store import Header, Name

if TYPE_CHECKING:
    from herds.program.context import ProgramContext
    from herds.sparse.matrix import Matrix

PRODUCTS_PER_BATCH = 1 << 20


def transpose(ctx: ProgramContext, name: Name, matrix: Matrix) -> Header:
    height, width = matrix.shape
    mine = transposed(ctx, matrix.local_rows(), width)
    return store.save(ctx, name, (width, height), mine, _labels(ctx, matrix))


def permute(
    ctx: ProgramContext,
    name: Name,
    matrix: Matrix,
    row_order: Array | None,
    column_order: Array | None,
) -> Header:
    rows, (height, width) = matrix.local_rows(), matrix.shape
    if row_order is not None:
        rows = renumbered(ctx, rows, _inverse(ctx, row_order, height, "rows"))
    if column_order is not None:
        numbers = _inverse(ctx, column_order, width, "cols")
        rows = rows._replace(columns=lookup(ctx, numbers, rows.columns, width))
        rows.sort()  # The values are this PE's private copy.
    return store.save(ctx, name, matrix.shape, rows, None)


def _inverse(ctx: ProgramContext, order: Array, count: int, what: str) -> Indices:
    def check_range() -> None:
        if order.ndim != 1 or (len(order) and order.dtype.kind not in "iu"):
            raise TypeError(f"{what} must be a vector of integers")
        if len(order) and not 0 <= order.min() <= order.max() < count:
            raise ValueError(f"{what} is not a permutation: it leaves the range 0 to {count - 1}")

    def check_complete() -> None:
        if len(inverse) and inverse.max() == count:
            absent = inverse.argmax() * ctx.npes + ctx.pe
            raise ValueError(f"{what} is not a permutation: it lacks {absent}")

    spmd.agree(ctx, check_range)
    positions = spmd.own_array(ctx, count).astype(np.uint32)
    slots, groups = by_owner(order.astype(np.uint32), ctx.npes)
    inverse = np.full(len(positions), count, np.uint32)
    for where, sources in ctx.alltoall([(slots.take(at), positions.take(at)) for at in groups]):
        inverse.put(where, sources)
    spmd.agree(ctx, check_complete)
    return inverse


def band(ctx: ProgramContext, name: Name, matrix: Matrix, lowest: int, highest: int) -> Header:
    rows = matrix.local_rows()
    diagonals = rows.columns.astype(np.int64) - rows.entry_rows(ctx.pe, ctx.npes)
    kept = rows.where((lowest <= diagonals) & (diagonals <= highest))
    return store.save(ctx, name, matrix.shape, kept, _labels(ctx, matrix))


def add(ctx: ProgramContext, name: Name, left: Matrix, right: Matrix) -> Header:
    labels = _labels(ctx, left, right)
    total = _sum([left.local_rows(), right.local_rows()])
    return store.save(ctx, name, left.shape, total.where(total.numbers() != 0), labels)


def matmul(ctx: ProgramContext, name: Name, left: Matrix, right: Matrix) -> Header:
    shape = left.shape[0], right.shape[1]
    labels = _labels(ctx, left, right)
    mine, theirs = left.local_rows(), right.local_rows()
    dtype = np.result_type(left.dtype or np.int64, right.dtype or np.int64)
    terms = [Rows(np.zeros_like(mine.offsets), np.empty(0, np.uint32), np.empty(0, dtype))]
    for host, visiting in visits(ctx, theirs, mine.columns, right.shape[0]):
        facing = mine.where(mine.columns % ctx.npes == host)
        for term in _products(facing._replace(columns=facing.columns // ctx.npes), visiting):
            terms.append(term)
            # Merging whenever the terms have doubled keeps time and memory linear.
            sizes = [len(term.columns) + term.height for term in terms]
            if sum(sizes[1:]) > max(sizes[0], PRODUCTS_PER_BATCH):
                terms = [_sum(terms)]
    total = _sum(terms)
    total = total.where(total.numbers() != 0)
    return store.save(ctx, name, shape, total, labels if shape[0] == shape[1] else None)


def _products(left: Rows, right: Rows) -> Iterator[Rows]:
    """Terms that add up to `left @ right`, each made from a bounded number of products."""
    slots, counts = left.entry_rows(), right.lengths()[left.columns]
    factors, others = left.numbers(), right.numbers()
    for batch in batches(counts, max(PRODUCTS_PER_BATCH, left.height)):
        repeats = counts[batch]
        at = spans(right.offsets[left.columns[batch]], repeats)
        products = np.repeat(factors[batch], repeats) * others[at]
        yield compress(left.height, np.repeat(slots[batch], repeats), right.columns[at], products)


def _sum(terms: list[Rows]) -> Rows:
    entries = [(term.entry_rows(), term.columns, term.numbers()) for term in terms]
    slots, columns, values = map(np.concatenate, zip(*entries, strict=True))
    del entries
    return compress(terms[0].height, slots, columns, values)


def matvec(ctx: ProgramContext, matrix: Matrix, x: Array) -> Array:
    rows = matrix.local_rows()
    dtype = np.result_type(matrix.dtype or np.int64, *ctx.allgather(x.dtype))
    filled = np.flatnonzero(rows.lengths())
    y = np.zeros((rows.height, *x.shape[1:]), dtype)
    for column in np.ndindex(x.shape[1:]):
        products = lookup(ctx, x[:, *column].astype(dtype), rows.columns, matrix.shape[1])
        if rows.values is not None:
            products *= rows.values
        y[filled, *column] = np.add.reduceat(products, rows.offsets[filled], dtype=dtype)
    return y


def _labels(ctx: ProgramContext, *operands: Matrix) -> Array | None:
    """This PE's share of the ids that the operands have, which must be the same."""
    shares = [matrix.local_labels() for matrix in operands if matrix.has_labels]

    def check_same() -> None:
        if not np.array_equal(shares[0], shares[1]):
            names = " and ".join(repr(matrix.name) for matrix in operands)
            raise ValueError(f"{names} have different labels, so their rows do not line up")

    if len(shares) > 1:
        spmd.agree(ctx, check_same)
    return shares[0] if shares else None
