"""The standard library's `ProcessPoolExecutor`."""

from __future__ import annotations

from concurrent.futures import ProcessPoolExecutor

from benchmarks import executors
from benchmarks.harness import Suite
from benchmarks.rows import NPES

suite = Suite()
executors.add_rows(suite, lambda pool: pool)

if __name__ == "__main__":
    with ProcessPoolExecutor(NPES) as local_pool:
        suite.run(local_pool)
