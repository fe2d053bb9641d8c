"""What is measured, and how far ahead of its peers HERDS has to be."""

from __future__ import annotations

import os
from dataclasses import dataclass

PES_VARIABLE = "BENCHMARK_PES"  # How `--pes` reaches the processes that measure.
NPES = int(os.environ.get(PES_VARIABLE, 2))
SYSTEMS = {
    "herds": "HERDS",
    "ray": "Ray",
    "dask": "Dask",
    "pool": "ProcessPool",
    "ideal": "Ideal",
    "mpi": "mpi4py",
    "scipy": "SciPy",
    "graphblas": "GraphBLAS",
}


@dataclass(frozen=True)
class Unit:
    label: str
    per_base: float  # Samples are kept in base units: per second, seconds or bytes.
    more_is_better: bool


RATE = Unit("/s", 1, True)
BANDWIDTH = Unit(" GB/s", 1e-9, True)
SECONDS = Unit(" s", 1, False)
MICROSECONDS = Unit(" µs", 1e6, False)
MEMORY = Unit(" MiB", 2**-20, False)


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: Unit
    rivals: tuple[str, ...]  # The ratio is to the best of these.
    must_reach: float
    goal: float
    # Where peers have no such notion, the row that shows how their users get the same work done.
    peer_row: str | None = None

    def name_for(self, system: str) -> str:
        return self.name if system == "herds" else self.peer_row or self.name


RAY, DASK, MPI, SCIPY, GRAPHBLAS = ("ray",), ("dask",), ("mpi",), ("scipy",), ("graphblas",)
POOL, IDEAL = ("pool",), ("ideal",)

ROWS = (
    Row("independent", "independent x + 1, registered", RATE, RAY, 50, 100),
    Row("plain-def", "the same, a plain def", RATE, RAY, 25, 50, "independent"),
    Row("closures", "the same, a closure per call", RATE, RAY, 25, 50, "independent"),
    Row("chain", "chain on one PE", RATE, RAY, 100, 200),
    Row("hops", "chain across PEs", RATE, RAY, 3, 6, "chain"),
    Row("tree", "binary tree reduction", RATE, RAY, 25, 50),
    Row("latency", "declare one, fetch it", MICROSECONDS, RAY, 3, 5),
    Row("metg", "METG(50%) of a 1-D stencil", MICROSECONDS, RAY, 3, 20),
    Row("puts", "small puts, then flush", RATE, RAY, 50, 100),
    Row("darts", "one remote transform per dart", RATE, RAY, 100, 300),
    Row("map", "Python function over 1M keys", RATE, RAY, 1000, 2000, "independent"),
    Row("large-in", "256 MiB put, read by a kernel", BANDWIDTH, RAY + DASK, 1, 2),
    Row("large-out", "256 MiB made, then fetched", BANDWIDTH, RAY + DASK, 1, 2),
    Row("executor", "submit x + 1, then each result", RATE, POOL, 3, 5),
    Row("executor-chunks", "map in chunks of 1,000", RATE, POOL, 1, 2),
    Row("executor-latency", "submit one, wait for it", MICROSECONDS, POOL, 0.5, 1),
    Row("executor-large", "32 MiB in, 32 MiB out", BANDWIDTH, POOL, 1, 2),
    Row("uneven", "500 tasks, log-normal times", SECONDS, IDEAL, 0.91, 0.95),
    Row("turning", "450 quick tasks, then 50 slow", SECONDS, IDEAL, 0.91, 0.95),
    Row("dask-fine", "x + x.T in 900 small chunks", SECONDS, DASK, 5, 8),
    Row("dask-matmul", "2,400 square, in 4 x 4 blocks", SECONDS, DASK, 1, 1.5),
    Row("dask-rechunk", "275 MiB, rows to columns", SECONDS, DASK, 1, 1.5),
    Row("dask-groupby", "16M rows in 10k groups", SECONDS, DASK, 1, 1.5),
    Row("start-up", "import to first result", SECONDS, DASK, 2, 3),
    Row("idle-memory", "PSS of the child processes", MEMORY, DASK, 1, 2),
    Row("scatter_add", "10M updates, 1M slots per PE", SECONDS, MPI, 2.5, 3.2),
    Row("gather", "10M reads, 1M slots per PE", SECONDS, MPI, 1.5, 2),
    Row("scatter_add-wide", "4M updates, 20M slots per PE", SECONDS, MPI, 1.5, 2),
    Row("gather-wide", "4M reads, 20M slots per PE", SECONDS, MPI, 1, 1.5),
    Row("randperm", "10M per PE", SECONDS, MPI, 2, 3),
    Row("transpose", "200k rows, 2M entries", SECONDS, SCIPY, 0.7, 1),
    Row("permute", "its rows and columns", SECONDS, SCIPY, 1, 1.5),
    Row("triangles", "2M edges, lower triangle", SECONDS, GRAPHBLAS, 1, 2),
    Row("sssp", "2M weighted edges", SECONDS, SCIPY, 2, 3.3),
    Row("toposort", "2M entries, against transpose", SECONDS, SCIPY, 0.7, 1.2, "transpose"),
)


def _corner(name: str, title: str, unit: Unit = RATE) -> Row:
    return Row(name, title, unit, RAY + DASK, must_reach=1, goal=2)


_VALUES = {
    "8B": "8 bytes",
    "1KiB": "1 KiB",
    "100KiB": "100 KiB",
    "10MiB": "10 MiB",
    "array": "16 floats",
    "dict": "a small dict",
    "object": "a dataclass instance",
    "frame": "a 1,000-row DataFrame",
}

# Whatever shape the work has, HERDS is to be no slower than the better of Ray and Dask.
CORNERS = (
    *(
        _corner(f"{role}-{kind}", f"{value} {phrase}")
        for role, phrase in [("put", "put"), ("arg", "as argument"), ("result", "as result")]
        for kind, value in _VALUES.items()
    ),
    _corner("str-keys", "independent tasks with names"),
    _corner("shared-input", "10 MiB read by every task"),
    _corner("fan-in", "one task reads all others"),
    _corner("fan-out", "all others read one task"),
    _corner("stencil", "16 columns per PE, no work"),
    _corner("recursion", "tasks that start tasks"),
    _corner("outputs", "four outputs per task"),
    _corner("partial", "a functools.partial per call"),
    _corner("lambda", "a lambda per call"),
    _corner("method", "an object's method per call"),
    _corner("first-call", "a function's first result", MICROSECONDS),
    _corner("retries", "tasks that may be retried"),
    _corner("validate", "tasks that are validated"),
    _corner("put-get", "put one, get it", MICROSECONDS),
    _corner("churn", "define one, fetch it, delete it", MICROSECONDS),
    _corner("delete", "put many, delete them"),
    _corner("regions", "four tasks, then wait", MICROSECONDS),
    _corner("runs", "an empty call on every PE", MICROSECONDS),
    _corner("threads", "four threads, 20 tasks at a time"),
    _corner("processes", "four clients, 20 tasks at a time"),
)

TABLES = {"main": ROWS, "corners": CORNERS}
