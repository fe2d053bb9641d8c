"""`Matrix`: a handle on a sparse matrix whose rows are keys."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
from numpy.typing import ArrayLike

import herds
from herds import notebook
from herds.sparse import algebra, spmd, store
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

    __array_ufunc__ = None  # So that NumPy leaves `x @ A` to this class.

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
        labels = self.labels_of(range(self.shape[0]))
        labels.flags.writeable = False
        return labels

    def row(self, i: int) -> tuple[Array, Array]:
        """Row `i`'s columns, ascending, and their values. A pattern's values are ones."""
        if not 0 <= operator.index(i) < self.shape[0]:
            raise IndexError(f"row {i} is out of range: {self.name!r} has {self.shape[0]:,} rows")
        rows = self.rows(range(i, i + 1))
        return rows.columns.astype(np.int64), rows.numbers()

    def local_rows(self, pe: int | None = None) -> Rows:
        """The rows that one PE holds, by default the calling program's. It is not collective."""
        return self.rows(self._share(pe))

    def local_labels(self, pe: int | None = None) -> Array:
        """The labels of `local_rows(pe)`."""
        return self.labels_of(self._share(pe))

    def rows(self, indices: range) -> Rows:
        """Any range of rows, from wherever they are. It is not collective."""
        return store.load(self.caller, self.name, self._header, indices)

    def labels_of(self, indices: range) -> Array:
        """The labels of `rows(indices)`."""
        return store.load_labels(self.caller, self.name, self._header, indices)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write a text file where the client, or rank 0, is.

        It is an edge list if the name ends in .csv or .tsv, or if the matrix has labels and the
        name does not end in .mtx or .mm; otherwise Matrix Market. Add .gz to compress it.
        """
        from herds.sparse.files.writing import write

        write(self, Path(path))

    def write_parallel(self, directory: str | os.PathLike[str]) -> None:
        """Have all PEs write a new directory, which they must share, for `read_parallel`."""
        from herds.sparse.files.parallel import write_parallel

        write_parallel(self, Path(directory))

    def to_scipy(self) -> Any:
        """The whole matrix as a `scipy.sparse.csr_array`. A pattern's values are ones."""
        from scipy.sparse import csr_array

        rows = self.rows(range(self.shape[0]))
        index = np.int32 if max(*self.shape, self.nnz) < 2**31 else np.int64
        parts = rows.numbers(), rows.columns.astype(index), rows.offsets.astype(index)
        return csr_array(parts, shape=self.shape)

    def transpose(self, name: Name) -> Matrix:
        """The transpose, not conjugated."""
        return make(self.caller, name, algebra.transpose, self)

    def permute(
        self, name: Name, rows: ArrayLike | None = None, cols: ArrayLike | None = None
    ) -> Matrix:
        """`A[rows][:, cols]` for two permutations; None leaves that order. Labels are not kept."""
        orders = [
            None if order is None else spmd.dealt(self.caller, order, count, what)
            for order, count, what in zip((rows, cols), self.shape, ("rows", "cols"), strict=True)
        ]
        return make(self.caller, name, algebra.permute, self, *orders)

    def tril(self, name: Name, k: int = 0) -> Matrix:
        """The entries on and below diagonal `k`, where -1 is the first below the main one."""
        return make(self.caller, name, algebra.band, self, -self.shape[0], operator.index(k))

    def triu(self, name: Name, k: int = 0) -> Matrix:
        """The entries on and above diagonal `k`, where 1 is the first above the main one."""
        return make(self.caller, name, algebra.band, self, operator.index(k), self.shape[1])

    def add(self, name: Name, other: Matrix) -> Matrix:
        """The sum, without entries that are zero. Patterns count as ones."""
        if check_matrix(other).shape != self.shape:
            raise ValueError(f"cannot add matrices of shapes {self.shape} and {other.shape}")
        return make(self.caller, name, algebra.add, self, other)

    def matmul(self, name: Name, other: Matrix) -> Matrix:
        """The product, without entries that are zero. Patterns count as ones."""
        if check_matrix(other).shape[0] != self.shape[1]:
            raise ValueError(f"cannot multiply matrices of shapes {self.shape} and {other.shape}")
        return make(self.caller, name, algebra.matmul, self, other)

    def __matmul__(self, x: ArrayLike) -> Array:
        """The product with a dense vector or matrix. In a program, both are this PE's share."""
        if isinstance(x, Matrix):
            raise TypeError("a product of two matrices needs a name: use A.matmul(name, B)")
        if hasattr(x, "nnz"):
            raise TypeError("x must be dense; or store it with from_scipy, and use A.matmul")
        dense = spmd.dealt(self.caller, x, self.shape[1], "x")
        if dense.vector.dtype.kind not in "biufc" or dense.vector.ndim > 2:
            raise TypeError("x must be a vector or a matrix of numbers")
        return spmd.call_dealt(self.caller, algebra.matvec, self, dense)

    def __rmatmul__(self, x: ArrayLike) -> NoReturn:
        raise TypeError("the matrix goes on the left: for x @ A, use A.transpose(name) @ x")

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

    def _repr_html_(self) -> str:
        height, width = self.shape
        facts = {
            "Shape": f"{height:,} x {width:,}",
            "Entries": f"{self.nnz:,}",
            "Density": f"{100 * self.nnz / (height * width or 1):.3g}%",
            "Values": self._header.dtype or "none, a pattern",
            "Rows": "labelled" if self.has_labels else "numbered",
        }
        return notebook.card(f"herds.sparse.Matrix {self.name!r}", facts)


def check_matrix(matrix: Matrix) -> Matrix:
    if not isinstance(matrix, Matrix):
        raise TypeError(f"a herds.sparse.Matrix is needed here, not {type(matrix).__name__}")
    return matrix


def open(caller: Caller, name: Name) -> Matrix:
    """The matrix that was stored under `name`, by any client."""
    spmd.check_caller(caller)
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
    spmd.once(ctx, remove)
