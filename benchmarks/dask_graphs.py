"""Dask collections, for any of Dask's schedulers. The time includes Dask's optimizing the graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Stopwatch, Suite, check

_BLOCKS = 4  # Along each side of a coarse array.
_PARTITIONS = 16


def _random(elements, chunks_of):
    import dask.array as da

    side = max(math.isqrt(elements), _BLOCKS)
    return da.random.default_rng(1).random((side, side), chunks=chunks_of(side))


def fine(n):
    """`n` chunks of 20 x 20, each read twice."""
    x = _random(400 * n, lambda side: 20)
    return ((x + x.T) * 2 - 1).sum(axis=0)


def matmul(n):
    x = _random(n, lambda side: side // _BLOCKS)
    return (x @ (x + 1)).sum(axis=0)


def rechunk(n):
    rows = _random(n, lambda side: (max(side // _PARTITIONS, 1), side))
    return rows.rechunk(rows.chunksize[::-1]).max(axis=0)


def _partition(seed, rows):
    import pandas as pd

    rng = np.random.default_rng(seed)
    return pd.DataFrame({"id": rng.integers(10_000, size=rows), "x": rng.random(rows)})


def groupby(n):
    import dask.dataframe as dd

    frame = dd.from_map(_partition, range(_PARTITIONS), rows=n // _PARTITIONS + 1)
    return frame.groupby("id", sort=True).x.agg(["mean", "std", "count"])


@functools.cache
def _expected(build, n):
    import dask

    with dask.config.set({"array.rechunk.method": "tasks"}):  # The other needs dask.distributed.
        return build(n).compute(scheduler="synchronous")


def _measure(build, scheduler_of, handle, n):
    collection = build(n)
    with Stopwatch() as clock:
        result = collection.compute(scheduler=scheduler_of(handle))
    expected = _expected(build, n)
    check(result.shape == expected.shape and np.allclose(result, expected, equal_nan=True))
    return clock.seconds


def add_rows(suite: Suite, scheduler_of: Callable[[Any], Any]) -> None:
    for build, size in [(fine, 900), (matmul, 2400**2), (rechunk, 6000**2), (groupby, 16_000_000)]:
        suite.row(f"dask-{build.__name__}", size)(functools.partial(_measure, build, scheduler_of))
