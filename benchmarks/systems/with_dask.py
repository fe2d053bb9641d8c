"""Dask: worker processes of one thread, given whole batches and whole graphs."""

from __future__ import annotations

import uuid

from distributed import Client

from benchmarks import dask_graphs, work
from benchmarks.corners import workloads
from benchmarks.corners.on_dask import DaskTasks
from benchmarks.harness import Stopwatch, Suite, check
from benchmarks.rows import NPES

suite = Suite()
dask_graphs.add_rows(suite, lambda client: client)


@suite.row("independent", 500)
def independent(client, n):
    with Stopwatch() as clock:
        values = client.gather(client.map(work.increment, range(n), pure=False))
    work.check_increments(values, n)
    return n / clock.seconds


@suite.row("chain", 200)
def chain(client, n):
    name = f"chain-{uuid.uuid4().hex}"
    with Stopwatch() as clock:
        graph = {(name, i + 1): (work.increment, (name, i)) for i in range(n)}
        value = client.get({(name, 0): 0, **graph}, (name, n))
    check(value == n)
    return n / clock.seconds


@suite.row("tree", 1 << 8)
def tree(client, leaves):
    name = f"tree-{uuid.uuid4().hex}"
    with Stopwatch() as clock:
        graph = {(name, i): (work.increment, i) for i in range(leaves)}
        for i in range(leaves - 1):
            graph[name, leaves + i] = (work.add, (name, 2 * i), (name, 2 * i + 1))
        total = client.get(graph, (name, len(graph) - 1))
    check(total == work.sum_below(leaves + 1))
    return len(graph) / clock.seconds


@suite.row("latency", 40)
def latency(client, n):
    with Stopwatch() as clock:
        values = [client.submit(work.increment, i, pure=False).result() for i in range(n)]
    work.check_increments(values, n)
    return clock.seconds / n


@suite.row("large-in", work.LARGE_ELEMENTS)
def large_in(client, n):
    array = work.make_large(n)
    with Stopwatch() as clock:
        stored = client.scatter(array, direct=True, hash=False)
        total = client.submit(work.read_large, stored, pure=False).result()
    check(total == work.sum_below(n))
    return array.nbytes / clock.seconds


@suite.row("large-out", work.LARGE_ELEMENTS)
def large_out(client, n):
    with Stopwatch() as clock:
        array = client.gather(client.submit(work.make_large, n, pure=False), direct=True)
    work.check_large(array, n)
    return array.nbytes / clock.seconds


workloads.add_rows(suite, DaskTasks)

if __name__ == "__main__":
    with Client(n_workers=NPES, threads_per_worker=1, dashboard_address=None) as local_client:
        suite.run(local_client)
