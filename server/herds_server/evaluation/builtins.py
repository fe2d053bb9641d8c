"""The kernels that only move, cut and join values."""

from __future__ import annotations

from typing import Any

import numpy as np

from herds_proto.blocks import Ragged, Scalars, assemble, to_plain
from herds_proto.keys import parse
from herds_proto.ops import Transform
from herds_proto.values import FileStore, Stored, freeze
from herds_server.evaluation.library import thawed

_NUMBERS = (int, float, complex, np.generic)


def cut(view: Transform, inputs: list[Stored], files: FileStore) -> Stored:
    """A key or a span, out of the blocks and keys that hold it."""
    place = parse(view.out)
    block = assemble(place.indices, view.inputs, thawed(inputs))
    return freeze(to_plain(block) if place.is_span else block[0], files)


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
