"""The sparse rows' inputs, the same for every system, and their answers by SciPy."""

from __future__ import annotations

import functools

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from benchmarks.harness import check

ROWS = 200_000
_ENTRIES_PER_ROW = 10


def _places(n):
    return np.random.default_rng(0).integers(n, size=(2, n * _ENTRIES_PER_ROW), dtype=np.int32)


def _ones(n, rows, cols):
    """One byte for each value: the nearest that SciPy comes to a pattern."""
    return scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, cols)), (n, n)).tocsr()


@functools.cache
def pattern(n):
    return _ones(n, *_places(n))


@functools.cache
def weighted(n):
    matrix = pattern(n).astype(np.float64)
    matrix.data = np.random.default_rng(1).random(matrix.nnz)
    return matrix


@functools.cache
def lower(n):
    """An undirected graph as bale holds one: each edge once, below the diagonal."""
    low, high = np.sort(_places(n), axis=0)
    return _ones(n, high[low < high], low[low < high])


@functools.cache
def orders(n):
    rng = np.random.default_rng(2)
    return rng.permutation(n).astype(np.int32), rng.permutation(n).astype(np.int32)


@functools.cache
def shuffled_triangle(n):
    rows, cols = orders(n)
    return (lower(n) + scipy.sparse.eye_array(n, dtype=bool)).tocsr()[rows][:, cols]


def check_same(matrix, wanted):
    check(matrix.shape == wanted.shape and not (matrix != wanted).nnz)


def check_transposed(matrix, n):
    check_same(matrix, _ones(n, *_places(n)[::-1]))


def check_permuted(matrix, n):
    (rows, cols), (row_order, col_order) = _places(n), orders(n)
    check_same(matrix, _ones(n, np.argsort(row_order)[rows], np.argsort(col_order)[cols]))


@functools.cache
def triangles(n):
    edges = lower(n).astype(np.int32)
    return int(((edges @ edges) * edges).sum())


@functools.cache
def distances(n):
    return csgraph.dijkstra(weighted(n), indices=0)


def check_toposort(rows, cols, n):
    check(all(np.array_equal(np.sort(order), np.arange(n)) for order in (rows, cols)))
    result = shuffled_triangle(n)[rows][:, cols]
    check(result.diagonal().all() and not scipy.sparse.tril(result, -1).nnz)
