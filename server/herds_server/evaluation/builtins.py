"""The kernels that only move, cut and join values."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from herds_proto.blocks import (
    Block,
    Pieces,
    Ragged,
    Scalars,
    common_row,
    from_plain,
    interleave,
    pieces_of,
    to_plain,
    windows,
)
from herds_proto.keys import INT64_MAX, parse
from herds_proto.ops import Transform
from herds_proto.values import LARGE_BYTES_MIN, FileStore, Stored, arrays, freeze, layout, thaw
from herds_proto.values.arrays import Array, DType
from herds_server.evaluation.library import thawed

_NUMBERS = (int, float, complex, np.generic)
_INTEGERS = (int, np.integer)
_OPEN_BLOCKS_MAX = 4
_WINDOW_BYTES = 2 << 20


class Cutter:
    """Cuts keys and spans out of the blocks and keys that hold them."""

    def __init__(self, files: FileStore) -> None:
        self._files = files
        # Cuts come in runs on a few blocks. Holding the stored value keeps its id from reuse.
        self._open: dict[int, tuple[Stored, Block]] = {}

    def cut(self, view: Transform, inputs: list[Stored]) -> Stored:
        place = parse(view.out)
        values = [self._block(inputs[0])] if _is_one_block(view) else thawed(inputs)
        pieces = pieces_of(place.indices, view.inputs, values)
        if not place.is_span:
            return freeze(pieces[0][1][0], self._files)
        count = len(place.indices)
        if (row := _row_if_large(count, pieces)) is not None:
            return _write_rows(row, (count, *row.shape[1:]), count, pieces, self._files)
        return freeze(to_plain(interleave(count, pieces)), self._files)

    def forget(self) -> None:
        self._open.clear()

    def _block(self, stored: Stored) -> Block:
        if id(stored) not in self._open:
            if len(self._open) == _OPEN_BLOCKS_MAX:
                del self._open[next(iter(self._open))]
            self._open[id(stored)] = stored, from_plain(thaw(stored))
        return self._open[id(stored)][1]


def _is_one_block(view: Transform) -> bool:
    return len(view.inputs) == 1 and parse(view.inputs[0]).is_span


def concat(recipe: Transform, inputs: list[Stored], files: FileStore) -> Stored:
    if not recipe.args:
        return _stacked(inputs, files) or freeze(_joined(thawed(inputs)), files)
    start, step, count = recipe.args
    pieces = pieces_of(range(start, start + step * count, step), recipe.inputs, thawed(inputs))
    if (row := _row_if_large(count, pieces)) is not None:
        shape = (count * row.shape[1], *row.shape[2:]) if row.ndim > 1 else (count,)
        return _write_rows(row, shape, count, pieces, files)
    return freeze(_joined(interleave(count, pieces)), files)


# Large arrays are joined straight into their file, since the result may not fit in memory.


def _row_if_large(count: int, pieces: Pieces) -> Array | None:
    row = common_row(pieces)
    return row if row is not None and count * row.nbytes >= _WINDOW_BYTES else None


def _write_rows(
    row: Array, shape: tuple[int, ...], count: int, pieces: Pieces, files: FileStore
) -> Stored:
    parts: Any = windows(count, pieces, max(_WINDOW_BYTES // row.nbytes, 1))
    return _write_array(row.dtype, shape, parts, files)


def _stacked(inputs: list[Stored], files: FileStore) -> Stored:
    """The inputs end to end, if they are plain arrays and large together. One is thawed at once."""
    if sum(getattr(stored, "nbytes", 0) for stored in inputs) < _WINDOW_BYTES:
        return None
    length, empties, filled = 0, {}, []
    for stored in inputs:
        array = thaw(stored)
        if type(array) is not np.ndarray or not array.ndim or not arrays.describe(array.dtype):
            return None
        if len(array):
            length += len(array)
            empties[array.dtype, array.shape[1:]] = array[:0].copy()
            filled.append(stored)
    if not filled:
        return None
    model = np.concatenate(list(empties.values()))  # NumPy's own rules, and errors.
    if (
        not arrays.describe(model.dtype)
        or length * model.itemsize * prod(model.shape[1:]) < LARGE_BYTES_MIN
    ):
        return None
    blocks = (block for stored in filled for block in arrays.blocks(thaw(stored)))
    parts = (block.astype(model.dtype, copy=False) for block in blocks)
    return _write_array(model.dtype, (length, *model.shape[1:]), parts, files)


def _write_array(
    dtype: DType, shape: tuple[int, ...], parts: Iterable[Array], files: FileStore
) -> Stored:
    (header, _), nbytes = layout.split(np.broadcast_to(np.zeros((), dtype), shape))
    return files.write(layout.stream(chain([header], parts)), nbytes)


def _joined(values: Any) -> Any:
    if isinstance(values, Scalars):
        return values.array
    if type(values) is np.ndarray and values.dtype != object:
        return values.reshape(prod(values.shape[:2]), *values.shape[2:])
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype != object:
        return values
    if isinstance(values, Ragged) and len(values.columns) == 1:
        return values.columns[0]
    values = list(values)
    kinds = set(map(type, values))
    if kinds and all(issubclass(kind, bytes | bytearray) for kind in kinds):
        return b"".join(values)
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        joined = np.array(values)
        if joined.dtype.kind == "f" and values and all(issubclass(k, _INTEGERS) for k in kinds):
            return _exact_integers(list(map(int, values)))
        return joined
    if all(issubclass(kind, (*_NUMBERS, np.ndarray)) for kind in kinds):
        # An empty array has no say in the type: by default it would turn integers into floats.
        parts = [np.atleast_1d(value) for value in values]
        parts = [part for part in parts if len(part)] or parts
        if kinds - {np.ndarray} and any(map(np.ma.isMaskedArray, parts)):
            return np.ma.concatenate(parts)  # type: ignore[no-untyped-call]
        return np.concatenate(parts)
    found = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise TypeError(f"concat joins numbers and arrays, or else bytes, but the keys hold {found}")


def _exact_integers(numbers: list[int]) -> Array:
    """NumPy would round them to floats if only some are unsigned, as it takes 2**63 to be."""
    if min(numbers) >= 0:
        return np.array(numbers, np.uint64)
    return np.array(numbers, np.int64 if max(numbers) <= INT64_MAX else object)
