"""`read`: parse a file where the caller is, and assemble its matrix where the PEs are.

Each chunk of entries becomes a key on the next PE in turn, so the reader holds one at a time. Only
when the last line has been read does a program make the matrix of them.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

import herds
from herds.sparse import spmd
from herds.sparse.build import from_coo
from herds.sparse.files import numbering
from herds.sparse.files.entries import Contents, Entries, Options, joined
from herds.sparse.files.text import Comments, TextFile, is_comment, open_text
from herds.sparse.matrix import Matrix, make
from herds.sparse.rows import Array
from herds.sparse.spmd import Caller
from herds.sparse.store import Header, Name, read_header

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

MARKET_SUFFIXES = {".mtx", ".mm"}
_VALUE_DTYPES = {"pattern": None, "integer": "int64", "real": "float64", "complex": "complex128"}


class _Staged(NamedTuple):
    """A file's chunks, which are the keys `(namespace, 0 to chunks - 1, 0)`."""

    namespace: str
    chunks: int
    shape: tuple[int, int] | None
    id_dtype: str
    value_dtype: str | None
    symmetry: str
    duplicates: str


def read(
    caller: Caller,
    name: Name,
    path: str | os.PathLike[str],
    *,
    directed: bool = True,
    weighted: bool = True,
    duplicates: str | None = None,
    columns: Sequence[str | int] | None = None,
    header: bool | None = None,
    ids: str | None = None,
    separator: str | None = None,
    encoding: str = "utf-8",
) -> Matrix:
    """The matrix in a Matrix Market file or an edge list, which only the client or rank 0 opens.

    `directed=False` adds each entry's mirror image, and `weighted=False` leaves the values out.
    Entries in one place become their "sum" or their "min". By default a graph's repeated edge
    keeps its least weight, and a matrix's repeated entries add up.

    An edge list's layout is worked out from the file. Where it cannot be, say which `columns`
    (names, or positions from 1) hold the source, the target and any weight, whether there is a
    `header` row, whether the `ids` are "integer" or "text", or what the `separator` is. Bad lines
    raise `FormatError`.
    """
    spmd.check_caller(caller)
    name = herds.KeyRange(name, range(0)).namespace
    options = Options(directed, weighted, duplicates, columns, header, ids, separator, encoding)
    with spmd.temporary(caller, "sparse staging") as namespace:
        staged = spmd.once(caller, lambda: _stage(caller, namespace, Path(path), options))
        return make(caller, name, _assemble, staged)


def _stage(caller: Caller, namespace: str, path: Path, options: Options) -> _Staged:
    with open_text(path.expanduser(), options.encoding) as file:
        contents = _parse(file, options)
        id_dtype = "object" if contents.text_ids else "int64"
        value_dtype = _VALUE_DTYPES[contents.field] if options.weighted else None
        chunks = 0
        for rows, cols, values, names in contents.entries:
            if np.uint64 in (rows.dtype, cols.dtype):
                id_dtype = "uint64"
            if value_dtype is None:
                values = None
            elif values is not None and values.dtype == np.uint64:
                value_dtype = "uint64"
            chunk = _narrow(rows), _narrow(cols), values, names
            caller.put((namespace, chunks, 0), chunk, pe=chunks % caller.npes)
            chunks += 1
    is_graph = contents.shape is None
    symmetry = contents.symmetry
    if not options.directed and symmetry == "general":
        is_graph, symmetry = True, "symmetric"
    duplicates = options.duplicates or ("min" if is_graph else "sum")
    return _Staged(namespace, chunks, contents.shape, id_dtype, value_dtype, symmetry, duplicates)


def _parse(file: TextFile, options: Options) -> Contents:
    from herds.sparse.files import edges, market

    comments = Comments()
    while (line := file.line()) is not None:
        if market.BANNER.match(line):
            return market.parse(file, line, options)
        if not is_comment(line):
            break
        comments = Comments(comments.first or line, line)
    if line is None:
        raise file.error("the file holds no edges" if comments.last else "the file is empty")
    if MARKET_SUFFIXES.intersection(suffix.lower() for suffix in file.path.suffixes[-2:]):
        file.check_is_text(line, file.line_number)
        raise file.error(
            "the '%%MatrixMarket' banner is missing; if this is an edge list, rename it to .txt",
            file.line_number,
        )
    return edges.parse(file, line, comments, options)


def _narrow(ids: Array) -> Array:
    return ids.astype(np.uint32) if not len(ids) or (ids.min() >= 0 and ids.max() < 2**32) else ids


def _assemble(ctx: ProgramContext, name: Name, staged: _Staged) -> Header:
    keys = [(staged.namespace, chunk, 0) for chunk in spmd.own(ctx, staged.chunks)]
    chunks = [Entries(*chunk) for chunk in ctx.fetch(keys)]
    values = None
    if staged.value_dtype:
        values = joined([cast(Array, chunk.values) for chunk in chunks], staged.value_dtype)
    if staged.shape is None:
        ends, count, labels = _numbered(ctx, chunks, staged.id_dtype)
        shape = count, count
    else:
        ends, shape, labels = joined(_ends(chunks), "uint32"), staged.shape, None
    del chunks
    rows, cols = ends.reshape(2, -1)
    if staged.symmetry != "general":
        rows, cols, values = _mirrored(rows, cols, values, staged.symmetry)
    del ends
    from_coo(ctx, name, shape, rows, cols, values, labels=labels, duplicates=staged.duplicates)
    return read_header(ctx, name)


def _ends(chunks: list[Entries]) -> list[Array]:
    return [chunk.rows for chunk in chunks] + [chunk.cols for chunk in chunks]


def _numbered(ctx: ProgramContext, chunks: list[Entries], dtype: str) -> tuple[Array, int, Array]:
    if dtype != "object":
        return numbering.number(ctx, joined(_ends(chunks), dtype))
    names = [chunk.names for chunk in chunks]
    numbers, count, labels = numbering.number_text(ctx, names)
    tables = np.split(numbers, np.cumsum(list(map(len, names)), dtype=np.int64))[:-1]
    ends = [table[codes] for table, codes in zip(tables * 2, _ends(chunks), strict=True)]
    return joined(ends, "uint32"), count, labels


def _mirrored(rows: Array, cols: Array, values: Any, symmetry: str) -> tuple[Array, Array, Any]:
    apart = rows != cols
    if values is not None:
        reflect = {"skew-symmetric": np.negative, "hermitian": np.conj}.get(symmetry, np.asarray)
        values = np.concatenate([values, reflect(values[apart])])
    return np.concatenate([rows, cols[apart]]), np.concatenate([cols, rows[apart]]), values
