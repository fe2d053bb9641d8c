"""Makes a matrix from entries that a program or a client holds."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from herds.sparse import spmd, store
from herds.sparse.matrix import Matrix, make
from herds.sparse.routing import collect
from herds.sparse.rows import DUPLICATES, SIDE_MAX, Array
from herds.sparse.spmd import Caller
from herds.sparse.store import Header, Name

if TYPE_CHECKING:
    from herds.program.context import ProgramContext


def from_coo(
    caller: Caller,
    name: Name,
    shape: tuple[int, int],
    rows: ArrayLike,
    cols: ArrayLike,
    values: ArrayLike | None = None,
    *,
    labels: ArrayLike | None = None,
    duplicates: str = "sum",
) -> Matrix:
    """The matrix with `values[k]` at `(rows[k], cols[k])`; without values, a pattern.

    In a program each PE passes any share of the entries, and the `labels` of its own rows: 64-bit
    integers or text. Entries in one place become their "sum", their "min", or the "first" of them
    in order of rank and position.
    """
    spmd.check_caller(caller)
    entries = [None if part is None else np.asarray(part) for part in (rows, cols, values)]
    ids = None if labels is None else _as_labels(labels)
    if caller.pe is not None:
        return make(caller, name, _build, shape, duplicates, *entries, ids)
    _check(shape, duplicates, *entries, ids)
    if ids is not None:
        spmd.dealt(caller, ids, shape[0], "labels")
    # A program's arguments go whole to every PE, so the shares travel as keys.
    npes, count = caller.npes, np.size(rows)
    with spmd.temporary(caller, "sparse staging") as staging:
        for pe in range(npes):
            part = slice(count * pe // npes, count * (pe + 1) // npes)
            share = [None if column is None else column[part] for column in entries]
            caller.put((staging, pe, 0), (*share, None if ids is None else ids[pe::npes]))
        return make(caller, name, _build_staged, shape, duplicates, staging)


def from_scipy(caller: Caller, name: Name, matrix: Any) -> Matrix:
    """A copy of a SciPy sparse matrix, or of a dense one. In a program every PE passes it whole."""
    from scipy.sparse import coo_array

    spmd.check_caller(caller)
    coo = coo_array(matrix)
    if coo.ndim != 2:
        raise ValueError(f"a matrix has two dimensions, but this has shape {coo.shape}")
    mine = slice(None) if caller.pe is None else coo.row % caller.npes == caller.pe
    return from_coo(caller, name, coo.shape, coo.row[mine], coo.col[mine], coo.data[mine])


def check_shape(shape: Any) -> tuple[int, int]:
    if len(shape) != 2:
        raise ValueError(f"a shape is (rows, columns), not {shape!r:.80}")
    height, width = map(operator.index, shape)
    if not (0 <= height <= SIDE_MAX and 0 <= width <= SIDE_MAX):
        raise ValueError(
            f"a matrix has 0 to {SIDE_MAX:,} rows and columns, not {height:,} x {width:,}"
        )
    return height, width


def _build_staged(ctx: ProgramContext, name: Name, shape: Any, rule: str, staging: str) -> Header:
    return _build(ctx, name, shape, rule, *ctx.fetch((staging, ctx.pe, 0)))


def _build(
    ctx: ProgramContext,
    name: Name,
    shape: Any,
    duplicates: str,
    rows: Array,
    cols: Array,
    values: Array | None,
    labels: Array | None,
) -> Header:
    def describe() -> tuple[Any, ...]:
        _check(shape, duplicates, rows, cols, values, labels)
        call = name, check_shape(shape), duplicates, values is None, labels is None
        return call, *(None if a is None else (not len(a), a.dtype) for a in (values, labels))

    calls, value_types, label_types = zip(*spmd.agree(ctx, describe), strict=True)
    if len(set(calls)) > 1:
        raise ValueError(
            "all PEs must pass the same name, shape and duplicates, and all or none values and "
            f"labels; those of {name!r} differ"
        )
    shape = check_shape(shape)
    if values is not None:
        common = np.result_type(*_deciding(value_types))
        values = values.astype(np.float32 if common == np.float16 else common, copy=False)
    if labels is not None:
        if len(kinds := _deciding(label_types)) > 1:
            raise TypeError(f"the PEs' labels have different types: {sorted(map(str, kinds))}")
        labels = spmd.dealt(ctx, labels.astype(kinds.pop()), shape[0], "labels").vector
    rows, cols = (indices.astype(np.uint32, copy=False) for indices in (rows, cols))
    mine = collect(ctx, shape[0], rows, cols, values, duplicates)
    return store.save(ctx, name, shape, mine, labels)


def _deciding(types: tuple[tuple[bool, np.dtype[Any]], ...]) -> set[np.dtype[Any]]:
    """An empty share has no say in the dtype, unless all are empty."""
    return {dtype for is_empty, dtype in types if not is_empty} or {types[0][1]}


def _as_labels(labels: ArrayLike) -> Array:
    is_text = isinstance(labels, list) and any(isinstance(label, str) for label in labels)
    array = np.asarray(labels, object if is_text else None)
    if array.dtype.kind in "UT":
        return array.astype(object)
    fits = array.dtype != np.uint64 and (array.dtype.kind in "iu" or not array.size)
    return array.astype(np.int64) if fits and array.dtype != object else array


def _check(shape: Any, duplicates: str, *parts: Array | None) -> None:
    rows, cols, values, labels = cast("tuple[Array, Array, Array | None, Array | None]", parts)
    height, width = check_shape(shape)
    if duplicates not in DUPLICATES:
        raise ValueError(f"duplicates must be one of {DUPLICATES}, not {duplicates!r:.80}")
    shapes = [part.shape for part in (rows, cols, values) if part is not None]
    if rows.ndim != 1 or len(set(shapes)) > 1:
        raise ValueError(f"rows, cols and values must be equally long vectors, not {shapes}")
    for what, indices, count in (("row", rows, height), ("column", cols, width)):
        if len(indices) and indices.dtype.kind not in "iu":
            raise TypeError(f"{what} indices must be integers, not {indices.dtype}")
        for index in (indices.min(), indices.max()) if len(indices) else ():
            if not 0 <= index < count:
                raise ValueError(f"{what} {index} is outside a {height:,} x {width:,} matrix")
    if values is not None and values.dtype.kind not in "biufc":
        raise TypeError(f"values must be numbers, not {values.dtype}")
    if labels is not None:
        if height != width or labels.ndim != 1:
            raise ValueError("labels are a vector that names the vertices of a square matrix")
        if labels.dtype.kind not in "iu" and not all(isinstance(label, str) for label in labels):
            raise TypeError("labels must be all 64-bit integers or all text")
