"""`Matrix`: a handle on a sparse matrix whose rows are keys."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import herds
from herds.sparse import spmd, store
from herds.sparse.rows import Array, Rows
from herds.sparse.spmd import Caller
from herds.sparse.store import Header, Name

if TYPE_CHECKING:
    from herds.program.context import ProgramContext


class Matrix:
    """An immutable sparse matrix. Row `i` is the key `(name, i, 0)`, on PE `i % npes`.

    A handle that is passed to a program works there, where the methods that make or drop a
    matrix, and `@`, are collective.
    """

    def __init__(self, caller: Caller | None, name: Name, header: Header) -> None:
        self._caller, self._header = caller, header
        self.name = name
        self.shape, self.nnz = header.shape, header.nnz
        self.dtype = None if header.dtype is None else np.dtype(header.dtype)  # None: a pattern.
        self.has_labels = header.label_dtype is not None

    @property
    def caller(self) -> Caller:
        """The cluster, or the program's ctx, through which this handle works."""
        return self._caller or cast("ProgramContext", herds.context())

    @functools.cached_property
    def labels(self) -> Array:
        """Every row's id: the one in its edge list, or else its number."""
        labels = store.load_labels(self.caller, self.name, self._header, range(self.shape[0]))
        labels.flags.writeable = False
        return labels

    def row(self, i: int) -> tuple[Array, Array]:
        """Row `i`'s columns, ascending, and their values. A pattern's values are ones."""
        if not 0 <= operator.index(i) < self.shape[0]:
            raise IndexError(f"row {i} is out of range: {self.name!r} has {self.shape[0]:,} rows")
        rows = store.load(self.caller, self.name, self._header, range(i, i + 1))
        return rows.columns.astype(np.int64), rows.numbers()

    def local_rows(self, pe: int | None = None) -> Rows:
        """The rows that one PE holds, by default the calling program's. It is not collective."""
        return store.load(self.caller, self.name, self._header, self._share(pe))

    def local_labels(self, pe: int | None = None) -> Array:
        """The labels of `local_rows(pe)`."""
        return store.load_labels(self.caller, self.name, self._header, self._share(pe))

    def to_scipy(self) -> Any:
        """The whole matrix as a `scipy.sparse.csr_array`. A pattern's values are ones."""
        from scipy.sparse import csr_array

        rows = store.load(self.caller, self.name, self._header, range(self.shape[0]))
        index = np.int32 if max(*self.shape, self.nnz) < 2**31 else np.int64
        parts = rows.numbers(), rows.columns.astype(index), rows.offsets.astype(index)
        return csr_array(parts, shape=self.shape)

    def drop(self) -> None:
        """Remove the matrix, and all else in its namespace."""
        spmd.call(self.caller, _drop, self.name, self._header)

    def _share(self, pe: int | None) -> range:
        caller = self.caller
        pe = caller.pe if pe is None else pe
        if pe is None or not 0 <= pe < caller.npes:
            raise ValueError(f"name one of the PEs 0 to {caller.npes - 1}, not {pe}")
        return range(pe, self.shape[0], caller.npes)

    def __reduce__(self) -> Any:
        return Matrix, (None, self.name, self._header)

    def __repr__(self) -> str:
        size = f"{self.shape[0]:,} x {self.shape[1]:,}, {self.nnz:,} entries"
        return f"<herds.sparse.Matrix {self.name!r}: {size}, {self._header.dtype or 'pattern'}>"


def open(caller: Caller, name: Name) -> Matrix:
    """The matrix that was stored under `name`, by any client."""
    return Matrix(caller, name, store.read_header(caller, name))


def make(caller: Caller, name: Name, build: Callable[..., Header], *args: Any) -> Matrix:
    """The matrix that the collective `build(ctx, name, *args)` saves."""
    name = herds.KeyRange(name, range(0)).namespace
    return Matrix(caller, name, spmd.call(caller, build, name, *args))


def _drop(ctx: ProgramContext, name: Name, header: Header) -> None:
    def remove() -> None:
        store.fetch(ctx, name, header, herds.KeyRange(name, range(0)))  # Not its successor.
        store.remove(ctx, name)

    ctx.barrier()  # No rank is still reading.
    spmd.agree(ctx, lambda: ctx.pe or remove())
