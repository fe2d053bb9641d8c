"""Reading and writing one large graph as text, beside SciPy, Arrow and pandas.

A reader is timed until it has compressed rows, with an edge list's ids numbered. A writer starts
from compressed rows and is timed until its file is on disk. Each reader runs in a new
process, whose peak memory is given too; the nodes' memory is not counted.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.io
import scipy.sparse
from pyarrow import csv

import herds
from benchmarks import graphs
from benchmarks.harness import Stopwatch, check
from benchmarks.rows import NPES
from herds import sparse


def from_ends(sources, targets):
    numbers, ids = pd.factorize(pd.concat([sources, targets]), sort=True)
    ones = np.ones(len(sources), bool)
    return scipy.sparse.coo_array((ones, numbers.reshape(2, -1)), (len(ids), len(ids))).tocsr()


def to_ends(matrix, ids):
    rows, cols = matrix.tocoo().coords
    return pa.table({"source": ids.take(rows), "target": ids.take(cols)})


def read_with_arrow(path):
    return from_ends(*(column.to_pandas() for column in csv.read_csv(path).columns))


def read_with_pandas(path):
    return from_ends(*(column for _, column in pd.read_csv(path).items()))


def time_writer(write, path):
    path.unlink(missing_ok=True)
    with Stopwatch() as clock:
        write(path)
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return clock.seconds


def read_with_scipy(path):
    return scipy.io.mmread(path).tocsr()


def time_reader(read, path, nnz, repeats):
    """The median seconds, and this process's peak memory in bytes."""
    times = []
    for _ in range(repeats):
        with Stopwatch() as clock:
            matrix = read(path)
        times.append(clock.seconds)
        check(matrix.nnz == nnz)
        if isinstance(matrix, sparse.Matrix):
            matrix.drop()
        del matrix
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return statistics.median(times), int(peak_kib) * 1024


def time_our_reader(peers_file, *args):
    with herds.connect(peers_file) as cluster:
        return time_reader(lambda path: sparse.read(cluster, "copy", path), *args)


def market(cluster, n):
    matrix = graphs.weighted(n)
    ours = sparse.from_scipy(cluster, "source", matrix)
    writers = {"SciPy": lambda path: scipy.io.mmwrite(path, matrix, symmetry="general")}
    return ours, "graph.mtx", writers, {"SciPy": read_with_scipy}


def edge_list(cluster, n, ids):
    matrix = graphs.pattern(n) + scipy.sparse.eye_array(n, dtype=bool)  # So every id appears.
    ours = sparse.from_coo(cluster, "source", matrix.shape, *matrix.tocoo().coords, labels=ids)
    writers = {
        "Arrow": lambda path: csv.write_csv(to_ends(matrix, pa.array(ids)), path),
        "pandas": lambda path: to_ends(matrix, pa.array(ids)).to_pandas().to_csv(path, index=False),
    }
    return ours, "graph.csv", writers, {"Arrow": read_with_arrow, "pandas": read_with_pandas}


FORMS = {
    "market": market,
    "integer-ids": lambda cluster, n: edge_list(cluster, n, np.arange(n) * 3),
    "wide-ids": lambda cluster, n: edge_list(cluster, n, np.arange(n) * 10**12),
    "text-ids": lambda cluster, n: edge_list(cluster, n, [f"user{i:08}" for i in range(n)]),
}


def measure(cluster, form, n, repeats, scratch):
    ours, name, writers, readers = FORMS[form](cluster, n)
    path = scratch / name
    print(f"{form}, {ours.nnz:,} entries")
    for who, write in (writers | {"HERDS": ours.write}).items():
        seconds = statistics.median(time_writer(write, path) for _ in range(repeats))
        print(f"  write {who:7}{seconds:7.3f} s {path.stat().st_size / 1e6:6.0f} MB of file")

    graphs.check_same(sparse.read(cluster, "copy", path).to_scipy(), ours.to_scipy())
    sparse.open(cluster, "copy").drop()
    jobs = {who: (time_reader, read) for who, read in readers.items()}
    for who, (timer, how) in (jobs | {"HERDS": (time_our_reader, cluster.peers_file)}).items():
        with multiprocessing.get_context("spawn").Pool(1) as process:
            seconds, peak = process.apply(timer, (how, path, ours.nnz, repeats))
        print(f"  read  {who:7}{seconds:7.3f} s {peak / 1e6:6.0f} MB at the peak", flush=True)
    ours.drop()


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.files", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--vertices", type=int, default=1_000_000, help="each has ten edges")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with herds.local(NPES) as cluster, tempfile.TemporaryDirectory() as scratch:
        for form in options.only:
            measure(cluster, form, options.vertices, options.repeats, Path(scratch))


if __name__ == "__main__":
    main()
