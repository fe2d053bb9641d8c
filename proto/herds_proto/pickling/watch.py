"""A cheap proof that an object still is what it was when it was digested.

A `Watch` visits all that the digest depends on and writes down one check for each thing, as the
source of a straight-line function. For `lambda x: np.sin(x) * SCALE` that is roughly

    if v0.__code__ is not k0: return None
    v1 = v0.__globals__
    if v1["np"] is not k1: return None
    if v1["SCALE"] is not k2: return None

Checks follow structure rather than identity, so a fresh closure passes its predecessor's, and they
hold fingerprints of mutable data rather than the data. Failing needlessly costs only time.
"""

from __future__ import annotations

import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import re
import sys
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from herds_proto.pickling import classes, functions
from herds_proto.pickling.bytecode import reads_of
from herds_proto.pickling.fingerprint import fingerprint
from herds_proto.pickling.functions import Absent, View
from herds_proto.pickling.guards import Guard
from herds_proto.pickling.identity import ATOMS
from herds_proto.pickling.origins import installed_name, is_installed_namespace, is_users_module
from herds_proto.pickling.reducers import LruWrapper, Sealed

_IMMUTABLE = (
    *(Sealed, range, re.Pattern, decimal.Decimal, fractions.Fraction, pathlib.PurePath),
    *(datetime.date, datetime.timedelta, np.ufunc, np.dtype, np.number, np.bool_),
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
}
_SET_ONCE = {
    *classes.ANNOTATIONS,
    "__dataclass_fields__",
    "__dataclass_params__",
    "_field_defaults",
}
_ITEMS_CHECKED_MAX = 16
_LINES_CHECKED_MAX = 300


class Watch:
    """Collects checks on `v0`, the guard's argument, and notes what it meets on the way."""

    def __init__(self, skipped: Container[str] = ()) -> None:
        self._skipped = skipped  # Expressions whose values are left unchecked.
        self._lines: list[str] = []
        self._fingerprint_lines: list[str] = []  # Last, because they are the costly ones.
        self._constants: dict[str, Any] = {}
        self._seen: dict[int, tuple[str, object]] = {}
        self._variables = 0
        self._in_globals = False
        self.mutables: dict[int, str] = {}  # The variable that holds each, by id.
        self.held_kinds: set[int] = set()  # The classes of all that the mutables hold, by id.
        self.cells: set[int] = set()
        self.rebinds_cells = False
        self.has_own_state = False  # Is there anything mutable that is not global?

    def constant(self, value: object) -> str:
        name = f"k{len(self._constants)}"
        self._constants[name] = value
        return name

    def variable(self, expression: str) -> str:
        self._variables += 1
        self._lines.append(f"v{self._variables} = {expression}")
        return f"v{self._variables}"

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def compile(self, result: str) -> Guard:
        body = "\n        ".join([*self._lines, *self._fingerprint_lines, f"return {result}"])
        source = f"def guard(v0):\n    try:\n        {body}\n    except Exception: return None"
        return FunctionType(_compile(source), {**_HELPERS, **self._constants})

    def visit(self, obj: Any, at: str) -> None:
        """Check that the expression `at` still gives what `obj` is now."""
        if at in self._skipped:
            return
        kind = type(obj)
        if kind is View:
            at = self.variable(at)
            self._require_same_weakly(obj.module, at)
            with self._globals():
                self._visit_names(obj.attributes, f"{at}.__dict__")
        elif kind in (int, str):
            at, was = self.variable(at), self.constant(obj)
            self.require(f"{at} is {was} or type({at}) is {kind.__name__} and {at} == {was}")
        elif _is_constant(obj):
            self._require_same(obj, at)
        elif id(obj) in self._seen:
            self.require(f"{at} is {self._seen[id(obj)][0]}")
        else:
            at = self.variable(at)
            self._seen[id(obj)] = at, obj
            self.visit_structure(obj, at)

    def visit_attributes(self, obj: Any, at: str) -> None:
        self.visit(type(obj), f"type({at})")
        self._visit_items(vars(obj), f"{at}.__dict__")

    def visit_function(self, fn: FunctionType, at: str) -> None:
        parts = functions.parts_of(fn)
        self.require(f"{at}.__code__ is {self.constant(fn.__code__)}")
        if parts.defaults:
            self.require(f"len({at}.__defaults__) == {len(parts.defaults)}")
        elif fn.__code__.co_argcount:
            self.require(f"not {at}.__defaults__")
        if fn.__code__.co_kwonlyargcount:
            self.require(f"len({at}.__kwdefaults__ or ()) == {len(parts.kwdefaults or ())}")
        for suffix, value in _variables_of(parts).items():
            if value is Absent:
                self.require(f"contents({at}{suffix.removesuffix('.cell_contents')}) is Absent")
            else:
                self.visit(value, at + suffix)
        self._visit_items(parts.attributes, f"{at}.__dict__")
        if is_installed_namespace(fn.__globals__):
            self._require_same(fn.__globals__, f"{at}.__globals__")
        elif parts.globals or parts.imports:
            with self._globals():
                namespace = self.variable(f"{at}.__globals__")
                self._visit_names(parts.globals, namespace)
                self._visit_imports(fn, parts.imports, namespace)

    def visit_structure(self, obj: Any, at: str) -> None:
        kind = type(obj)
        if isinstance(obj, ModuleType | type | enum.Enum) or classes.has_blueprint(obj):
            self._require_same_weakly(obj, at)
            with self._globals():
                self._visit_definition(obj, at)
            return
        self._require_same_weakly(kind, f"type({at})")
        if kind is FunctionType:
            self.cells.update(map(id, obj.__closure__ or ()))
            if reads_of(obj.__code__).rebinds_cells:
                self.rebinds_cells = True
                self.has_own_state |= not self._in_globals
            self.require(f"{at}.__name__ == {obj.__name__!r}")
            self.visit_function(obj, at)
        elif kind in _WRAPPERS:
            for name in _WRAPPERS[kind]:
                self.visit(getattr(obj, name), f"{at}.{name}")
        elif kind is LruWrapper:
            self._require_same_weakly(obj, at)
            self.visit(obj.__wrapped__, f"{at}.__wrapped__")
        elif kind is functools.partial:
            self.visit(obj.func, f"{at}.func")
            self._visit_sequence(obj.args, f"{at}.args")
            self._visit_items(obj.keywords, f"{at}.keywords")
            self._visit_items(vars(obj), f"{at}.__dict__")
        elif kind is tuple and len(obj) <= _ITEMS_CHECKED_MAX:
            self._visit_sequence(obj, at)
        elif self._in_globals and _is_short_table(obj) and len(self._lines) < _LINES_CHECKED_MAX:
            self.mutables[id(obj)] = at  # A fingerprint would take as long as several tasks.
            (self._visit_items if kind is dict else self._visit_sequence)(obj, at)
        elif classes.is_numba(obj, "core.serialize", "ReduceMixin"):
            with self._globals():  # Compiled code is too dear to count as state.
                self._visit_mutable(obj, at)
        else:
            self._visit_mutable(obj, at)

    def _visit_definition(self, obj: Any, at: str) -> None:
        if isinstance(obj, ModuleType):
            self.require(f"len({at}.__dict__) == {len(vars(obj))}")
            self._visit_names(functions.module_attributes(obj), f"{at}.__dict__")
        elif isinstance(obj, enum.Enum):
            self.visit(type(obj), f"type({at})")
        elif isinstance(obj, type):
            attributes, found = classes.class_attributes(obj), self.variable(f"{at}.__dict__")
            self.require(f"len({found}) == {len(vars(obj))}")
            self.visit(obj.__bases__, f"{at}.__bases__")
            self.visit(type(obj), f"type({at})")
            for name, value in attributes.items():
                check = self._require_same if name in _SET_ONCE else self.visit
                check(value, f"{found}[{name!r}]")
            for name, member in classes.enum_members(obj).items():
                held = f"{at}[{name!r}].__dict__"
                self._visit_names(
                    {"_value_": member._value_} | classes.member_attributes(member), held
                )
        else:
            self.visit(obj.py_func, f"{at}.py_func")

    def _visit_mutable(self, obj: Any, at: str) -> None:
        self.mutables[id(obj)] = at
        self.has_own_state |= not self._in_globals
        mark, definitions = fingerprint(obj)
        self.held_kinds.update(map(id, definitions))
        # The definitions inside are checked next, so this fingerprint cannot wait.
        lines = self._lines if definitions else self._fingerprint_lines
        lines.append(f"{at}_mark, {at}_inside = fingerprint({at})")
        lines.append(f"if {at}_mark != {self.constant(mark)}: return False")
        for index, definition in enumerate(definitions):
            self.visit(definition, f"{at}_inside[{index}]")

    def _visit_imports(self, fn: FunctionType, imports: dict[str, Any], namespace: str) -> None:
        statements = {
            functions.import_key(*statement[:3]): statement
            for statement in reads_of(fn.__code__).imports
        }
        for key, found in imports.items():
            hidden = functions.hidden_name(key)
            if hidden in fn.__globals__:
                self.visit(found, f"{namespace}[{hidden!r}]")
                continue
            name = functions.absolute_name(statements[hidden], fn.__globals__)
            self._require_same(sys.modules.get(name), f"modules.get({name!r})")
            if not isinstance(found, ImportError):
                self.visit(found, self.constant(found.module if type(found) is View else found))

    def _visit_names(self, values: dict[str, Any], namespace: str) -> None:
        for name, value in values.items():
            if value is Absent:
                self.require(f"{name!r} not in {namespace}")
            else:
                self.visit(value, f"{namespace}[{name!r}]")

    def _visit_items(self, items: dict[str, Any], at: str) -> None:
        self.require(f"list({at}) == {self.constant(list(items))}" if items else f"not {at}")
        self._visit_names(items, at)

    def _visit_sequence(self, items: tuple[Any, ...], at: str) -> None:
        self.require(f"len({at}) == {len(items)}")
        for index, item in enumerate(items):
            self.visit(item, f"{at}[{index}]")

    def _require_same(self, obj: object, at: str) -> None:
        self.require(f"{at} is {self.constant(obj)}")

    def _require_same_weakly(self, obj: object, at: str) -> None:
        """For what may hold a lot. If it dies, None passes here but fails the next check."""
        self.require(f"{at} is {self.constant(weakref.ref(obj))}()")

    @contextmanager
    def _globals(self) -> Iterator[None]:
        was, self._in_globals = self._in_globals, True
        yield
        self._in_globals = was


def _variables_of(parts: functions.Parts) -> dict[str, Any]:
    fields: dict[str, Iterable[tuple[Any, Any]]] = {
        "cells": enumerate(parts.cells),
        "defaults": enumerate(parts.defaults or ()),
        "kwdefaults": (parts.kwdefaults or {}).items(),
    }
    return {accessor(field, at): value for field, items in fields.items() for at, value in items}


def accessor(field: str, position: int | str) -> str:
    """Give the text that reads one of its cells, defaults or kwdefaults off a function."""
    if field == "cells":
        return f".__closure__[{position}].cell_contents"
    return f".__{field}__[{position!r}]"


def _is_short_table(obj: Any) -> bool:
    """Whether it is a list or a dict of a few settings or functions."""
    kind = type(obj)
    if kind not in (list, dict) or len(obj) > _ITEMS_CHECKED_MAX:
        return False
    if kind is dict and not all(type(key) is str for key in obj):
        return False
    return all(
        type(item) in (list, dict, FunctionType, functools.partial) or _is_constant(item)
        for item in (obj.values() if kind is dict else obj)
    )


def _is_constant(obj: Any) -> bool:
    kind = type(obj)
    if kind in ATOMS or kind is object:
        return True
    if kind in (tuple, frozenset):
        return ATOMS.issuperset(map(type, obj)) or all(map(_is_constant, obj))
    if isinstance(obj, ModuleType):
        return not is_users_module(obj)
    if isinstance(obj, type):
        return not classes.has_blueprint(obj)
    if isinstance(obj, _IMMUTABLE):
        return not classes.has_blueprint(kind)
    if kind is BuiltinFunctionType and isinstance(obj.__self__, ModuleType | None):
        return True
    return callable(obj) and installed_name(obj) is not None


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> CodeType:
    return next(c for c in compile(source, "<guard>", "exec").co_consts if isinstance(c, CodeType))


_HELPERS = {
    "__builtins__": __builtins__,
    "ATOMS": ATOMS,
    "Absent": Absent,
    "contents": functions.contents,
    "fingerprint": fingerprint,
    "modules": sys.modules,
}
