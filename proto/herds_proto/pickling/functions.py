"""Functions and the user's modules, taken apart and put together again.

A function travels with the globals that it reads, and a module with the attributes that are read
from it. Each pickle rebuilds modules of its own, outside `sys.modules`, so versions can coexist.
Annotations stay behind, so that a node needs no package that only they mention.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import marshal
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from herds_proto.errors import VersionMismatch
from herds_proto.pickling.bytecode import WHOLE, Import, Uses, reads_of
from herds_proto.pickling.origins import is_installed, is_installed_namespace, is_users_module

PYTHON_VERSION = bytes(sys.version_info[:2])

# What the import system keeps in a module, as opposed to what the user put there.
_MODULE_MACHINERY = {"__builtins__", "__cached__", "__file__", "__loader__", "__name__"}
_MODULE_MACHINERY |= {"__package__", "__path__", "__spec__", "__warningregistry__"}
_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # From Python 3.15 on.


class Absent:
    """Stands for the value of a name or a cell that has none."""


class View(NamedTuple):
    """The part of one of the user's modules that a function reads."""

    module: ModuleType
    attributes: dict[str, Any]


class Parts(NamedTuple):
    """All that a function's code depends on."""

    globals: dict[str, Any]  # Empty if they are an installed module's.
    imports: dict[
        str, Any
    ]  # The user's modules that its body imports, by `import_key` and a number.
    cells: tuple[Any, ...]
    defaults: tuple[Any, ...] | None
    kwdefaults: dict[str, Any] | None
    attributes: dict[str, Any]


def parts_of(fn: FunctionType) -> Parts:
    reads, namespace = reads_of(fn.__code__), fn.__globals__
    variables: dict[str, Any] = {}
    imports: dict[str, Any] = {}
    if not is_installed_namespace(namespace):
        for name in reads.globals:
            variables[name] = _narrow(_look_up(namespace, name), reads.uses[name])
        for statement in reads.imports:
            if (module := _run_import(statement, namespace)) is not Absent:
                key = import_key(statement.module, statement.level, statement.names)
                imports[f"{key}{len(imports)}"] = _narrow(module, statement.uses)
    cells = tuple(
        _narrow(contents(cell), reads.uses.get(name, {}))
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    )
    return Parts(variables, imports, cells, fn.__defaults__, fn.__kwdefaults__, vars(fn))


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Absent


def module_attributes(module: ModuleType) -> dict[str, Any]:
    names = sorted(name for name in vars(module).keys() - _MODULE_MACHINERY if name.isidentifier())
    return {name: _look_up(vars(module), name) for name in names}


def _look_up(namespace: dict[str, Any], name: str) -> Any:
    value = namespace.get(name, Absent)
    if type(value) is _LAZY_IMPORT:
        value = namespace[name] = value.resolve()
    return value


def _narrow(value: Any, uses: Uses) -> Any:
    if WHOLE in uses or not is_users_module(value) or "__getattr__" in vars(value):
        return value
    found = vars(value)
    return View(value, {name: _narrow(_look_up(found, name), uses[name]) for name in uses})


def submodules_of(fn: FunctionType) -> list[ModuleType]:
    """List the installed submodules that `fn` reaches as attributes: someone must import them."""
    reads = reads_of(fn.__code__)
    variables = {name: fn.__globals__.get(name) for name in reads.globals}
    variables.update(zip(fn.__code__.co_freevars, map(contents, fn.__closure__ or ()), strict=True))
    return list(_submodules(variables, reads.uses))


def _submodules(variables: dict[str, Any], uses: Uses) -> Iterator[ModuleType]:
    for name, below in uses.items():
        if isinstance(module := variables.get(name), ModuleType):
            if not is_users_module(module):
                yield module
            yield from _submodules(vars(module), below)


def import_key(module: str, level: int, names: Sequence[str] | None) -> str:
    """Name the hidden global in which a rebuilt function finds what an import statement gives."""
    return f"<{'from' if names else 'import'} {'.' * level}{module}>"


def hidden_name(numbered_key: str) -> str:
    """Give the `import_key` of an entry in `Parts.imports`."""
    return numbered_key.rstrip("0123456789")


def absolute_name(statement: Import, namespace: dict[str, Any]) -> str:
    name = "." * statement.level + statement.module
    return importlib.util.resolve_name(name, namespace.get("__package__"))


def _run_import(statement: Import, namespace: dict[str, Any]) -> Any:
    """Import one of the user's modules now, since the node cannot."""
    module, level, names, _ = statement
    if (key := import_key(module, level, names)) in namespace:
        return namespace[key]
    try:
        if is_installed(absolute_name(statement, namespace)):
            return Absent
        return __import__(module, namespace, None, names, level)
    except ImportError as error:  # The function may be prepared for it.
        return error.with_traceback(None)


def _import(
    name: str,
    globals: dict[str, Any] | None = None,
    locals: dict[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    carried: ModuleType | ImportError | None = (globals or {}).get(
        import_key(name, level, fromlist)
    )
    if isinstance(carried, ImportError):
        raise carried.with_traceback(None)
    return carried or __import__(name, globals, locals, fromlist, level)


_BUILTINS = {**vars(builtins), "__import__": _import}


def reduce_namespace(namespace: dict[str, Any]) -> tuple[Any, ...]:
    """Reduce a function's globals to a module: the installed one, or an empty one to fill."""
    name = namespace.get("__name__", "")
    if is_installed_namespace(namespace):
        return importlib.import_module, (name,)
    return make_module, (name, namespace.get("__package__"), namespace.get("__file__"))


def make_module(name: str, package: str | None, file: str | None) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(__builtins__=_BUILTINS, __package__=package)
    if file:
        module.__file__ = file
    return module


def fill_module(module: ModuleType, attributes: dict[str, Any]) -> ModuleType:
    vars(module).update(_present(attributes))
    return module


def make_cell() -> CellType:
    return CellType()


def pack_code(code: CodeType) -> bytes:
    # Marshal keeps the file name, which cloudpickle drops. Format 2 ignores reference counts.
    # It lacks slices, which are constants from Python 3.14 on. Lists never are, and so stand in.
    plain = _recast(code, slice, lambda cut: [cut.start, cut.stop, cut.step])
    return PYTHON_VERSION + marshal.dumps(plain, 2)


@functools.lru_cache(maxsize=1024)
def _unpack_code(packed: bytes) -> Any:
    return _recast(marshal.loads(for_this_python(packed)), list, lambda bounds: slice(*bounds))


def _recast(constant: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if type(constant) is CodeType:
        return constant.replace(co_consts=_recast(constant.co_consts, kind, convert))
    if type(constant) is tuple:
        return tuple(_recast(item, kind, convert) for item in constant)
    return convert(constant) if type(constant) is kind else constant


def for_this_python(stamped: bytes) -> memoryview:
    """What follows the version. Another Python's bytecode would crash this one."""
    version = bytes(stamped[: len(PYTHON_VERSION)])
    if version != PYTHON_VERSION:
        theirs, ours = (".".join(map(str, v)) for v in (version, PYTHON_VERSION))
        raise VersionMismatch(
            f"code captured under Python {theirs} cannot run under Python {ours}; "
            f"go back to Python {theirs}, or define the key anew"
        )
    return memoryview(stamped)[len(version) :]


def make_function(
    code: bytes, module: ModuleType, cells: tuple[CellType, ...], names: dict[str, Any]
) -> FunctionType:
    fn = FunctionType(_unpack_code(code), vars(module), None, None, cells)
    for attribute, name in names.items():
        setattr(fn, attribute, name)
    return fn


def fill_function(fn: FunctionType, state: tuple[Parts, list[ModuleType]]) -> None:
    parts, _submodules_now_imported = state
    fn.__globals__.update(_present(parts.globals))
    fn.__globals__.update({hidden_name(key): found for key, found in parts.imports.items()})
    for cell, value in zip(fn.__closure__ or (), parts.cells, strict=True):
        if value is not Absent:
            cell.cell_contents = value
    fn.__defaults__, fn.__kwdefaults__ = parts.defaults, parts.kwdefaults
    vars(fn).update(parts.attributes)


def _present(variables: dict[str, Any]) -> dict[str, Any]:
    return {sys.intern(name): value for name, value in variables.items() if value is not Absent}
