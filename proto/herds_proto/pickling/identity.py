"""A digest of what an object is and does, the same in every process and wherever its source sits.

Pickles will not serve: they vary with paths, hash seeds and which equal objects are shared. So the
object becomes a graph of labelled nodes, and each node's label is hashed with its children's until
that tells no more nodes apart. This treats cycles, sets and sharing alike.
"""

from __future__ import annotations

import inspect
import marshal
import pickle
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from herds_proto.pickling.bytecode import reads_of
from herds_proto.pickling.classes import blueprint_of, has_blueprint, is_numba
from herds_proto.pickling.functions import Absent, View, module_attributes, parts_of
from herds_proto.pickling.origins import installed_name, is_installed_namespace, is_users_module
from herds_proto.pickling.reducers import DISPATCH_TABLE, Sealed, reduce_special

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
_NO_SHARING = 2  # The last marshal format that writes equal values alike.


class Unpicklable(pickle.PicklingError):
    """Says which variable holds something that cannot be pickled."""


def digest(obj: object, context: object = None) -> bytes:
    """Give 16 bytes that identify `obj`, together with some plain `context`."""
    return _label(_Graph(obj).colours(), context)


def array_digest(array: np.ndarray[Any, Any]) -> bytes:
    """Hash the elements of an array that holds no objects."""
    flat = (array.T if array.flags.f_contiguous else array).ravel()
    return xxh3_128_digest(flat.view(np.uint8).data if flat.nbytes else b"")


def _label(*plain: Any) -> bytes:
    return xxh3_128_digest(marshal.dumps(plain, _NO_SHARING))


class _Graph:
    def __init__(self, root: object) -> None:
        self._objects: list[tuple[Any, str]] = []  # Each with the variable that led to it.
        self._numbers: dict[int, int] = {}
        self._labels: list[bytes] = []
        self._children: dict[int, list[int]] = {}
        self._unordered: set[int] = set()
        self._sentinels = 0
        self._reads_names = False
        self._number(root, "it")
        for node, (obj, place) in enumerate(self._objects):  # Which grows meanwhile.
            self._node, self._place = node, place
            try:
                self._labels.append(self._describe(obj))
            except Exception as error:
                raise Unpicklable(f"{place} cannot be pickled: {error}") from error
        if self._reads_names:
            for node, (obj, _) in enumerate(self._objects):
                if node and type(obj) is FunctionType:
                    self._labels[node] = _label(self._labels[node], obj.__name__)

    def colours(self) -> list[bytes]:
        """Give the root's final label, then all distinct ones."""
        colours, distinct = self._labels, 0
        while distinct < (distinct := len(set(colours))):
            previous, colours = colours, colours.copy()
            for node, children in self._children.items():
                below = [previous[child] for child in children]
                if node in self._unordered:
                    below.sort()
                colours[node] = xxh3_128_digest(previous[node] + b"".join(below))
        return [colours[0], *sorted(set(colours))]

    def _number(self, obj: object, place: str) -> int:
        node = self._numbers.setdefault(id(obj), len(self._objects))
        if node == len(self._objects):
            self._objects.append((obj, place))
        return node

    def _link(self, children: Iterable[object], place: str = "") -> None:
        nodes = [self._number(child, place or self._place) for child in children]
        self._children.setdefault(self._node, []).extend(nodes)

    def _link_named(self, children: dict[str, Any], what: str, owner: str) -> list[str]:
        for name, child in children.items():
            self._link([child], f"{what} {name!r} of {owner}")
        return list(children)

    def _describe(self, obj: Any) -> bytes:
        """Link the current node to its children, and give its label."""
        kind = type(obj)
        if kind in ATOMS:
            return _label(obj)
        if kind in (tuple, list, dict, set, frozenset):
            return self._describe_container(obj)
        if kind is np.ndarray and not obj.dtype.hasobject:
            fortran = obj.flags.f_contiguous and not obj.flags.c_contiguous
            return _label("array", repr(obj.dtype), obj.shape, fortran, array_digest(obj))
        if kind in (bytearray, pickle.PickleBuffer):
            return _label("buffer", xxh3_128_digest(pickle.PickleBuffer(obj).raw()))
        if kind is object:  # A sentinel is nothing but its identity.
            self._sentinels += 1
            return _label("sentinel", self._sentinels)
        if kind is FunctionType:
            name = installed_name(obj)
            return _label("named", name) if name else self._describe_function(obj)
        if kind is View:
            owner = f"module {obj.module.__name__}"
            return _label("view", self._link_named(obj.attributes, "attribute", owner))
        if isinstance(obj, ModuleType):
            if not is_users_module(obj):
                return _label("installed", obj.__name__)
            owner = f"module {obj.__name__}, which is used as a whole,"
            return _label("module", self._link_named(module_attributes(obj), "attribute", owner))
        if has_blueprint(obj):
            return self._describe_blueprint(obj)
        if isinstance(obj, type):
            return _label("named", (obj.__module__, obj.__qualname__))
        return self._describe_instance(obj)

    def _describe_container(self, container: Any) -> bytes:
        kind = type(container)
        items = [*container, *container.values()] if kind is dict else container
        unordered = kind in (set, frozenset)
        if ATOMS.issuperset(map(type, items)):
            return _label(kind.__name__, sorted(map(_label, items)) if unordered else items)
        if unordered:
            self._unordered.add(self._node)
        self._link(items)
        return _label(kind.__name__)

    def _describe_function(self, fn: FunctionType) -> bytes:
        code, parts, owner = fn.__code__, parts_of(fn), fn.__qualname__
        reads = reads_of(code)
        self._reads_names |= "__name__" in reads.spelled
        # A global is known by its value, so that a recursive function may be renamed.
        numbered = {
            name: number
            for number, (name, value) in enumerate(parts.globals.items())
            if value is not Absent and name not in reads.spelled
        }
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameters, reversed(parts.defaults or ()), strict=False))
        self._link_named(parts.globals, "global", owner)
        self._link_named(dict(zip(code.co_freevars, parts.cells, strict=True)), "variable", owner)
        return _label(
            "function",
            self._describe_code(code, numbered),
            is_installed_namespace(fn.__globals__) and fn.__globals__["__name__"],
            self._link_named(parts.imports, "import", owner),
            self._link_named(defaults | (parts.kwdefaults or {}), "default", owner),
            self._link_named(parts.attributes, "attribute", owner),
        )

    def _describe_code(self, code: CodeType, numbered: dict[str, int]) -> bytes:
        self._link([tuple(c for c in code.co_consts if not isinstance(c, CodeType))])
        return _label(
            code.co_code,
            code.co_exceptiontable,
            code.co_flags & ~inspect.CO_NESTED,
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
            (code.co_varnames, code.co_cellvars, len(code.co_freevars)),
            [numbered.get(name, name) for name in code.co_names],
            [isinstance(c, CodeType) and self._describe_code(c, numbered) for c in code.co_consts],
        )

    def _describe_blueprint(self, obj: Any) -> bytes:
        _, args, _, state = blueprint_of(obj)
        if not isinstance(obj, type):
            self._link([args, state])
            return _label("dispatcher")
        attributes, *rest = state
        self._link([args, *rest])
        # A dataclass's generated docstring can hold addresses.
        attributes = {name: attributes[name] for name in sorted(attributes.keys() - {"__doc__"})}
        return _label("class", self._link_named(attributes, "attribute", obj.__qualname__))

    def _describe_instance(self, obj: Any) -> bytes:
        if isinstance(obj, Sealed):
            self._link([type(obj), obj.essence()])
            return _label("sealed")
        if is_numba(obj, "core.types", "Type"):  # Its state has a serial number.
            return _label("numba", str(obj))
        reducer = DISPATCH_TABLE.get(type(obj))
        reduced = reduce_special(obj) or (reducer(obj) if reducer else obj.__reduce_ex__(5))
        if isinstance(reduced, str):
            return _label("named", (pickle.whichmodule(obj, reduced), reduced))  # type: ignore[attr-defined]
        if isinstance(obj, set | frozenset) and reduced[1] == (list(obj),):
            reduced = (reduced[0], (set(obj),), *reduced[2:])
        # The fourth and fifth parts are iterators over items.
        self._link(list(p) if at in (3, 4) and p else p for at, p in enumerate(reduced))
        return _label("reduced")
