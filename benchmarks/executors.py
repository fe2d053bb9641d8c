"""Workloads for any `concurrent.futures.Executor`."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np

from benchmarks import work
from benchmarks.harness import Stopwatch, Suite, check

UNEVEN_TASKS = 500
_ARRAY_ELEMENTS = (32 << 20) // 8
_ARRAYS = 8


def uneven(n):
    """Seconds: a median of 2.5 ms, with a tail of tasks that take fifty times as long."""
    return np.random.default_rng(1).lognormal(np.log(0.0025), 1.3, n).tolist()


def turning(n):
    """Nine in ten take no time; then come one of half a second, and the rest at 30 ms."""
    slow = max(n // 10, 1)
    return [0.0] * (n - slow) + [slow / 100] + [0.03] * (slow - 1)


DURATIONS = {"uneven": uneven, "turning": turning}


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass
    return seconds


def tiny(executor, n):
    with Stopwatch() as clock:
        futures = [executor.submit(work.increment, i) for i in range(n)]
        values = [future.result() for future in futures]
    work.check_increments(values, n)
    return n / clock.seconds


def chunked(executor, n):
    with Stopwatch() as clock:
        values = list(executor.map(work.increment, range(n), chunksize=1000))
    work.check_increments(values, n)
    return n / clock.seconds


def one_at_a_time(executor, n):
    with Stopwatch() as clock:
        values = [executor.submit(work.increment, i).result() for i in range(n)]
    work.check_increments(values, n)
    return clock.seconds / n


def large(executor, n):
    arrays = [work.make_large(n) + i for i in range(_ARRAYS)]
    with Stopwatch() as clock:
        results = list(executor.map(work.increment, arrays))
    check(all(np.array_equal(r, a + 1) for r, a in zip(results, arrays, strict=True)))
    return 2 * _ARRAYS * arrays[0].nbytes / clock.seconds


def _spinning(durations_of):
    def workload(executor, n):
        durations = durations_of(n)
        with Stopwatch() as clock:
            results = list(executor.map(spin, durations))
        check(results == durations)
        return clock.seconds

    return workload


def add_rows(suite: Suite, executor_of: Callable[[Any], Executor]) -> None:
    for name, workload, size in [
        ("executor", tiny, 10_000),
        ("executor-chunks", chunked, 500_000),
        ("executor-latency", one_at_a_time, 500),
        ("executor-large", large, _ARRAY_ELEMENTS),
        *((name, _spinning(durations), UNEVEN_TASKS) for name, durations in DURATIONS.items()),
    ]:
        suite.row(name, size)(lambda handle, n, run=workload: run(executor_of(handle), n))
