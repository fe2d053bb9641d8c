"""Rows as equally long fixed-width arrays: checked, split by PE, and turned into bytes."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]
Columns: TypeAlias = Sequence[Array]
Layout: TypeAlias = tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]  # Dtypes and row shapes.

_SCAN_NPES_MAX = 8  # Up to here, one vectorised scan per PE beats a radix sort.


def unmasked(value: ArrayLike, name: str) -> Array:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):  # Spares importing `numpy.ma`.
        raise TypeError(f"{name} would lose its mask; use .filled(), or send the mask beside it")
    return np.asarray(value)


def fixed_width(value: ArrayLike, name: str) -> Array:
    array = unmasked(value, name)
    if array.dtype.hasobject:
        raise TypeError(f"{name} must have a fixed-width dtype, not {array.dtype}")
    return array


def integers(value: ArrayLike, name: str) -> Array:
    array = unmasked(value, name)
    if array.dtype.kind not in "iu" and array.size:  # An empty list has no say in its dtype.
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    return array


def check_rows(pes: ArrayLike, values: Sequence[ArrayLike], npes: int) -> tuple[Array, Columns]:
    """The arguments of a push as arrays. A scalar column is repeated; `pes` may stay 0-d."""
    if not values:
        raise TypeError("give at least one column")
    pes = integers(pes, "pes")
    if pes.ndim > 1:
        raise ValueError(f"pes must be one integer or one per row, not of shape {pes.shape}")
    columns = [fixed_width(value, "a column") for value in values]
    lengths = [len(array) for array in (pes, *columns) if array.ndim]
    rows = lengths[0] if lengths else 1
    if lengths.count(rows) != len(lengths):
        raise ValueError(f"pes and columns must be equally long, but have lengths {lengths}")
    if pes.size:
        for pe in (pes.min(), pes.max()) if pes.ndim else (int(pes),):
            if not 0 <= pe < npes:
                raise ValueError(f"PE {pe} is out of range: the PEs are 0 to {npes - 1}")
    return pes, [column if column.ndim else np.broadcast_to(column, rows) for column in columns]


def layout_of(columns: Columns) -> Layout:
    return tuple([(column.dtype, column.shape[1:]) for column in columns])


def describe(layout: Layout) -> str:
    return ", ".join(f"{dtype}{list(shape) or ''}" for dtype, shape in layout)


def row_bytes(columns: Columns) -> int:
    """At least 1, since sizes are divided by it."""
    return max(1, sum([column.itemsize * math.prod(column.shape[1:]) for column in columns]))


def private(array: Array) -> Array:
    """`array` itself if it was made for this batch; a copy if it is a view of other memory."""
    return array if array.flags.owndata else array.copy()


def by_pe(pes: Array, columns: Columns, npes: int) -> list[tuple[int, Columns]]:
    """Copy out the rows of each PE that has any, in their order."""
    return [
        (pe, [column.take(rows, axis=0, mode="clip") for column in columns])
        for pe, rows in enumerate(_positions(pes, npes))
        if len(rows)
    ]


def _positions(pes: Array, npes: int) -> Iterator[Array]:
    pes = pes.astype(np.min_scalar_type(npes - 1), copy=False)
    if npes <= _SCAN_NPES_MAX:
        for pe in range(npes):
            yield (pes == pe).nonzero()[0]
    else:
        ends = np.bincount(pes, minlength=npes).cumsum()
        yield from np.split(pes.argsort(kind="stable"), ends[:-1])


def encode(columns: Columns) -> tuple[bytes, list[memoryview]]:
    """The layout and the contents of `columns`; the latter are views where possible."""
    contents = [np.ascontiguousarray(column).reshape(-1).view(np.uint8).data for column in columns]
    return _dump_layout(layout_of(columns)), contents


def decode(layout: bytes, rows: int, contents: Sequence[memoryview]) -> Columns:
    """Views of `contents`, which need be neither aligned nor writable."""
    return [
        np.ndarray((rows, *shape), dtype, content)
        for (dtype, shape), content in zip(_load_layout(layout), contents, strict=True)
    ]


_dump_layout = functools.lru_cache(maxsize=64)(pickle.dumps)
_load_layout = functools.lru_cache(maxsize=64)(pickle.loads)
