"""From a callable to its code and captures, as of this call.

The first capture of a function digests and pickles it, and leaves a guard behind. Later ones, of it
or of a fresh closure like it, only run that guard.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from herds_proto.code.loading import binder
from herds_proto.code.model import Code, Holes, Template
from herds_proto.pickling.bytecode import reads_of
from herds_proto.pickling.functions import PYTHON_VERSION, contents
from herds_proto.pickling.guards import Guards
from herds_proto.pickling.identity import ATOMS, Unpicklable, digest
from herds_proto.pickling.origins import installed_name
from herds_proto.pickling.pickler import Pickler, dumps
from herds_proto.pickling.reducers import Sealed
from herds_proto.pickling.watch import Watch, accessor

Captured = tuple[Code, tuple[Any, ...]]

_RESERVED_IDS = 1000  # Either side of zero.

_guards = Guards()


def capture(fn: Callable[..., Any]) -> Captured:
    """Give the code of `fn` and its captures: the live data in its closure and defaults.

    Raises TypeError if `fn` is not callable or reads something that cannot be pickled.
    """
    hint = id(fn.__code__) if type(fn) is FunctionType else _hint(fn)
    found: Captured = _guards.find(hint, fn) or _capture_anew(fn, hint)
    return found


def check_captures(fn: Callable[..., Any]) -> None:
    """Raise a TypeError that names the variable, if a capture of `fn` cannot be pickled.

    `capture` checks this only for code that is new to it.
    """
    for variable in _data_variables(fn):
        try:
            dumps(variable.value, buffer_callback=lambda buffer: None)
        except Exception as error:
            reason = f"variable {variable.name!r} cannot be pickled: {error}"
            raise TypeError(f"cannot capture {_name(fn)}: {reason}") from error


def _hint(fn: Any) -> int:
    """Find something lasting in a callable that may be made anew for each call."""
    kind = type(fn)
    if kind is MethodType:
        return id(fn.__self__)
    return id(fn.func) if kind is functools.partial else id(fn)


def _name(fn: Any) -> str:
    if isinstance(fn, functools.partial):
        return _name(fn.func)
    return str(getattr(fn, "__qualname__", getattr(fn, "__name__", type(fn).__qualname__)))


def _capture_anew(fn: Any, hint: int) -> Captured:
    if not callable(fn):
        raise TypeError(f"expected a function or another callable, not {type(fn).__name__}")
    check_captures(fn)
    try:
        watch, captures, template = _separate(fn)
        code = Code(_id_of(template), _name(fn), _payload_of(template))
    except Exception as error:
        raise TypeError(f"cannot capture {_name(fn)}: {_explain(fn, error)}") from error
    if captures:
        result = f"{watch.constant(code)}, ({', '.join(captures)},)"
    else:
        result = watch.constant((code, ()))
    _guards.add(hint, watch.compile(result), len(code.payload))
    return code, tuple(captures.values())


def _explain(fn: Any, error: Exception) -> Exception:
    """Name the variable at fault, which only a digest keeps track of."""
    try:
        digest(fn)
    except Unpicklable as named:
        return named
    return error


def _id_of(template: Template) -> int:
    # A node keeps one payload for each id, and its journal may outlive its Python.
    identity = digest(template.function, (PYTHON_VERSION, *template.holes))
    number = int.from_bytes(identity[:8], signed=True)
    return number if abs(number) > _RESERVED_IDS else number + (1 << 32)


def _payload_of(template: Template) -> bytes:
    file = io.BytesIO()
    file.write(PYTHON_VERSION)
    Pickler(file).dump(template)
    return file.getvalue()


class _Variable(NamedTuple):
    """A closure variable or a default."""

    name: str
    value: Any
    field: str  # Of `Holes`.
    position: Any


def _travels_by_value(fn: object) -> bool:
    return type(fn) is FunctionType and not installed_name(fn)


def _data_variables(fn: Any) -> list[_Variable]:
    if not _travels_by_value(fn):
        return []
    code, defaults = fn.__code__, fn.__defaults__ or ()
    parameters = code.co_varnames[code.co_argcount - len(defaults) :]
    variables = [
        *(
            _Variable(code.co_freevars[at], contents(cell), "cells", at)
            for at, cell in enumerate(fn.__closure__ or ())
        ),
        *(_Variable(parameters[at], value, "defaults", at) for at, value in enumerate(defaults)),
        *(
            _Variable(name, value, "kwdefaults", name)
            for name, value in (fn.__kwdefaults__ or {}).items()
        ),
    ]
    return [variable for variable in variables if _is_data(variable.value)]


def _is_data(value: object) -> bool:
    # A bare `object()` is a sentinel: a copy of it would be of no use.
    return not (callable(value) or isinstance(value, ModuleType | Sealed) or type(value) is object)


def _separate(fn: Any) -> tuple[Watch, dict[str, Any], Template]:
    """Split `fn` into a watched template and captures, each under its variable in the guard."""
    if not _travels_by_value(fn):
        watch = Watch()
        watch.visit(fn, "v0")
        return watch, {}, Template(fn, Holes(), watch.has_own_state)

    variables = _data_variables(fn)
    watch = _watch_all_but(fn, variables)
    # Captures are copied one by one, so what `fn` may share with its helpers stays in the code.
    rebinds = watch.rebinds_cells or reads_of(fn.__code__).rebinds_cells
    shares_cells = rebinds and not watch.cells.isdisjoint(map(id, fn.__closure__ or ()))
    if shares_cells or watch.has_own_state or any(id(v.value) in watch.mutables for v in variables):
        variables = [v for v in variables if type(v.value) in ATOMS and not shares_cells]
        watch = _watch_all_but(fn, variables)
        stateful = True
    else:
        stateful = False

    captures = {}
    for variable in variables:
        at = watch.variable("v0" + accessor(variable.field, variable.position))
        captures[at] = variable.value
        kind = type(variable.value)
        if kind in ATOMS:
            watch.require(f"type({at}) in ATOMS")
        else:
            watch.require(f"type({at}) is {watch.constant(kind)}")
            for mutable in watch.mutables.values():
                watch.require(f"{at} is not {mutable}")
    holes = Holes(*(tuple(v.position for v in variables if v.field == f) for f in Holes._fields))
    return watch, captures, Template(binder(fn, holes)([None] * len(variables)), holes, stateful)


def _watch_all_but(fn: FunctionType, captures: list[_Variable]) -> Watch:
    watch = Watch()
    watch.visit_function(fn, "v0", frozenset(accessor(v.field, v.position) for v in captures))
    return watch
