"""What a function reads from outside itself, according to its bytecode."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple, TypeAlias

# The attributes taken from a value, and from those in turn: `a.b.c` gives `a` {"b": {"c": ...}}.
Uses: TypeAlias = dict[str, "Uses"]
WHOLE = ""  # Among the uses of a value that is passed on, so that any attribute may be read.

_GLOBAL_OPS = {"LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_OPS = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
_VARIABLE_OPS = {*dis.haslocal, *dis.hasfree}


class Import(NamedTuple):
    """An import statement in a function's body."""

    module: str
    level: int
    names: tuple[str, ...]  # After `from module import`.
    uses: Uses  # Of the module that the statement starts from.


@dataclass(frozen=True, slots=True)
class Reads:
    """The outside names of a function and of the functions nested in it."""

    globals: tuple[str, ...]  # In order of first use.
    uses: Uses  # By variable. Scopes are not told apart, which can only add uses.
    imports: tuple[Import, ...]
    spelled: frozenset[str]  # Names that matter as text, such as attributes.
    rebinds_cells: bool  # Does it assign to a `nonlocal`?


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    bodies = [
        [op for op in dis.get_instructions(body) if op.opname != "EXTENDED_ARG"]
        for body in _nested(code)
    ]
    ops = [op for body in bodies for op in body]
    uses: Uses = {}
    for at, op in enumerate(ops):
        if op.opname in _GLOBAL_OPS or _loads_variable(op):
            # One instruction may name two variables; attributes apply to the second.
            *others, name = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            for other in others:
                uses.setdefault(other, {})[WHOLE] = {}
            _note_attributes(uses.setdefault(name, {}), ops, at + 1)
    return Reads(
        globals=tuple(dict.fromkeys(op.argval for op in ops if op.opname in _GLOBAL_OPS)),
        uses=uses,
        imports=tuple(
            _import_at(ops, at, uses) for at, op in enumerate(ops) if op.opname == "IMPORT_NAME"
        ),
        spelled=frozenset(
            op.argval for op in ops if op.opcode in dis.hasname and op.opname not in _GLOBAL_OPS
        ),
        rebinds_cells=any(
            op.opname in ("STORE_DEREF", "DELETE_DEREF") and op.argval in code.co_freevars
            for op in ops
        ),
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _loads_variable(op: dis.Instruction) -> bool:
    return op.opcode in _VARIABLE_OPS and "LOAD" in op.opname and op.opname != "LOAD_CLOSURE"


def _note_attributes(uses: Uses, ops: list[dis.Instruction], at: int) -> None:
    while ops[at].opname in _ATTRIBUTE_OPS:
        uses = uses.setdefault(ops[at].argval, {})
        at += 1
    uses[WHOLE] = {}


def _import_at(ops: list[dis.Instruction], at: int, variables: Uses) -> Import:
    """Follow an import statement to the variables that it binds, and take over their uses."""
    level, names = ops[at - 2].argval, ops[at - 1].argval or ()
    root: Uses = {}
    target, unbound = root, max(len(names), 1)
    for op in ops[at + 1 :]:
        if op.opname == "IMPORT_FROM":
            target = (root if names else target).setdefault(op.argval, {})
        elif op.opname.startswith("STORE_"):
            is_local = op.opname in ("STORE_FAST", "STORE_DEREF")
            _merge(target, variables.get(op.argval, {}) if is_local else {WHOLE: {}})
            if not (unbound := unbound - 1):
                break
    return Import(ops[at].argval, level, names, root)


def _merge(uses: Uses, more: Uses) -> None:
    for name, below in more.items():
        _merge(uses.setdefault(name, {}), below)
