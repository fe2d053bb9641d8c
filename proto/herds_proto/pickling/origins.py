"""Whose code it is. Nodes can import what is installed; the user's own code has to travel."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

_OURS = frozenset({"herds", "herds_proto", "herds_server", "herds_cli"})


def is_installed(module_name: str) -> bool:
    """Say whether a node can be expected to import this module, without importing it here."""
    package = module_name.partition(".")[0]
    if package in _OURS:
        return True
    if package in ("__main__", "__mp_main__"):
        return False
    module = sys.modules.get(module_name)
    if file := getattr(module, "__dict__", {}).get("__file__"):
        return _is_installed_path(file)
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
        if spec is None:
            return False
    elif (spec := importlib.util.find_spec(package)) is None:
        return True  # Perhaps only the nodes have it.
    if spec.has_location and spec.origin:
        return _is_installed_path(spec.origin)
    folders = spec.submodule_search_locations
    return not folders or any(map(_is_installed_path, folders))


@functools.lru_cache(maxsize=4096)
def _is_installed_path(location: str) -> bool:
    path = Path(location)
    return (
        not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.resolve().is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
        # Machine code cannot travel, wherever it sits.
        or location.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    )


def is_installed_namespace(namespace: dict[str, Any]) -> bool:
    """Say whether these are the globals of an installed module."""
    name = namespace.get("__name__", "")
    return getattr(sys.modules.get(name), "__dict__", None) is namespace and is_installed(name)


def is_users_module(obj: object) -> bool:
    return isinstance(obj, ModuleType) and not is_installed_namespace(vars(obj))


def installed_name(obj: Any) -> tuple[str, str] | None:
    """Give the module and name under which an installed package offers this callable."""
    places = [(getattr(obj, "__module__", None), getattr(obj, "__qualname__", None))]
    if (owner := getattr(obj, "__self__", None)) is not None:
        # Like `random.random`: a method of a hidden instance, offered as a function.
        places.append((type(owner).__module__, getattr(obj, "__name__", None)))
    for module, name in places:
        named = isinstance(module, str) and isinstance(name, str)
        if named and find_imported(str(module), str(name)) is obj and is_installed(str(module)):
            return str(module), str(name)
    return None


def find_imported(module: str, qualname: str) -> Any:
    """Give what goes by this name in a module that is already imported, or None."""
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def import_named(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
