"""A fast mark of the state of mutable data. Unlike a digest, it holds only within one process."""

from __future__ import annotations

import pickle
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128

from herds_proto.pickling import classes
from herds_proto.pickling.identity import array_digest
from herds_proto.pickling.reducers import DISPATCH_TABLE, Sealed, reduce_special


def fingerprint(obj: Any) -> tuple[object, list[Any]]:
    """Mark the present state of some data, and list the definitions in it, which are left out."""
    if type(obj) is np.ndarray and not obj.dtype.hasobject:
        return (obj.dtype, obj.shape, obj.strides, array_digest(obj)), []
    hasher = _Hasher()
    pickler = _Fingerprinter(hasher, 5)
    pickler.definitions = []
    pickler.dump(obj)
    return hasher.digest(), pickler.definitions


class _Hasher:
    """A file that keeps only the hash of what is written. Arrays reach it without being copied."""

    def __init__(self) -> None:
        self._state = xxh3_128()
        self.digest = self._state.digest

    def write(self, data: Any) -> None:
        self._state.update(pickle.PickleBuffer(data).raw())


class _Fingerprinter(pickle.Pickler):
    dispatch_table = DISPATCH_TABLE
    definitions: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        if obj is int:
            return NotImplemented
        if isinstance(obj, FunctionType | type | ModuleType | Sealed) or classes.has_blueprint(obj):
            self.definitions.append(obj)
            return int, ()
        return reduce_special(obj) or NotImplemented
