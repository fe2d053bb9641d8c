"""The data that a callable carries with it, and that may differ from one call to the next.

A function has its closure and defaults, a `functools.partial` its arguments, and a method or a
callable object its attributes. Such data can travel beside the code, which is then sent only once.
"""

from __future__ import annotations

import functools
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from herds_proto.pickling.classes import has_blueprint
from herds_proto.pickling.functions import contents
from herds_proto.pickling.identity import ATOMS
from herds_proto.pickling.origins import installed_name
from herds_proto.pickling.reducers import Sealed
from herds_proto.pickling.watch import accessor

_LIGHT_BYTES_MAX = 4096
_LIGHT_ITEMS_MAX = 64
# A class that overrides none of these has instances that are nothing but their `__dict__`.
_STATE_HOOKS = {
    *("__new__", "__del__", "__getattribute__", "__reduce__", "__reduce_ex__"),
    *("__getnewargs__", "__getnewargs_ex__", "__getstate__", "__setstate__"),
}


class Variable(NamedTuple):
    name: str
    value: Any
    field: str  # Of `Holes`.
    position: Any
    expression: str  # Reads it off `v0`, the callable.


def data_variables(fn: Any) -> list[Variable]:
    if type(fn) is FunctionType:
        return [] if installed_name(fn) else [v for v in _of_function(fn) if _is_data(v.value)]
    variables = []
    if type(fn) is functools.partial:
        for field, items in ("args", enumerate(fn.args)), ("keywords", fn.keywords.items()):
            variables += [Variable(str(at), v, field, at, f"v0.{field}[{at!r}]") for at, v in items]
    elif _is_plain(owner := owner_of(fn)) and not installed_name(fn):
        held = f"{owner_expression(fn)}.__dict__"
        variables = [
            Variable(name, value, "attributes", name, f"{held}[{name!r}]")
            for name, value in vars(owner).items()
        ]
    return [variable for variable in variables if is_light(variable.value)]


def owner_of(fn: Any) -> Any:
    return fn.__self__ if type(fn) is MethodType else fn


def owner_expression(fn: Any) -> str:
    return "v0.__self__" if type(fn) is MethodType else "v0"


def is_light(value: Any) -> bool:
    """Whether it is small and flat. A model or a table is better sent once, with the code."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) <= _LIGHT_BYTES_MAX
    if kind in ATOMS:
        return True
    if kind is tuple or kind is list or kind is dict:
        if len(value) > _LIGHT_ITEMS_MAX:
            return False
        items = [*value, *value.values()] if kind is dict else value
        return ATOMS.issuperset(map(type, items)) and all(map(is_light, items))
    if kind is np.ndarray or (isinstance(value, np.generic) and kind.__module__ == "numpy"):
        return bool(value.nbytes <= _LIGHT_BYTES_MAX and not value.dtype.hasobject)
    return False


def _of_function(fn: FunctionType) -> list[Variable]:
    code, defaults = fn.__code__, fn.__defaults__ or ()
    parameters = code.co_varnames[code.co_argcount - len(defaults) :]
    cells = enumerate(fn.__closure__ or ())
    found: list[tuple[str, Any, str, Any]] = [
        *((code.co_freevars[at], contents(cell), "cells", at) for at, cell in cells),
        *((parameters[at], value, "defaults", at) for at, value in enumerate(defaults)),
        *((name, value, "kwdefaults", name) for name, value in (fn.__kwdefaults__ or {}).items()),
    ]
    return [Variable(*variable, "v0" + accessor(*variable[2:])) for variable in found]


def _is_data(value: object) -> bool:
    # A bare `object()` is a sentinel: a copy of it would be of no use.
    return not (callable(value) or isinstance(value, ModuleType | Sealed) or type(value) is object)


def _is_plain(obj: object) -> bool:
    """Whether it is an instance of the user's own class, and is nothing but its attributes."""
    kind = type(obj)
    return (
        has_blueprint(kind)
        and all(
            _STATE_HOOKS.isdisjoint(vars(base)) and not vars(base).get("__slots__")
            for base in kind.__mro__[:-1]
        )
        and type(getattr(obj, "__dict__", None)) is dict
    )
