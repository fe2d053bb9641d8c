"""How to take apart the objects that cloudpickle would refuse, or would send by the user's name."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import typing
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from herds_proto.pickling.aliases import reduce_alias
from herds_proto.pickling.classes import is_numba
from herds_proto.pickling.cupy_kernels import reduce_cupy_kernel
from herds_proto.pickling.origins import import_named, installed_name

Reduction = tuple[Any, ...]
LruWrapper = type(functools.cache(len))


class Sealed:
    """An immutable object that is identified by a part of what it holds."""

    __slots__ = ()

    def essence(self) -> object:
        raise NotImplementedError


def reduce_special(obj: Any) -> Reduction | None:
    """Reduce what cannot be told by its exact type. Not for functions, classes or modules."""
    if callable(obj) and (name := installed_name(obj)):
        return import_named, name
    if is_numba(obj, "core.serialize", "ReduceMixin"):  # Its own reducer hides the function.
        state = obj._reduce_states()
        if state.get("frozen") is False:
            state["siglist"] = []  # Only a record of the calls so far.
        return _rebuild_numba, (obj._reduce_class(), state)
    return reduce_alias(obj) or reduce_cupy_kernel(obj)


def _rebuild_numba(kind: Any, state: dict[str, Any]) -> Any:
    return kind._rebuild(**state)


def _call(fn: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return fn(*args, **keywords)


def _make_lru_wrapper(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _reduce_lru_wrapper(wrapper: Any) -> Reduction:
    skipped = {"cache_parameters", "__wrapped__", *functools.WRAPPER_ASSIGNMENTS}
    extras = {name: value for name, value in vars(wrapper).items() if name not in skipped}
    return _make_lru_wrapper, (wrapper.__wrapped__, wrapper.cache_parameters()), extras


def _reduce_type_variable(variable: Any) -> Reduction:
    options = {
        name: getattr(variable, f"__{name}__") for name in ("bound", "covariant", "contravariant")
    }
    if getattr(variable, "__infer_variance__", False):  # As in `class Box[T]`.
        options["infer_variance"] = True
    names = variable.__name__, *getattr(variable, "__constraints__", ())
    return _call, (type(variable), names, options)


DISPATCH_TABLE = collections.ChainMap[type, Callable[[Any], Any]](
    {
        LruWrapper: _reduce_lru_wrapper,
        typing.TypeVar: _reduce_type_variable,
        typing.ParamSpec: _reduce_type_variable,
        typing.TypeVarTuple: lambda variable: (typing.TypeVarTuple, (variable.__name__,)),
        # From Python 3.14 on, it holds all the globals of its module.
        typing.ForwardRef: lambda ref: (typing.ForwardRef, (ref.__forward_arg__,)),
        typing.NewType: lambda new: (typing.NewType, (new.__name__, new.__supertype__)),
        functools.cached_property: lambda p: (type(p), (p.func,), {"attrname": p.attrname}),
        weakref.WeakKeyDictionary: lambda weak: (type(weak), (dict(weak),)),
        weakref.WeakValueDictionary: lambda weak: (type(weak), (dict(weak),)),
        type(dataclasses.MISSING): lambda _: (import_named, ("dataclasses", "MISSING")),
        # The node's own, as with `import os`: the client's may hold secrets.
        type(os.environ): lambda env: (
            import_named,
            ("os", "environ" if env is os.environ else "environb"),
        ),
    },
    *cloudpickle.Pickler.dispatch_table.maps,
)
