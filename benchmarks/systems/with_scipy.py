"""SciPy, on one core."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csgraph

from benchmarks import graphs
from benchmarks.harness import Stopwatch, Suite, check

suite = Suite()


@suite.row("transpose", graphs.ROWS)
def transpose(_, n):
    matrix = graphs.pattern(n)
    with Stopwatch() as clock:
        result = matrix.T.tocsr()
    graphs.check_transposed(result, n)
    return clock.seconds


@suite.row("permute", graphs.ROWS)
def permute(_, n):
    matrix, (rows, cols) = graphs.pattern(n), graphs.orders(n)
    with Stopwatch() as clock:
        result = matrix[rows][:, cols]
        result.sort_indices()  # As ours and bale's are.
    graphs.check_permuted(result, n)
    return clock.seconds


@suite.row("sssp", graphs.ROWS)
def sssp(_, n):
    matrix = graphs.weighted(n)
    with Stopwatch() as clock:
        distances = csgraph.dijkstra(matrix, indices=0)
    check(np.array_equal(distances, graphs.distances(n)))
    return clock.seconds


if __name__ == "__main__":
    suite.run(None)
