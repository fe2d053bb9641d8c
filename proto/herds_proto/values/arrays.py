"""Plain arrays: those whose dtype and raw bytes say everything about them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

_BLOCK_BYTES = 1 << 21


def describe(dtype: DType) -> Any:
    """The dtype as JSON data, or None if it is not plain."""
    if dtype.metadata is not None or dtype.kind not in "biufcmMSUV":
        return None
    if dtype.kind != "V":
        return dtype.str
    if dtype.type is not np.void:
        return None
    if dtype.subdtype is not None:
        element = describe(dtype.base)
        return element and [element, dtype.shape]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    fields: list[Any] = [(*dtype.fields[name], None)[:3] for name in dtype.names]
    formats = [describe(field[0]) for field in fields]
    titles = [field[2] for field in fields]
    if None in formats or not all(title is None or type(title) is str for title in titles):
        return None
    return {
        "names": dtype.names,
        "formats": formats,
        "offsets": [field[1] for field in fields],
        "titles": titles,
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def rebuild(description: Any) -> DType:
    """The inverse of `describe`."""
    dtype: DType
    if isinstance(description, list):
        element, shape = description
        dtype = np.dtype((rebuild(element), tuple(shape)))
    elif isinstance(description, dict):
        spec: Any = description | {"formats": [rebuild(f) for f in description["formats"]]}
        dtype = np.dtype(spec)
    else:
        dtype = np.dtype(str(description))
    if dtype.hasobject:
        raise ValueError(f"{dtype} is not a plain dtype")
    return dtype


def blocks(array: Array) -> Iterator[Array]:
    """The elements in C order as flat, contiguous pieces, copying at most one piece at a time."""
    if array.nbytes == 0:
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = _BLOCK_BYTES * len(array) // array.nbytes
    if rows == 0 and array.ndim > 1:
        for row in array:
            yield from blocks(row)
        return
    rows = max(rows, 1)
    for start in range(0, len(array), rows):
        block = array[start : start + rows]
        # Gathering in memory order first lets a transposition happen in cache.
        yield (block if block.flags.c_contiguous else block.copy("K")).ravel()


def columns(array: Array) -> Iterator[Array]:
    """Views of the array with one simple dtype each. A record's padding is in none of them."""
    if array.dtype.names is not None:
        for name in array.dtype.names:
            yield from columns(array[name])
    elif array.dtype.kind == "c":
        yield array.real
        yield array.imag
    else:
        yield array


def equal(a: Array, b: Array) -> bool:
    """Whether two C-contiguous plain arrays match in dtype, shape and content, NaN matching NaN."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return all(
        np.array_equal(x, y, equal_nan=x.dtype.kind in "fmM")
        for pair in zip(blocks(a), blocks(b), strict=True)
        for x, y in zip(*map(columns, pair), strict=True)
    )
