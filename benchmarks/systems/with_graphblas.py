"""python-graphblas, with as many threads as HERDS has PEs."""

from __future__ import annotations

import graphblas

from benchmarks import graphs
from benchmarks.harness import Stopwatch, Suite, check
from benchmarks.rows import NPES

suite = Suite()


@suite.row("triangles", graphs.ROWS)
def triangles(_, n):
    """The faster of Sandia's two masked products: by rows, and by dot products."""
    edges, pairs = graphblas.io.from_scipy_sparse(graphs.lower(n)), graphblas.semiring.plus_pair
    seconds = []
    for right in (edges, edges.T):
        with Stopwatch() as clock:
            count = pairs["INT64"](edges @ right).new(mask=edges.S).reduce_scalar().get(0)
        check(count == graphs.triangles(n))
        seconds.append(clock.seconds)
    return min(seconds)


if __name__ == "__main__":
    graphblas.ss.config["nthreads"] = NPES
    suite.run(None)
