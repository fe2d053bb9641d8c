"""bale's sparse matrix I/O: all PEs write a directory at once, and any number of PEs read it.

Rows are dealt cyclically in memory but lie in row order on disk. Since rows are keys, a PE turns
the one into the other by fetching a run of them. The index is written last and makes it a matrix.
"""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import msgspec
import numpy as np

from herds.sparse import spmd, store
from herds.sparse.build import from_coo
from herds.sparse.files import numbering
from herds.sparse.files.entries import joined
from herds.sparse.files.pieces import pieces
from herds.sparse.files.saving import replacing
from herds.sparse.files.text import FormatError
from herds.sparse.matrix import Matrix, make
from herds.sparse.rows import Array, Rows
from herds.sparse.spmd import Caller
from herds.sparse.store import Header, Name

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

T = TypeVar("T")

_INDEX = "matrix.json"
_UNSHARED = "every node must see the directory, as on a shared file system"


class _Index(msgspec.Struct):
    version: Literal[1]
    shape: tuple[int, int]
    nnz: int
    dtype: str | None
    label_dtype: str | None
    runs: list[tuple[int, int]]  # Each file's first row, and the one after its last.


def write_parallel(matrix: Matrix, directory: Path) -> None:
    spmd.call(matrix.caller, _write, matrix, directory.expanduser().absolute())


def read_parallel(caller: Caller, name: Name, directory: str | os.PathLike[str]) -> Matrix:
    """The matrix that `Matrix.write_parallel` put in a directory, which every node must see."""
    return make(caller, name, _read, Path(directory).expanduser().absolute())


def _write(ctx: ProgramContext, matrix: Matrix, directory: Path) -> None:
    runs = pieces(matrix, at_least=ctx.npes)
    mine = _block(ctx, runs)
    labels = matrix.labels_of(range(0)).dtype.name if matrix.has_labels else None
    dtype = None if matrix.dtype is None else matrix.dtype.name
    index = _Index(1, matrix.shape, matrix.nnz, dtype, labels, [(r.start, r.stop) for r in runs])

    def begin() -> None:
        directory.mkdir(exist_ok=True)
        if any(directory.iterdir()):
            raise FileExistsError(f"{directory} is not empty; name a new directory")

    def write_mine() -> None:
        if not directory.is_dir():
            raise FileNotFoundError(f"PE {ctx.pe} does not find {directory}: {_UNSHARED}")
        for run in mine:
            _write_run(matrix, run, _file(directory, run.start))

    def finish() -> None:
        if not all(_file(directory, run.start).exists() for run in runs):
            raise FileNotFoundError(f"PE 0 does not find the others' files: {_UNSHARED}")
        with replacing(directory / _INDEX) as file:
            file.write(msgspec.json.encode(index))

    spmd.once(ctx, begin)
    try:
        spmd.agree(ctx, write_mine)
        spmd.once(ctx, finish)
    except BaseException:
        for run in mine:
            with contextlib.suppress(OSError):
                _file(directory, run.start).unlink()
        raise


def _write_run(matrix: Matrix, run: range, path: Path) -> None:
    arrays: dict[str, Any] = {k: v for k, v in matrix.rows(run)._asdict().items() if v is not None}
    if matrix.has_labels:
        arrays["labels"] = numbering.pack(matrix.labels_of(run))
    with replacing(path) as file:
        np.savez(file, **arrays)


def _read(ctx: ProgramContext, name: Name, directory: Path) -> Header:
    index, *_ = spmd.agree(ctx, lambda: _read_index(directory))
    rows, cols, values = list[Array](), list[Array](), list[Any]()
    labels: list[list[Array]] = [[] for _ in range(ctx.npes)]

    def read_mine() -> None:
        for start, stop in _block(ctx, index.runs):
            block, ids = _read_run(_file(directory, start), stop - start, index)
            rows.append(block.entry_rows(start))
            cols.append(block.columns)
            values.append(block.values)
            if ids is not None:
                for pe, share in enumerate(labels):
                    share.append(ids[(pe - start) % ctx.npes :: ctx.npes])

    spmd.agree(ctx, read_mine)
    if (count := ctx.allreduce(sum(map(len, cols)))) != index.nnz:
        raise FormatError(f"{directory} holds {count:,} entries, but its index says {index.nnz:,}")
    mine = None
    if index.label_dtype:
        shares = [joined(share, index.label_dtype) for share in labels]
        mine = np.concatenate(numbering.send(ctx, shares))
    entries = joined(rows, "uint32"), joined(cols, "uint32")
    numbers = joined(values, index.dtype) if index.dtype else None
    from_coo(ctx, name, index.shape, *entries, numbers, labels=mine)
    return store.read_header(ctx, name)


def _read_index(directory: Path) -> _Index:
    try:
        return msgspec.json.decode((directory / _INDEX).read_bytes(), type=_Index)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{directory / _INDEX} is missing: `write_parallel` must have finished, and {_UNSHARED}"
        ) from None
    except msgspec.DecodeError as error:
        raise FormatError(f"{directory / _INDEX} is not a matrix's index: {error}") from None


def _read_run(path: Path, height: int, index: _Index) -> tuple[Rows, Array | None]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:  # It checks CRCs.
            values = arrays["values"] if index.dtype else None
            block = Rows(arrays["offsets"], arrays["columns"], values)
            dtype = index.label_dtype
            ids = numbering.unpack(arrays["labels"], dtype) if dtype else None
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    if block.height != height:
        raise FormatError(f"{path} holds {block.height:,} rows, but the index says {height:,}")
    return block, ids


def _block(ctx: ProgramContext, items: Sequence[T]) -> Sequence[T]:
    return items[len(items) * ctx.pe // ctx.npes : len(items) * (ctx.pe + 1) // ctx.npes]


def _file(directory: Path, first_row: int) -> Path:
    return directory / f"rows-{first_row:010}.npz"
