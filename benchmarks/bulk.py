"""Programs and graph apps on inputs unlike those of the rows: huge, skewed, tiny and cold."""

from __future__ import annotations

import os
import statistics
import tempfile
from unittest import mock

import numpy as np

import herds
from benchmarks import usage, work
from benchmarks.figures import Figures
from benchmarks.harness import Stopwatch, check
from benchmarks.rows import NPES
from herds import apps, sparse

figure = Figures("python -m benchmarks.bulk", __doc__)

_EDGES_PER_VERTEX = 12


def seconds(call, *args, **options):
    with Stopwatch() as clock:
        result = call(*args, **options)
    return clock.seconds, result


def median_seconds(ctx, call, repeats=3):
    """In a program, after one call that is not counted."""

    def once():
        call()
        ctx.barrier()

    once()
    return statistics.median(seconds(once)[0] for _ in range(repeats))


def one_step_from(graph, source, hops):
    """Whether the hops of the source's own neighbours are right, and no others are as low."""
    return np.array_equal(np.flatnonzero(hops == 1), graph.row(source)[0])


@figure
def rmat(scaled):
    """An R-MAT graph of two sizes through three apps; the peak is the larger node's."""
    for edges in scaled(13_000_000), scaled(52_000_000):
        scale = max(3, round(np.log2(edges / _EDGES_PER_VERTEX)))
        with herds.local(NPES) as cluster:
            made, graph = seconds(sparse.rmat, cluster, "G", scale, edges, seed=1)
            ranked, ranks = seconds(apps.pagerank, graph)
            hub = int(ranks.argmax())
            searched, hops = seconds(apps.bfs, graph, hub)
            joined, firsts = seconds(apps.components, graph)
            peak = usage.peak_bytes(cluster)
            check(abs(ranks.sum() - 1) < 1e-9 and one_step_from(graph, hub, hops))
            check((firsts[hops >= 0] == firsts[hub]).all() and (firsts[firsts] == firsts).all())
            yield (
                f"{graph.nnz:,} edges, {np.count_nonzero(hops == 1):,} from the hub: made in "
                f"{made:.1f} s, PageRank {ranked:.1f} s, BFS {searched:.2f} s, components "
                f"{joined:.2f} s; peak {peak / 2**20:,.0f} MiB"
            )


@figure
def tables(scaled):
    """Millions of accesses a second, by all PEs, to tables of several sizes."""

    def program(ctx, n, slots, skewed):
        rng, size = np.random.default_rng(ctx.pe), slots * ctx.npes
        indices = (rng.zipf(1.3, n) - 1) % size if skewed else rng.integers(size, size=n)
        counts, own = np.full(slots, 0), np.arange(ctx.pe, size, ctx.npes)
        added = median_seconds(ctx, lambda: ctx.scatter_add(counts, indices))
        gathered = median_seconds(ctx, lambda: ctx.gather(own, indices))
        check(ctx.allreduce(counts.sum()) == 4 * n * ctx.npes)
        check(np.array_equal(ctx.gather(own, indices), indices))
        return [n * ctx.npes / each / 1e6 for each in (added, gathered)]

    n = scaled(work.WIDE_PER_PE)
    for npes in NPES, NPES + 1:
        with herds.local(npes) as cluster:
            for slots, skewed in (8, False), (n // 8, True), (5 * n, False), (5 * n, True):
                added, gathered = cluster.run(program, n, slots, skewed)[0]
                yield (
                    f"{npes} PEs, {slots:,} slots each, {'Zipf' if skewed else 'uniform'}: "
                    f"scatter_add {added:.0f}, gather {gathered:.0f}"
                )


@figure
def small_calls(scaled):
    """Microseconds for each of many calls that carry next to nothing."""

    def program(ctx, calls, pushes):
        table, one, rows = np.zeros(100), np.zeros(1, int), np.arange(8)

        def push(count, pes, column):
            arrived = []
            with ctx.conveyor(lambda batch: arrived.append(len(batch))) as conveyor:
                for _ in range(count):
                    conveyor.push(pes, column)
            return sum(arrived)

        def region():
            with ctx.comm_region():
                pass

        collectives = {
            "barrier": ctx.barrier,
            "allreduce": lambda: ctx.allreduce(1),
            "alltoall": lambda: ctx.alltoall([one] * ctx.npes),
            "exchange": lambda: ctx.exchange(one, one),
            "gather": lambda: ctx.gather(table, one),
            "scatter_add": lambda: ctx.scatter_add(table, one),
            "conveyor": lambda: push(1, 0, 1),
            "comm_region": region,
        }
        times = {
            name: median_seconds(ctx, lambda call=call: [call() for _ in range(calls)]) / calls
            for name, call in collectives.items()
        }
        for name, row in ("push of a number", (0, 1)), ("push of 8 rows", (rows % ctx.npes, rows)):
            times[name] = median_seconds(ctx, lambda row=row: push(pushes, *row)) / pushes
        return times

    calls = scaled(40)
    with herds.local(NPES) as cluster:
        times = cluster.run(program, calls, scaled(10_000))[0]
        times["run"] = statistics.median(seconds(cluster.run, id)[0] for _ in range(calls))
    yield ", ".join(f"{name} {each * 1e6:,.1f}" for name, each in times.items())


@figure
def first_calls(scaled):
    """Seconds for a new cluster's first call of each, which compiles its loops or loads them."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        for state in "empty", "filled":
            with herds.local(NPES) as cluster:
                made, graph = seconds(sparse.erdos_renyi, cluster, "G", scaled(100), 0.1, seed=1)
                times = {"erdos_renyi": made, "transpose": seconds(graph.transpose, "T")[0]}
                for app, *args in (
                    (apps.triangles, graph),
                    (apps.sssp, graph, 0),
                    (apps.components, graph),
                    (apps.pagerank, graph),
                    (apps.randperm, cluster, 100),
                    (apps.histogram, cluster, [1], 9),
                ):
                    times[app.__name__] = seconds(app, *args)[0]
            yield f"cache {state}: " + ", ".join(f"{name} {s:.2f}" for name, s in times.items())


if __name__ == "__main__":
    figure.main()
