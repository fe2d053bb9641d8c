"""`Matrix.write`: one text file where the caller is, fetched and written a piece at a time."""

from __future__ import annotations

import bz2
import contextlib
import functools
import gzip
import lzma
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from herds.sparse import spmd
from herds.sparse.files.pieces import pieces
from herds.sparse.files.reading import MARKET_SUFFIXES
from herds.sparse.files.saving import replacing, shield
from herds.sparse.matrix import Matrix
from herds.sparse.rows import Array

_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".bz2": functools.partial(bz2.open, mode="wb"),
    ".xz": functools.partial(lzma.open, mode="wb"),
}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_OTHER_FORMATS = {".npy", ".npz", ".mat", ".h5", ".json", ".parquet", ".xlsx", ".zip", ".zst"}
_FIELDS = {"b": "integer", "i": "integer", "u": "integer", "f": "real", "c": "complex"}


def write(matrix: Matrix, path: Path) -> None:
    runs = pieces(matrix)
    spmd.once(matrix.caller, lambda: _write(matrix, runs, path.expanduser()))


def _write(matrix: Matrix, runs: list[range], path: Path) -> None:
    compress = _COMPRESSORS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if compress else path).suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"a matrix is written as .mtx, .csv or .tsv; for {suffix} use to_scipy()")
    field = "pattern" if matrix.dtype is None else _FIELDS[matrix.dtype.kind]
    is_edge_list = suffix in _SEPARATORS or (matrix.has_labels and suffix not in MARKET_SUFFIXES)
    if is_edge_list and field == "complex":
        raise ValueError(f"an edge list cannot hold complex values; write {path.stem}.mtx instead")
    with replacing(path) as file, (compress or contextlib.nullcontext)(file) as out:
        if is_edge_list:
            _edge_list(matrix, runs, out, _SEPARATORS.get(suffix, "\t"))
        else:
            out.write(f"%%MatrixMarket matrix coordinate {field} general\n".encode())
            out.write(f"{matrix.shape[0]} {matrix.shape[1]} {matrix.nnz}\n".encode())
            _lines(matrix, runs, out, " ", lambda indices: indices + 1)


def _edge_list(matrix: Matrix, runs: list[range], out: Any, separator: str) -> None:
    import pyarrow as pa

    names = ["source", "target"] + ([] if matrix.dtype is None else ["weight"])
    out.write(f"{separator.join(names)}\n".encode())
    if not matrix.has_labels:
        _lines(matrix, runs, out, separator, lambda indices: indices)
        return
    labels = matrix.labels
    ids = (
        pa.array(list(map(shield, labels)), pa.large_string()) if labels.dtype == object else labels
    )
    _lines(matrix, runs, out, separator, ids.take)


def _lines(
    matrix: Matrix, runs: Iterable[range], out: Any, separator: str, ids: Callable[[Array], Any]
) -> None:
    import pyarrow as pa
    from pyarrow import csv

    options = csv.WriteOptions(include_header=False, delimiter=separator, batch_size=1 << 15)
    for run in runs:
        block = matrix.rows(run)
        fields = [
            ids(part.astype(np.int64)) for part in (block.entry_rows(run.start), block.columns)
        ]
        fields += _numbers(block.values)
        csv.write_csv(pa.table(fields, list(map(str, range(len(fields))))), out, options)


def _numbers(values: Array | None) -> list[Array]:
    """Columns that Arrow prints with just enough digits to be read back exactly."""
    if values is None:
        return []
    if values.dtype.kind == "c":
        return _numbers(values.real) + _numbers(values.imag)
    widest = {"b": np.uint8, "f": np.float64}.get(values.dtype.kind, values.dtype)
    return [values.astype(widest, casting="safe")]
