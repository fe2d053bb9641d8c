"""HERDS with its default settings: a local cluster, or with `--durable` a deployed one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np

import herds
from benchmarks import dask_graphs, executors, graphs, work
from benchmarks.corners import workloads
from benchmarks.corners.on_herds import HerdsTasks
from benchmarks.harness import Job, Stopwatch, Suite, check
from benchmarks.rows import NPES
from examples.randperm import randperm_by_darts
from herds import apps, sparse
from herds.sparse.spmd import interleave
from tests.cluster.nodes import Nodes

suite = Suite()
executors.add_rows(suite, functools.cache(lambda cluster: cluster.executor()))
dask_graphs.add_rows(suite, lambda cluster: cluster.get)
_serials = itertools.count()


@contextlib.contextmanager
def fresh_namespace(cluster):
    """Keys that no earlier sample has defined, since defining one again would cost nothing."""
    namespace = f"sample{next(_serials)}"
    yield namespace
    cluster.drop(namespace)
    cluster.flush()


def declare_then_fetch(cluster, n, kernel):
    with fresh_namespace(cluster) as ns:
        with Stopwatch() as clock:
            refs = [cluster.transform((ns, i, 0), kernel, args=(i,)) for i in range(n)]
            values = cluster.fetch(refs)
        work.check_increments(values, n)
    return n / clock.seconds


@suite.row("independent", 50_000)
def independent(cluster, n):
    return declare_then_fetch(cluster, n, cluster.register(work.increment))


@suite.row("plain-def", 50_000)
def plain_def(cluster, n):
    return declare_then_fetch(cluster, n, work.increment)


@suite.row("closures", 50_000)
def closures(cluster, n):
    def incrementer(x):
        return lambda: x + 1

    with fresh_namespace(cluster) as ns:
        with Stopwatch() as clock:
            refs = [cluster.transform((ns, i, 0), incrementer(i)) for i in range(n)]
            values = cluster.fetch(refs)
        work.check_increments(values, n)
    return n / clock.seconds


def follow_chain(cluster, n, stride):
    """Step i has the index `i * stride`, which decides its PE."""
    increment = cluster.register(work.increment)
    with fresh_namespace(cluster) as ns:
        with Stopwatch() as clock:
            ref = cluster.put((ns, 0, 0), 0)
            for i in range(1, n + 1):
                ref = cluster.transform((ns, i * stride, i), increment, [ref])
            value = cluster.fetch(ref)
        check(value == n)
    return n / clock.seconds


@suite.row("chain", 50_000)
def chain(cluster, n):
    return follow_chain(cluster, n, stride=0)


@suite.row("hops", 2_000)
def hops(cluster, n):
    return follow_chain(cluster, n, stride=1)


@suite.row("tree", 1 << 15)
def tree(cluster, leaves):
    increment, add = cluster.register(work.increment), cluster.register(work.add)
    with fresh_namespace(cluster) as ns:
        with Stopwatch() as clock:
            refs = [cluster.transform((ns, i, 0), increment, args=(i,)) for i in range(leaves)]
            for i in range(leaves - 1):
                refs.append(cluster.transform((ns, i, 1), add, refs[2 * i : 2 * i + 2]))
            total = cluster.fetch(refs[-1])
        check(total == work.sum_below(leaves + 1))
    return len(refs) / clock.seconds


@suite.row("latency", 1_000)
def latency(cluster, n):
    increment = cluster.register(work.increment)
    with fresh_namespace(cluster) as ns:
        with Stopwatch() as clock:
            values = [
                cluster.fetch(cluster.transform((ns, i, 0), increment, args=(i,))) for i in range(n)
            ]
        work.check_increments(values, n)
    return clock.seconds / n


@suite.row("puts", 50_000)
def puts(cluster, n):
    with fresh_namespace(cluster) as ns:
        with Stopwatch() as clock:
            refs = [cluster.put((ns, i, 0), i + 1) for i in range(n)]
            cluster.flush()
        work.check_increments(cluster.fetch(refs), n)
    return n / clock.seconds


@suite.row("map", 1_000_000)
def map_range(cluster, n):
    increment, numbers = cluster.register(work.increment), np.arange(n)
    with fresh_namespace(cluster) as ns:
        source, result = herds.KeyRange(ns, range(n), 0), herds.KeyRange(ns, range(n), 1)
        with Stopwatch() as clock:
            cluster.put(source, numbers)
            cluster.map(result, increment, [source])
            values = cluster.fetch(result)
        work.check_increments(values, n)
    return n / clock.seconds


@suite.row("large-in", work.LARGE_ELEMENTS)
def large_in(cluster, n):
    read, array = cluster.register(work.read_large), work.make_large(n)
    with fresh_namespace(cluster) as ns:
        with Stopwatch() as clock:
            stored = cluster.put((ns, 0, 0), array)
            total = cluster.fetch(cluster.transform((ns, 0, 1), read, [stored]))
        check(total == work.sum_below(n))
    return array.nbytes / clock.seconds


@suite.row("large-out", work.LARGE_ELEMENTS)
def large_out(cluster, n):
    make = cluster.register(work.make_large)
    with fresh_namespace(cluster) as ns:
        with Stopwatch() as clock:
            array = cluster.fetch(cluster.transform((ns, 0, 0), make, args=(n,)))
        work.check_large(array, n)
    return array.nbytes / clock.seconds


def timed(ctx, collective, *args):
    """In a program: the seconds until every PE has finished, and this PE's result."""
    ctx.barrier()
    with Stopwatch() as clock:
        result = collective(*args)
        ctx.barrier()
    return clock.seconds, result


def run_shuffle(cluster, program, total):
    seconds, pieces = zip(*cluster.run(program), strict=True)
    work.check_shuffled(pieces, total)
    return max(seconds)


@suite.row("darts", 100_000)
def darts(cluster, per_pe):
    seed = next(_serials)
    seconds = run_shuffle(
        cluster, lambda ctx: timed(ctx, randperm_by_darts, ctx, per_pe, seed), per_pe * NPES
    )
    for namespace in {ref.key.namespace for ref in cluster.keys()}:
        cluster.drop(namespace, dependents=True)
    cluster.flush()
    return per_pe * NPES / seconds


@suite.row("scatter_add", work.BULK_PER_PE)
def scatter_add(cluster, n, *width):
    def program(ctx):
        table = work.CyclicTable(ctx.pe, ctx.npes, n, *width)
        counts = table.zeros()
        seconds, _ = timed(ctx, ctx.scatter_add, counts, table.indices)
        table.check_counts(counts)
        return seconds

    return max(cluster.run(program))


@suite.row("gather", work.BULK_PER_PE)
def gather(cluster, n, *width):
    def program(ctx):
        table = work.CyclicTable(ctx.pe, ctx.npes, n, *width)
        seconds, values = timed(ctx, ctx.gather, table.contents(), table.indices)
        table.check_gathered(values)
        return seconds

    return max(cluster.run(program))


@suite.row("scatter_add-wide", work.WIDE_PER_PE)
def scatter_add_wide(cluster, n):
    return scatter_add(cluster, n, work.WIDE_SLOTS_PER_ACCESS)


@suite.row("gather-wide", work.WIDE_PER_PE)
def gather_wide(cluster, n):
    return gather(cluster, n, work.WIDE_SLOTS_PER_ACCESS)


@suite.row("randperm", work.BULK_PER_PE)
def randperm(cluster, per_pe):
    n = per_pe * NPES
    return run_shuffle(cluster, lambda ctx: timed(ctx, lambda: apps.randperm(ctx, n, seed=1)), n)


@contextlib.contextmanager
def stored(cluster, matrix):
    coo = matrix.tocoo()
    with fresh_namespace(cluster) as ns:
        values = None if coo.dtype == bool else coo.data
        yield sparse.from_coo(cluster, ns, coo.shape, coo.row, coo.col, values)


def run_on(cluster, matrix, collective, *vectors):
    """The seconds that `collective(stored matrix, *shares)` takes in a program, and its results."""

    def program(ctx, matrix, *vectors):
        return timed(ctx, collective, matrix, *(v[ctx.pe :: ctx.npes] for v in vectors))

    with stored(cluster, matrix) as ours:
        seconds, results = zip(*cluster.run(program, ours, *vectors), strict=True)
    return max(seconds), results


@suite.row("transpose", graphs.ROWS)
def transpose(cluster, n):
    with fresh_namespace(cluster) as ns:
        seconds, _ = run_on(cluster, graphs.pattern(n), lambda matrix: matrix.transpose(ns))
        graphs.check_transposed(sparse.open(cluster, ns).to_scipy(), n)
    return seconds


@suite.row("permute", graphs.ROWS)
def permute(cluster, n):
    with fresh_namespace(cluster) as ns:
        seconds, _ = run_on(
            cluster, graphs.pattern(n), lambda m, *orders: m.permute(ns, *orders), *graphs.orders(n)
        )
        graphs.check_permuted(sparse.open(cluster, ns).to_scipy(), n)
    return seconds


@suite.row("triangles", graphs.ROWS)
def triangles(cluster, n):
    seconds, counts = run_on(cluster, graphs.lower(n), apps.triangles)
    check(set(counts) == {graphs.triangles(n)})
    return seconds


@suite.row("sssp", graphs.ROWS)
def sssp(cluster, n):
    seconds, shares = run_on(cluster, graphs.weighted(n), lambda graph: apps.sssp(graph, 0))
    check(np.array_equal(interleave(shares), graphs.distances(n)))
    return seconds


@suite.row("toposort", graphs.ROWS)
def toposort(cluster, n):
    seconds, shares = run_on(cluster, graphs.shuffled_triangle(n), apps.toposort)
    graphs.check_toposort(*map(interleave, zip(*shares, strict=True)), n)
    return seconds


workloads.add_rows(suite, HerdsTasks)


@contextlib.contextmanager
def deployed():
    """Nodes that share nothing, as if each had a host of its own."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Nodes(Path(directory), NPES) as nodes,
        nodes.start().connect() as cluster,
    ):
        yield cluster


if __name__ == "__main__":
    with deployed() if Job.from_command_line().durable else herds.local(NPES) as measured:
        suite.run(measured)
