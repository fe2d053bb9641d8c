"""From a payload back to a callable."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

from herds_proto.code.model import Holes, Template
from herds_proto.code.variables import owner_of
from herds_proto.pickling.functions import for_this_python
from herds_proto.pickling.lineage import exact_versions

Function = Callable[..., Any]
Binder = Callable[[Sequence[Any]], Function]


class Loaded:
    """Code that is ready to run. Ask it for a callable anew for each run."""

    __slots__ = ("bind", "fixed")

    def __init__(self, bind: Binder, fixed: Function | None = None) -> None:
        self.bind = bind
        self.fixed = fixed  # What `bind` gives, if that is always the same.

    @property
    def function(self) -> Function:
        """The callable, for code without captures."""
        return self.bind(())


def load(payload: bytes) -> Loaded:
    """Rebuild captured code. A package that is not installed here raises ModuleNotFoundError."""
    template = _unpickle(payload)
    if not template.stateful:
        function, holes, _ = template
        return Loaded(binder(function, holes), None if any(holes) else function)

    def bind_private_copy(captures: Sequence[Any]) -> Function:
        # Naming the first copy keeps its classes and compiled code alive for the others.
        return binder(_unpickle(payload).function, template.holes)(captures)

    return Loaded(bind_private_copy)


def _unpickle(payload: bytes) -> Template:
    with exact_versions():
        template: Template = pickle.loads(for_this_python(payload))
    return template


def binder(fn: Any, holes: Holes) -> Binder:
    """Give a function that makes copies of `fn` with captures in the holes."""
    if not any(holes):
        return lambda captures: fn
    if holes.attributes:
        return functools.partial(_bind_attributes, fn, holes.attributes)
    if holes.args or holes.keywords:
        return functools.partial(_bind_arguments, fn, holes)
    shape = len(fn.__closure__ or ()), len(fn.__defaults__ or ()), tuple(fn.__kwdefaults__ or ())
    return _binder_factory(holes, *shape, bool(vars(fn)))(fn)


def _bind_attributes(fn: Any, names: tuple[str, ...], captures: Sequence[Any]) -> Any:
    owner = owner_of(fn)
    copy = object.__new__(type(owner))
    attributes = copy.__dict__
    attributes.update(owner.__dict__)
    attributes.update(zip(names, captures, strict=True))
    return copy if owner is fn else MethodType(fn.__func__, copy)


def _bind_arguments(fn: functools.partial[Any], holes: Holes, captures: Sequence[Any]) -> Function:
    args, keywords, remaining = list(fn.args), fn.keywords.copy(), iter(captures)
    for at in holes.args:
        args[at] = next(remaining)
    for name in holes.keywords:
        keywords[name] = next(remaining)
    bound = functools.partial(fn.func, *args, **keywords)
    if fn.__dict__:
        bound.__dict__.update(fn.__dict__)
    return bound


@functools.lru_cache(maxsize=1024)
def _binder_factory(
    holes: Holes, ncells: int, ndefaults: int, keywords: tuple[str, ...], has_attributes: bool
) -> Callable[[Any], Binder]:
    """Write out the binding for one shape of function: loops would take three times as long."""
    captures = "".join(
        [
            *(f"c{at}, " for at in holes.cells),
            *(f"d{at}, " for at in holes.defaults),
            *(f"k{keywords.index(name)}, " for name in holes.kwdefaults),
        ]
    )
    cells = "".join(
        f"Cell(c{at}), " if at in holes.cells else f"cells[{at}], " for at in range(ncells)
    )
    defaults = "".join(
        f"d{at}, " if at in holes.defaults else f"defaults[{at}], " for at in range(ndefaults)
    )
    kwdefaults = "".join(f"{name!r}: k{keywords.index(name)}, " for name in holes.kwdefaults)
    source = f"""
def factory(fn):
    code, namespace, name = fn.__code__, fn.__globals__, fn.__name__
    cells, defaults, kwdefaults = fn.__closure__, fn.__defaults__, fn.__kwdefaults__
    def bind(captures):
        {captures} = captures
        bound = Function(code, namespace, name, ({defaults or None}), ({cells}))
        {f"bound.__kwdefaults__ = {{**kwdefaults, {kwdefaults}}}" if keywords else ""}
        {"bound.__dict__.update(fn.__dict__)" if has_attributes else ""}
        return bound
    return bind
"""
    scope: dict[str, Any] = {"Cell": CellType, "Function": FunctionType}
    exec(source, scope)
    factory: Callable[[Any], Binder] = scope["factory"]
    return factory
