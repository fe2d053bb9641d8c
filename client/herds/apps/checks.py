"""An independent checker for each app: is this result right?

Each takes what its app took and then the result, from a client or collectively in a program. They
use plain NumPy and other methods than the apps do, and are slower.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from herds.apps.graphs import row_of
from herds.sparse import spmd
from herds.sparse.matrix import Matrix
from herds.sparse.rows import Array, batches, spans
from herds.sparse.spmd import Caller, Dealt

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

_WEDGES_PER_BATCH = 1 << 20


def histogram(caller: Caller, indices: ArrayLike, counts: ArrayLike) -> bool:
    return _holds(caller, _histogram, *_dealt(np.ravel(indices), counts))


def index_gather(caller: Caller, table: ArrayLike, indices: ArrayLike, values: ArrayLike) -> bool:
    return _holds(caller, _index_gather, *_dealt(table, indices, values))


def randperm(caller: Caller, n: int, permutation: ArrayLike) -> bool:
    return _holds(caller, _is_permutation, *_dealt(permutation), n)


def same(matrix: Matrix, copy: Matrix) -> bool:
    """For a matrix that was written to a file and read back."""
    return permute(matrix, None, None, copy) and _holds(matrix.caller, _same_labels, matrix, copy)


def transpose(matrix: Matrix, result: Matrix) -> bool:
    return result.shape == matrix.shape[::-1] and _holds(matrix.caller, _transpose, matrix, result)


def permute(matrix: Matrix, rows: ArrayLike | None, cols: ArrayLike | None, result: Matrix) -> bool:
    orders = [None if order is None else Dealt(np.asarray(order)) for order in (rows, cols)]
    return result.shape == matrix.shape and _holds(matrix.caller, _permute, matrix, *orders, result)


def toposort(matrix: Matrix, rows: ArrayLike, cols: ArrayLike) -> bool:
    return _holds(matrix.caller, _toposort, matrix, *_dealt(rows, cols))


def triangles(graph: Matrix, count: int) -> bool:
    return _holds(graph.caller, _triangles, graph, count)


def bfs(graph: Matrix, source: int | str, hops: ArrayLike) -> bool:
    distances = np.where(np.equal(hops, -1), np.inf, hops)
    return _holds(graph.caller, _paths, graph, source, False, *_dealt(distances))


def sssp(graph: Matrix, source: int | str, distances: ArrayLike) -> bool:
    return _holds(graph.caller, _paths, graph, source, True, *_dealt(distances))


def components(graph: Matrix, firsts: ArrayLike) -> bool:
    return _holds(graph.caller, _components, graph, *_dealt(firsts))


def pagerank(
    graph: Matrix, ranks: ArrayLike, damping: float = 0.85, iterations: int | None = None
) -> bool:
    return _holds(graph.caller, _pagerank, graph, *_dealt(ranks), damping, iterations)


def _dealt(*vectors: ArrayLike) -> list[Dealt]:
    return [Dealt(np.asarray(vector)) for vector in vectors]


def _holds(caller: Caller, check: Callable[..., Any], *args: Any) -> bool:
    return spmd.call(caller, _on_all, check, *args)


def _on_all(ctx: ProgramContext, check: Callable[..., Any], *args: Any) -> bool:
    return _everywhere(ctx, check(ctx, *args))


def _everywhere(ctx: ProgramContext, holds: Any) -> bool:
    return all(ctx.allgather(bool(holds)))


def _same_labels(ctx: ProgramContext, matrix: Matrix, copy: Matrix) -> bool:
    return bool(matrix.local_labels().tolist() == copy.local_labels().tolist())


def _entries(ctx: ProgramContext, matrix: Matrix) -> tuple[Array, Array, Array]:
    rows = matrix.local_rows()
    return rows.entry_rows(ctx.pe, ctx.npes), rows.columns, rows.numbers()


def _send(ctx: ProgramContext, indices: Array, *columns: Array) -> tuple[Array, ...]:
    """Rows that arrive at the owners of their indices, which become slots there."""
    indices = indices.astype(np.int64)
    return ctx.exchange(indices % ctx.npes, indices // ctx.npes, *columns)


def _histogram(ctx: ProgramContext, indices: Array, counts: Array) -> bool:
    (slots,) = _send(ctx, indices)
    return np.array_equal(np.bincount(slots, minlength=len(counts)), counts)


def _index_gather(ctx: ProgramContext, table: Array, indices: Array, values: Array) -> bool:
    if not _everywhere(ctx, values.shape == indices.shape + table.shape[1:]):
        return False
    slots, claimed = _send(ctx, indices.ravel(), values.reshape(indices.size, *table.shape[1:]))
    return np.array_equal(table[slots], claimed, equal_nan=table.dtype.kind in "fc")


def _is_permutation(ctx: ProgramContext, piece: Array, n: int) -> bool:
    (slots,) = _send(ctx, piece)
    return _everywhere(ctx, np.array_equal(np.sort(slots), np.arange(len(spmd.own(ctx, n)))))


def _has_entries(ctx: ProgramContext, matrix: Matrix, rows: Array, *others: Array) -> bool:
    slots, columns, values = _send(ctx, rows, *others)
    order = np.lexsort((columns, slots))
    given = slots[order] * ctx.npes + ctx.pe, columns[order], values[order]
    pairs = zip(given, _entries(ctx, matrix), strict=True)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _transpose(ctx: ProgramContext, matrix: Matrix, result: Matrix) -> bool:
    rows, columns, values = _entries(ctx, result)
    return _has_entries(ctx, matrix, columns, rows, values)


def _permute(
    ctx: ProgramContext, matrix: Matrix, rows: Array | None, cols: Array | None, result: Matrix
) -> bool:
    i, j, values = _entries(ctx, result)
    i, j = i if rows is None else ctx.gather(rows, i), j if cols is None else ctx.gather(cols, j)
    return _has_entries(ctx, matrix, i, j, values)


def _toposort(ctx: ProgramContext, matrix: Matrix, rows: Array, cols: Array) -> bool:
    n = matrix.shape[0]
    if not (_is_permutation(ctx, rows, n) and _is_permutation(ctx, cols, n)):
        return False
    positions = []
    for order, indices in zip((rows, cols), _entries(ctx, matrix)[:2], strict=True):
        slots, places = _send(ctx, order, spmd.own_array(ctx, n))
        positions.append(ctx.gather(places[np.argsort(slots)], indices))
    i, j = positions
    return ctx.allreduce(np.count_nonzero(i == j)) == n and bool((i <= j).all())


def _triangles(ctx: ProgramContext, graph: Matrix, count: int) -> bool:
    """Ask the owner of each wedge's missing edge whether it is there."""
    n = np.uint64(graph.shape[0])
    tails, heads, _ = _entries(ctx, graph)
    ends = np.stack([tails, heads])[:, tails != heads]
    slots, heads = _send(ctx, ends.ravel(), ends[::-1].ravel())
    edges = np.unique(slots.astype(np.uint64) * n + heads)
    slots, heads = (part.astype(np.int64) for part in np.divmod(edges, n))
    degrees = np.bincount(slots, minlength=len(spmd.own(ctx, int(n))))
    lead = ctx.gather(degrees, heads) - degrees[slots]
    is_up = (lead > 0) | ((lead == 0) & (heads > slots * ctx.npes + ctx.pe))
    slots, heads = slots[is_up], heads[is_up]
    found = []

    def answer(asked: Array) -> None:
        at = np.searchsorted(edges, asked).clip(max=len(edges) - 1)
        found.append(np.count_nonzero(edges[at] == asked))

    nexts = np.arange(len(slots)) + 1
    later = np.searchsorted(slots, slots, "right") - nexts
    with ctx.conveyor(answer) as conveyor:
        for batch in batches(later, _WEDGES_PER_BATCH):
            first = np.repeat(heads[batch], later[batch]).astype(np.uint64)
            second = heads[spans(nexts[batch], later[batch])].astype(np.uint64)
            conveyor.push(first % ctx.npes, first // ctx.npes * n + second)
    return bool(ctx.allreduce(sum(found)) == count)


def _lowest(ctx: ProgramContext, state: Array, tails: Array, heads: Array, steps: Any) -> Array:
    """Bellman and Ford: lower each head to its tail's state and a step, until nothing changes."""
    while True:
        before = state.copy()
        np.minimum.at(state, *_send(ctx, heads, ctx.gather(state, tails) + steps))
        if _everywhere(ctx, np.array_equal(before, state)):
            return state


def _paths(ctx: ProgramContext, graph: Matrix, source: Any, weighted: bool, claimed: Array) -> bool:
    tails, heads, weights = _entries(ctx, graph)
    start = np.where(spmd.own_array(ctx, graph.shape[0]) == row_of(ctx, graph, source), 0, np.inf)
    return np.array_equal(_lowest(ctx, start, tails, heads, weights if weighted else 1), claimed)


def _components(ctx: ProgramContext, graph: Matrix, claimed: Array) -> bool:
    ends = np.stack(_entries(ctx, graph)[:2])
    start = spmd.own_array(ctx, graph.shape[0])
    return np.array_equal(_lowest(ctx, start, ends.ravel(), ends[::-1].ravel(), 0), claimed)


def _pagerank(
    ctx: ProgramContext, graph: Matrix, claimed: Array, damping: float, iterations: int | None
) -> bool:
    """Repeat the iterations; or see that one more changes nothing."""
    n, rows = max(graph.shape[0], 1), graph.local_rows()
    if not _everywhere(ctx, claimed.shape == (rows.height,)):
        return False
    degrees = rows.lengths()
    ranks = claimed if iterations is None else np.full(rows.height, 1 / n)
    for _ in range(1 if iterations is None else iterations):
        inflow = np.full(rows.height, ctx.allreduce(ranks[degrees == 0].sum()) / n)
        ctx.scatter_add(inflow, rows.columns, np.repeat(ranks / degrees.clip(1), degrees))
        ranks = (1 - damping) / n + damping * inflow
    return bool(ctx.allreduce(np.abs(ranks - claimed).sum()) < 1e-9)
