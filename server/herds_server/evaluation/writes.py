"""Tells whether some objects, or what they lead to, have been written to. Globals do not count."""

from __future__ import annotations

import contextlib
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

from herds_proto.pickling.functions import contents
from herds_proto.pickling.origins import installed_name
from herds_proto.pickling.pickler import Pickler


class Witness:
    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects
        self._checksum = self._measure()

    def saw_a_write(self) -> bool:
        return self._checksum is None or self._measure() != self._checksum

    def _measure(self) -> bytes | None:
        checksum = xxhash.xxh3_128()
        file: Any = SimpleNamespace(write=checksum.update)
        with contextlib.suppress(Exception):  # They have gained something that does not pickle.
            _StatePickler(file, lambda buffer: checksum.update(buffer.raw())).dump(self._objects)
            return checksum.digest()
        return None


class _StatePickler(Pickler):
    """Its pickles are only compared. Code stands in them as a number, with the data it carries."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is FunctionType and not installed_name(obj):
            cells = list(map(contents, obj.__closure__ or ()))
            return int, (id(obj),), (cells, obj.__defaults__, obj.__kwdefaults__, vars(obj))
        if isinstance(obj, type | ModuleType | FunctionType):
            return NotImplemented if obj is int else (int, (id(obj),))
        return super().reducer_override(obj)
