"""Tells whether calls of a function have written to their data, or to the function's own state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from herds_proto.pickling.classes import has_blueprint
from herds_proto.pickling.functions import contents
from herds_proto.pickling.origins import installed_name
from herds_proto.pickling.pickler import Pickler

_CONTAINER_MODULES = {"builtins", "collections", "functools", "types"}


class Witness:
    def __init__(self, function: Callable[..., Any], data: list[Any]) -> None:
        self._function, self._data = function, data
        self._checksum = self._measure()

    def saw_a_write(self) -> bool:
        return self._checksum is None or self._measure() != self._checksum

    def _measure(self) -> bytes | None:
        checksum = xxhash.xxh3_128()
        file: Any = SimpleNamespace(write=checksum.update)
        pickler = _StatePickler(file, lambda buffer: checksum.update(buffer.raw()))
        with contextlib.suppress(Exception):  # They have gained something that does not pickle.
            pickler.dump(self._data)
            pickler.is_in_function = True
            pickler.dump(self._function)
            return checksum.digest()
        return None


class _StatePickler(Pickler):
    """Its pickles are only compared.

    Within the function, a number stands for globals, which may be written to, and for libraries'
    objects, which fill caches as they are used.
    """

    is_in_function = False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if not self.is_in_function:
            return super().reducer_override(obj)
        if kind is FunctionType and not installed_name(obj):
            cells = list(map(contents, obj.__closure__ or ()))
            return int, (id(obj),), (cells, obj.__defaults__, obj.__kwdefaults__, vars(obj))
        is_ours = kind is np.ndarray or kind.__module__ in _CONTAINER_MODULES or has_blueprint(kind)
        if is_ours and not isinstance(obj, type | ModuleType | FunctionType):
            return super().reducer_override(obj)
        return NotImplemented if obj is int else (int, (id(obj),))
