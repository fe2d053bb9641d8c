"""Pickling that leaves an object's bulk where it is, so that storing it is the only copy."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
from cloudpickle import dumps

from herds_proto.values.arrays import Array

# Types that the standard pickler handles as well as any: they carry none of the user's code.
_LIBRARIES = frozenset({"builtins", "collections", "datetime", "decimal", "numpy"})


class _NeedsCode(Exception):
    """The object is more than data."""


class _DataPickler(pickle.Pickler):
    """Pickles builtin containers and arrays at the standard pickler's speed."""

    arrays: list[Array]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and not obj.dtype.hasobject and obj.nbytes:
            # NumPy would copy strided and datetime arrays into the pickle, and keep read-only
            # ones read-only. An empty, writable buffer holds the place of the elements instead.
            order = "F" if obj.flags.fnc else "C"
            self.arrays.append(obj.T if order == "F" else obj)
            elements = pickle.PickleBuffer(bytearray())
            return np.ndarray, (obj.shape, obj.dtype, elements, 0, None, order)
        named = obj if callable(obj) else type(obj)
        if str(getattr(named, "__module__", "")).partition(".")[0] not in _LIBRARIES:
            raise _NeedsCode
        return NotImplemented


def dump(value: object) -> tuple[list[bytes], list[Array]]:
    """The pickle in pieces, and its out-of-band buffers."""
    pieces: list[bytes] = []
    buffers: list[Array] = []
    try:
        return [
            dumps(value, buffer_callback=lambda b: buffers.append(np.frombuffer(b.raw(), np.uint8)))
        ], buffers
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(f"cannot store this {type(value).__name__}: {error}") from error
