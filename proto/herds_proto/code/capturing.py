"""From a callable to its code and captures, as of this call.

The first capture of a function digests and pickles it, and leaves a guard behind. Later ones, of it
or of a fresh closure like it, only run that guard.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from herds_proto.code.loading import binder
from herds_proto.code.model import Code, Holes, Template
from herds_proto.code.variables import (
    Variable,
    data_variables,
    is_light,
    owner_expression,
    owner_of,
)
from herds_proto.pickling.bytecode import reads_of
from herds_proto.pickling.functions import PYTHON_VERSION
from herds_proto.pickling.guards import Guards
from herds_proto.pickling.identity import ATOMS, Unpicklable, digest
from herds_proto.pickling.origins import installed_name
from herds_proto.pickling.pickler import Pickler, dumps
from herds_proto.pickling.watch import Watch

Captured = tuple[Code, tuple[Any, ...]]

_RESERVED_IDS = 1000  # Either side of zero.
_IMMUTABLE = ATOMS | {tuple, frozenset, range}  # Sharing one of these goes unnoticed.

_guards = Guards()


def capture(fn: Callable[..., Any]) -> Captured:
    """Give the code of `fn` and its captures: the live data that it carries with it.

    Raises TypeError if `fn` is not callable or reads something that cannot be pickled.
    """
    found: Captured
    if type(fn) is FunctionType:
        hint = id(fn.__code__)
        found = _guards.find(hint, fn) or _capture_anew(fn, hint, hint)
    else:
        own, common = _hints(fn)
        found = _guards.find(own, fn) or _guards.find(common, fn) or _capture_anew(fn, own, common)
    return found


def check_captures(fn: Callable[..., Any]) -> None:
    """Raise a TypeError that names the variable, if a capture of `fn` cannot be pickled.

    `capture` checks this only for code that is new to it.
    """
    for variable in data_variables(fn):
        try:
            dumps(variable.value, buffer_callback=lambda buffer: None)
        except Exception as error:
            reason = f"variable {variable.name!r} cannot be pickled: {error}"
            raise TypeError(f"cannot capture {_name(fn)}: {reason}") from error


def _hints(fn: Any) -> tuple[int, int]:
    """Something lasting in a callable, and something that it has in common with its like."""
    kind = type(fn)
    if kind is MethodType:
        return id(fn.__self__), id(fn.__func__)
    if kind is functools.partial:
        return id(fn.func), id(getattr(fn.func, "__code__", fn.func))
    return id(fn), id(kind)


def _name(fn: Any) -> str:
    if isinstance(fn, functools.partial):
        return _name(fn.func)
    return str(getattr(fn, "__qualname__", getattr(fn, "__name__", type(fn).__qualname__)))


def _capture_anew(fn: Any, own_hint: int, common_hint: int) -> Captured:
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
    hint = common_hint if captures and not template.stateful else own_hint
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


def _separate(fn: Any) -> tuple[Watch, dict[str, Any], Template]:
    """Split `fn` into a watched template and captures, each under its variable in the guard."""
    variables = data_variables(fn)
    watch = _watch_all_but(fn, variables)
    # Captures are copied one by one, so what they share with anything else stays in the code.
    mutable = [id(v.value) for v in variables if type(v.value) not in _IMMUTABLE]
    shares_data = len(set(mutable)) < len(mutable) or any(
        id(variable.value) in watch.mutables for variable in variables
    )
    if is_function := type(fn) is FunctionType:
        rebinds = watch.rebinds_cells or reads_of(fn.__code__).rebinds_cells
        is_shared = rebinds and not watch.cells.isdisjoint(map(id, fn.__closure__ or ()))
    else:  # The object may be found again from itself, as by `self.parent.children`.
        is_shared = bool(variables) and id(type(owner_of(fn))) in watch.held_kinds
    stateful = is_shared or shares_data or watch.has_own_state
    if variables and stateful:
        variables = [v for v in variables if type(v.value) in ATOMS and not is_shared]
        watch = _watch_all_but(fn, variables)

    captures: dict[str, Any] = {}
    others = list(watch.mutables.values())
    for variable in variables:
        at = watch.variable(variable.expression)
        captures[at] = variable.value
        kind = type(variable.value)
        if kind in ATOMS:
            watch.require(f"type({at}) in ATOMS")
        else:
            watch.require(f"type({at}) is {watch.constant(kind)}")
            for other in others:
                watch.require(f"{at} is not {other}")
            others += [] if kind in _IMMUTABLE else [at]
        if not is_function:
            watch.require(f"{watch.constant(is_light)}({at})")
    holes = Holes(*(tuple(v.position for v in variables if v.field == f) for f in Holes._fields))
    return watch, captures, Template(binder(fn, holes)([None] * len(variables)), holes, stateful)


def _watch_all_but(fn: Any, captures: list[Variable]) -> Watch:
    watch = Watch(skipped={variable.expression for variable in captures})
    if type(fn) is FunctionType and not installed_name(fn):
        watch.visit_function(fn, "v0")
    elif not captures:
        watch.visit(fn, "v0")
    elif type(fn) is functools.partial:
        watch.visit_structure(fn, "v0")
    else:
        if type(fn) is MethodType:
            watch.require(f"type(v0) is {watch.constant(MethodType)}")
            watch.visit(fn.__func__, "v0.__func__")
        watch.visit_attributes(owner_of(fn), owner_expression(fn))
    return watch
