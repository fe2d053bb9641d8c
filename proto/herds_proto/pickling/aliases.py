"""What a `type` statement makes, from Python 3.12 on. Its own pickle is only its name."""

from __future__ import annotations

import typing
from typing import Any

from herds_proto.pickling.origins import find_imported, import_named, is_installed

_TYPE_ALIAS = getattr(typing, "TypeAliasType", None)

_unfilled: dict[
    int, dict[str, Any]
] = {}  # By an alias's id, the scope in which it finds its value.


def reduce_alias(alias: Any) -> tuple[Any, ...] | None:
    if type(alias) is not _TYPE_ALIAS:
        return None
    module, name = alias.__module__, alias.__name__
    if module and find_imported(module, name) is alias and is_installed(module):
        return import_named, (module, name)
    try:
        value = alias.__value__
    except NameError:  # It names what only a type checker sees.
        value = Any
    parameters = ", ".join(parameter.__name__ for parameter in alias.__type_params__)
    return _make, (module, name, parameters), (value,), None, None, _fill


def _make(module: str, name: str, parameters: str) -> Any:
    """The value may refer to the alias, and only the statement can put off reading it."""
    scope: dict[str, Any] = {"__name__": module}
    exec(f"type {name}{parameters and f'[{parameters}]'} = __value__", scope)
    _unfilled[id(scope[name])] = scope
    return scope[name]


def _fill(alias: Any, state: tuple[Any]) -> None:
    (_unfilled.pop(id(alias))["__value__"],) = state
