"""Pickling that leaves an object's bulk where it is, so that storing it is the only copy."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from herds_proto.pickling.classes import has_blueprint
from herds_proto.pickling.lineage import find_or_load, reduce_sealed
from herds_proto.pickling.pickler import Pickler, dumps
from herds_proto.values.arrays import Array

# Everything in these is imported by name, so the standard pickler handles it as well as any.
_LIBRARIES = frozenset(
    {"builtins", "collections", "copyreg", "datetime", "decimal", "fractions", "pathlib", "uuid"}
    | {"numpy", "pandas", "pyarrow", "scipy"}
)
_NAMED = type, FunctionType
_CYTHON = "cython_function_or_method"  # Each release of Cython has its own type of this name.

Pickled = tuple[list[bytes | Array], list[Array]]
"""A pickle in pieces, and its out-of-band buffers."""

_Arrays = dict[pickle.PickleBuffer, Array]


def dump(value: object) -> Pickled:
    """Raises TypeError if `value` cannot be pickled."""
    try:
        try:
            return _dump(value, _DataPickler)
        except (pickle.PicklingError, TypeError, AttributeError):
            return _dump(value, _CodePickler)
    except MemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise TypeError(f"cannot store this {type(value).__name__}: {cause}") from error


def _dump(value: object, kind: type[_DataPickler | _CodePickler]) -> Pickled:
    pieces: list[Any] = []
    buffers: list[pickle.PickleBuffer] = []
    # Big bytes reach `write` as they are, without a copy.
    file: Any = SimpleNamespace(write=pieces.append)
    pickler = kind(file, buffers.append)
    arrays = pickler.arrays = {}
    pickler.dump(value)
    return (
        [piece if type(piece) is bytes else np.frombuffer(piece, np.uint8) for piece in pieces],
        [arrays[b] if b in arrays else np.asarray(b.raw()) for b in buffers],
    )


def _reduce_array(obj: Any, arrays: _Arrays) -> tuple[Any, ...] | None:
    """NumPy copies strided and datetime arrays into the pickle, and keeps read-only ones so.

    Here an empty, writable buffer holds the place of the elements, which go into `arrays`.
    """
    if type(obj) is not np.ndarray or obj.dtype.hasobject or not obj.nbytes:
        return None
    elements = pickle.PickleBuffer(bytearray())
    order = "F" if obj.flags.fnc else "C"
    arrays[elements] = obj.T if order == "F" else obj
    return np.ndarray, (obj.shape, obj.dtype, elements, 0, None, order)


class _DataPickler(pickle.Pickler):
    """Pickles data at the standard pickler's speed, and refuses the user's functions."""

    arrays: _Arrays

    def __init__(self, file: Any, buffer_callback: Callable[[pickle.PickleBuffer], None]) -> None:
        super().__init__(file, 5, buffer_callback=buffer_callback)

    def reducer_override(self, obj: Any) -> Any:
        named = obj if isinstance(obj, _NAMED) or type(obj).__name__ == _CYTHON else type(obj)
        if str(named.__module__).partition(".")[0] in _LIBRARIES and named is not MethodType:
            return _reduce_array(obj, self.arrays) or NotImplemented
        if obj is find_or_load:
            return NotImplemented
        if not has_blueprint(named):
            raise pickle.PicklingError
        return reduce_sealed(obj, dumps) if named is obj else NotImplemented


class _CodePickler(Pickler):
    arrays: _Arrays

    def reducer_override(self, obj: Any) -> Any:
        return _reduce_array(obj, self.arrays) or super().reducer_override(obj)
