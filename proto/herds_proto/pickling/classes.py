"""Classes and numba dispatchers, taken apart and put together again.

Both are made empty and filled afterwards, because what fills them often refers back to them.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from herds_proto.pickling.origins import installed_name

ANNOTATIONS = ("__annotations__", "__annotations_cache__")  # Where a class keeps them.

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_NEEDED_AT_CREATION = ("__module__", "__qualname__", "__slots__", "__orig_bases__")
_DERIVED = {"__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__firstlineno__"}
_DERIVED |= {"__classdictcell__"}  # A named tuple keeps the scope of its class statement.
_ENUM_HOOKS = {"_missing_", "_boundary_"}
_MEMBER_MACHINERY = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"}


class Blueprint(NamedTuple):
    """`fill(make(*args), state)` rebuilds the original."""

    make: Callable[..., Any]
    args: tuple[Any, ...]
    fill: Callable[[Any, Any], None]
    state: Any


def has_blueprint(obj: Any) -> bool:
    if isinstance(obj, type):
        written_in_python = obj.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        return written_in_python and not installed_name(obj)
    return is_numba(obj, "core.dispatcher", "Dispatcher") and not installed_name(obj)


def is_numba(obj: object, module: str, kind: str) -> bool:
    """Test for one of numba's classes without importing numba."""
    return isinstance(obj, getattr(sys.modules.get(f"numba.{module}"), kind, ()))


def blueprint_of(obj: Any) -> Blueprint:
    if not isinstance(obj, type):
        # Numba's own pickles name a dispatcher by a random id, which outlives edits to its globals.
        fixed = (
            None
            if obj._can_compile
            else [(*c.signature.args, c.signature.return_type) for c in obj.overloads.values()]
        )
        state = obj.py_func, obj.locals, obj.targetoptions, fixed
        return Blueprint(_make_dispatcher, (type(obj),), _fill_dispatcher, state)
    early = {name: vars(obj)[name] for name in _NEEDED_AT_CREATION if name in vars(obj)}
    early["__qualname__"] = obj.__qualname__
    members = enum_members(obj)
    early.update({name: member._value_ for name, member in members.items()})
    bases = () if typing.is_typeddict(obj) else obj.__bases__
    virtual = abc._get_dump(obj)[0] if isinstance(obj, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    return Blueprint(
        _make_class,
        (type(obj), obj.__name__, bases, early),
        _fill_class,
        (
            class_attributes(obj),
            {name: member_attributes(member) for name, member in members.items()},
            {subclass() for subclass in virtual} - {None},
        ),
    )


def enum_members(cls: type) -> dict[str, enum.Enum]:
    return dict(cls.__members__) if issubclass(cls, enum.Enum) else {}


def member_attributes(member: enum.Enum) -> dict[str, Any]:
    return {name: value for name, value in vars(member).items() if name not in _MEMBER_MACHINERY}


def class_attributes(cls: type) -> dict[str, Any]:
    """Give the attributes that creating the class does not bring about."""
    skipped = {*_DERIVED, *_NEEDED_AT_CREATION, *enum_members(cls)}
    if issubclass(cls, enum.Enum):
        sunder = {name for name in vars(cls) if name[0] == name[-1] == "_" and name[:2] != "__"}
        skipped |= sunder - _ENUM_HOOKS | {"__new__", "__new_member__"}
    if "__annotate_func__" in vars(cls):
        # From Python 3.14 on. It holds the class's whole scope, so its result travels in its place.
        skipped.add("__annotate_func__")
        with contextlib.suppress(Exception):  # Annotations may name what only a type checker sees.
            cls.__annotations__  # noqa: B018
    # Merely looking creates empty ones.
    skipped.update(name for name in ANNOTATIONS if not vars(cls).get(name))
    return {
        name: value
        for name, value in vars(cls).items()
        if name not in skipped
        and not (isinstance(value, types.MemberDescriptorType) and value.__objclass__ is cls)
    }


def _make_class(meta: type, name: str, bases: tuple[type, ...], early: dict[str, Any]) -> type:
    def body(namespace: dict[str, Any]) -> None:
        for attribute, value in early.items():  # An enum's namespace must see each assignment.
            namespace[attribute] = value

    return types.new_class(name, bases, {"metaclass": meta}, body)


def _fill_class(cls: Any, state: tuple[dict[str, Any], dict[str, Any], set[type]]) -> None:
    attributes, members, virtual_subclasses = state
    for name, value in attributes.items():
        setattr(cls, name, value)
    for name, extras in members.items():
        vars(cls[name]).update(extras)
    for subclass in virtual_subclasses:
        cls.register(subclass)


def _make_dispatcher(kind: Any) -> Any:
    return kind.__new__(kind)


def _fill_dispatcher(dispatcher: Any, state: tuple[Any, ...]) -> None:
    *arguments, fixed_signatures = state
    dispatcher.__init__(*arguments)
    if fixed_signatures:
        from numba.core.typeinfer import register_dispatcher

        with register_dispatcher(dispatcher):
            for *parameters, result in fixed_signatures:
                dispatcher.compile(result(*parameters))
        dispatcher.disable_compile()
