"""Reading and writing one large graph as text, beside SciPy, Arrow and pandas.

A reader is timed until it has compressed rows, with an edge list's ids numbered. A writer starts
from compressed rows and is timed until its file is on disk.
"""

from __future__ import annotations

import argparse
import os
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


def time_reader(read, path, wanted):
    with Stopwatch() as clock:
        matrix = read(path)
    check(matrix.nnz == wanted.nnz)
    if isinstance(matrix, sparse.Matrix):
        graphs.check_same(matrix.to_scipy(), wanted)
        matrix.drop()
    return clock.seconds


def market(cluster, n):
    matrix = graphs.weighted(n)
    ours = sparse.from_scipy(cluster, "source", matrix)
    writers = {"SciPy": lambda path: scipy.io.mmwrite(path, matrix, symmetry="general")}
    return ours, "graph.mtx", writers, {"SciPy": lambda path: scipy.io.mmread(path).tocsr()}


def edge_list(cluster, n, ids):
    matrix = graphs.pattern(n) + scipy.sparse.eye_array(n, dtype=bool)  # So every id appears.
    ours = sparse.from_coo(cluster, "source", matrix.shape, *matrix.tocoo().coords, labels=ids)
    writers = {"Arrow": lambda path: csv.write_csv(to_ends(matrix, pa.array(ids)), path)}
    return ours, "graph.csv", writers, {"Arrow": read_with_arrow, "pandas": read_with_pandas}


FORMS = {
    "market": market,
    "integer-ids": lambda cluster, n: edge_list(cluster, n, np.arange(n) * 3),
    "wide-ids": lambda cluster, n: edge_list(cluster, n, np.arange(n) * 10**12),
    "text-ids": lambda cluster, n: edge_list(cluster, n, [f"user{i:08}" for i in range(n)]),
}


def measure(cluster, form, n, repeats, scratch):
    def report(action, timer, rivals, *args):
        times = {
            who: statistics.median(timer(act, *args) for _ in range(repeats))
            for who, act in rivals.items()
        }
        listed = ", ".join(f"{who} {seconds:.2f} s" for who, seconds in times.items())
        print(f"{form}, {action} {path.stat().st_size / 1e6:.0f} MB: {listed}", flush=True)

    ours, name, writers, readers = FORMS[form](cluster, n)
    path = scratch / name
    report("write", time_writer, writers | {"HERDS": ours.write}, path)
    readers["HERDS"] = lambda path: sparse.read(cluster, "copy", path)
    report("read", time_reader, readers, path, ours.to_scipy())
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
