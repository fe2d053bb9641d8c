"""Ray: functions exported once, every task submitted before any is awaited."""

from __future__ import annotations

import logging

import numpy as np
import ray

from benchmarks import work
from benchmarks.corners import workloads
from benchmarks.corners.on_ray import RayTasks
from benchmarks.harness import Stopwatch, Suite, check
from benchmarks.rows import NPES

suite = Suite()

increment = ray.remote(work.increment)
add = ray.remote(work.add)
make_large = ray.remote(work.make_large)
read_large = ray.remote(work.read_large)


@suite.row("independent", 2_000)
def independent(_, n):
    with Stopwatch() as clock:
        values = ray.get([increment.remote(i) for i in range(n)])
    work.check_increments(values, n)
    return n / clock.seconds


@suite.row("chain", 700)
def chain(_, n):
    with Stopwatch() as clock:
        ref = 0
        for _ in range(n):
            ref = increment.remote(ref)
        value = ray.get(ref)
    check(value == n)
    return n / clock.seconds


@suite.row("tree", 1 << 10)
def tree(_, leaves):
    with Stopwatch() as clock:
        refs = [increment.remote(i) for i in range(leaves)]
        for i in range(leaves - 1):
            refs.append(add.remote(refs[2 * i], refs[2 * i + 1]))
        total = ray.get(refs[-1])
    check(total == work.sum_below(leaves + 1))
    return len(refs) / clock.seconds


@suite.row("latency", 300)
def latency(_, n):
    with Stopwatch() as clock:
        values = [ray.get(increment.remote(i)) for i in range(n)]
    work.check_increments(values, n)
    return clock.seconds / n


@suite.row("puts", 2_000)
def puts(_, n):
    with Stopwatch() as clock:
        refs = [ray.put(i + 1) for i in range(n)]
    work.check_increments(ray.get(refs), n)
    return n / clock.seconds


@suite.row("large-in", work.LARGE_ELEMENTS)
def large_in(_, n):
    array = work.make_large(n)
    with Stopwatch() as clock:
        total = ray.get(read_large.remote(ray.put(array)))
    check(total == work.sum_below(n))
    return array.nbytes / clock.seconds


@suite.row("large-out", work.LARGE_ELEMENTS)
def large_out(_, n):
    with Stopwatch() as clock:
        array = ray.get(make_large.remote(n))
    work.check_large(array, n)
    return array.nbytes / clock.seconds


@ray.remote(num_cpus=0)
class Board:
    def __init__(self):
        self._darts = []

    def land(self, dart):
        self._darts.append(dart)

    def take_shuffled(self):
        darts, self._darts = self._darts, []
        return np.random.default_rng().permutation(darts)


@ray.remote
def throw(boards, first, count):
    targets = np.random.default_rng(first).integers(len(boards), size=count).tolist()
    ray.get([boards[target].land.remote(first + i) for i, target in enumerate(targets)])


@suite.row("darts", 1_500)
def darts(boards, per_pe):
    if not boards:  # The warm-up starts the actors.
        boards.extend(Board.remote() for _ in range(NPES))
    with Stopwatch() as clock:
        ray.get([throw.remote(boards, pe * per_pe, per_pe) for pe in range(NPES)])
        pieces = ray.get([board.take_shuffled.remote() for board in boards])
    work.check_shuffled(pieces, per_pe * NPES)
    return per_pe * NPES / clock.seconds


workloads.add_rows(suite, RayTasks)

if __name__ == "__main__":
    with ray.init(
        address="local", num_cpus=NPES, include_dashboard=False, logging_level=logging.ERROR
    ):
        suite.run([])
