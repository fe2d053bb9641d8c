"""The kernels that only move, cut and join values."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from herds_proto.blocks import (
    Block,
    Ragged,
    Scalars,
    assemble,
    consecutive_arrays,
    from_plain,
    interleave,
    pieces_of,
    to_plain,
)
from herds_proto.keys import parse
from herds_proto.ops import Transform
from herds_proto.values import LARGE_BYTES_MIN, FileStore, Stored, freeze, layout, thaw
from herds_server.evaluation.library import thawed

_NUMBERS = (int, float, complex, np.generic)
_OPEN_BLOCKS_MAX = 4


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
        if (arrays := consecutive_arrays(pieces)) and (stored := self._stacked(arrays)):
            return stored
        return freeze(to_plain(interleave(len(place.indices), pieces)), self._files)

    def forget(self) -> None:
        self._open.clear()

    def _block(self, stored: Stored) -> Block:
        if id(stored) not in self._open:
            if len(self._open) == _OPEN_BLOCKS_MAX:
                del self._open[next(iter(self._open))]
            self._open[id(stored)] = stored, from_plain(thaw(stored))
        return self._open[id(stored)][1]

    def _stacked(self, arrays: list[NDArray[Any]]) -> Stored:
        """Large plain arrays, joined straight into a file: wide rows may not fit in memory."""
        shape = sum(map(len, arrays)), *arrays[0].shape[1:]
        (header, *_), nbytes = layout.split(np.broadcast_to(arrays[0][:1], shape))
        if nbytes < LARGE_BYTES_MIN:
            return None
        return self._files.write(layout.stream([header, *arrays]), nbytes)


def _is_one_block(view: Transform) -> bool:
    return len(view.inputs) == 1 and parse(view.inputs[0]).is_span


def concat(recipe: Transform, inputs: list[Stored], files: FileStore) -> Stored:
    values: Any = thawed(inputs)
    if recipe.args:
        start, step, count = recipe.args
        values = assemble(range(start, start + step * count, step), recipe.inputs, values)
    return freeze(_joined(values), files)


def _joined(values: Any) -> Any:
    if isinstance(values, Scalars):
        return values.array
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values if values.ndim == 1 else values.reshape(-1, *values.shape[2:])
    if isinstance(values, Ragged) and len(values.columns) == 1:
        return values.columns[0]
    values = list(values)
    kinds = set(map(type, values))
    if kinds and all(issubclass(kind, bytes | bytearray) for kind in kinds):
        return b"".join(values)
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return np.array(values)
    if all(issubclass(kind, (*_NUMBERS, np.ndarray)) for kind in kinds):
        # An empty array has no say in the type: by default it would turn integers into floats.
        arrays = [np.atleast_1d(value) for value in values]
        return np.concatenate([array for array in arrays if len(array)] or arrays)
    found = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise TypeError(f"concat joins numbers and arrays, or else bytes, but the keys hold {found}")
