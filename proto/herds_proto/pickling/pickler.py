"""Cloudpickle, extended to carry the user's own modules by value."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from herds_proto.pickling import functions
from herds_proto.pickling.classes import has_blueprint
from herds_proto.pickling.lineage import reduce_versioned
from herds_proto.pickling.origins import installed_name, is_users_module
from herds_proto.pickling.reducers import DISPATCH_TABLE, Reduction, reduce_special

BufferCallback = Callable[[pickle.PickleBuffer], Any]


def dumps(obj: object, buffer_callback: BufferCallback | None = None) -> bytes:
    """Pickle `obj` with protocol 5, for `pickle.loads` in a process without the user's files."""
    file = io.BytesIO()
    Pickler(file, buffer_callback).dump(obj)
    return file.getvalue()


class _StandIn:
    """Pickles as the given reduction, once in a pickle however often it occurs."""

    def __init__(self, reduction: Reduction, original: object) -> None:
        self.reduction = reduction
        self._original = original  # Keeps its id taken.


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = DISPATCH_TABLE

    def __init__(self, file: io.BytesIO, buffer_callback: BufferCallback | None = None) -> None:
        super().__init__(file, 5, buffer_callback)
        self._stand_ins: dict[int, _StandIn] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is _StandIn:
            return obj.reduction
        if kind is FunctionType:
            return NotImplemented if installed_name(obj) else self._reduce_function(obj)
        if kind is functions.View:
            return functions.fill_module, (self._module(vars(obj.module)), obj.attributes)
        if isinstance(obj, ModuleType):
            return self._reduce_module(obj)
        if has_blueprint(obj):
            return reduce_versioned(obj)
        if isinstance(obj, type):
            return super().reducer_override(obj)
        return reduce_special(obj) or NotImplemented

    def _reduce_function(self, fn: FunctionType) -> Reduction:
        cells = tuple(
            self._stand_ins.setdefault(id(cell), _StandIn((functions.make_cell, ()), cell))
            for cell in fn.__closure__ or ()
        )
        names = {a: getattr(fn, a) for a in ("__module__", "__name__", "__qualname__", "__doc__")}
        args = functions.pack_code(fn.__code__), self._module(fn.__globals__), cells, names
        state = functions.parts_of(fn), functions.submodules_of(fn)
        return functions.make_function, args, state, None, None, functions.fill_function

    def _reduce_module(self, module: ModuleType) -> Reduction:
        if not is_users_module(module):
            return functions.reduce_namespace(vars(module))
        # It is filled in a second step, because its attributes may refer to it.
        empty, attributes = self._module(vars(module)), functions.module_attributes(module)
        return functions.fill_module, (empty, {}), attributes, None, None, functions.fill_module

    def _module(self, namespace: dict[str, Any]) -> _StandIn:
        if id(namespace) not in self._stand_ins:
            reduction = functions.reduce_namespace(namespace)
            self._stand_ins[id(namespace)] = _StandIn(reduction, namespace)
        return self._stand_ins[id(namespace)]
