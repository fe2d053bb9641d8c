"""Tells the kernels that cannot write to their inputs from those that might.

A device array has no read-only flag, so a kernel gets private copies of its inputs. For a kernel as
simple as `x + 1` that would double the time. Those known here get the values themselves; whatever
is not known counts as a writer. So does all CUDA C, in which a cast undoes any `const`.
"""

from __future__ import annotations

import dis
import functools
import math
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from herds.indexing import body_of
from herds_proto.pickling.functions import contents
from herds_server.devices.interface import Accelerator

# Exact types: the operators of a subclass, as of any other object, could do anything.
_NUMBERS: frozenset[type] = frozenset(
    {bool, int, float, complex, *(np.dtype(c).type for c in "?bhilqBHILQefdFD")}
)
# No call and no assignment, except to a local name.
_ARITHMETIC = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_FAST"),
    *("BINARY_", "UNARY_", "COMPARE_OP", "BUILD_TUPLE", "BUILD_SLICE"),
    *("COPY_FREE_VARS", "RESUME", "RETURN_VALUE"),
)
# numba refuses to assign to an input, but not every method and intrinsic checks.
_HARMLESS_NAMES = frozenset(
    {"abs", "bool", "float", "int", "len", "max", "min", "range", "round", "ndim", "shape", "size"}
    | {"math", *dir(math), "np", "numpy", "float32", "float64", "int32", "int64"}
)


def only_reads(function: Any, arguments: Sequence[Any], device: Accelerator) -> bool:
    """If so, it also uses no stream but the current one, and keeps nothing."""
    xp = device.xp
    if not _plain_types(xp).issuperset(map(type, arguments)):
        return False
    if type(function) is not FunctionType:
        return id(function) in _ufuncs(xp) and len(arguments) <= function.nin
    if body := body_of(function):
        return _is_harmless(body)
    code = function.__code__
    return _is_arithmetic(code) and _NUMBERS.issuperset(map(type, _surroundings(function)))


@functools.cache
def _plain_types(xp: Any) -> frozenset[type]:
    return _NUMBERS | {xp.ndarray}


@functools.cache
def _ufuncs(xp: Any) -> dict[int, Any]:
    """The libraries' own, by identity. CuPy runs another as whatever function has its name."""
    members = (*vars(np).values(), *vars(xp).values())
    return {id(member): member for member in members if type(member) in (np.ufunc, xp.ufunc)}


@functools.lru_cache(1024)
def _is_arithmetic(code: CodeType) -> bool:
    return all(
        step.opname.startswith(_ARITHMETIC)
        and not (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(code)
    )


def _is_harmless(body: FunctionType) -> bool:
    code = body.__code__
    return (
        _HARMLESS_NAMES.issuperset(code.co_names)
        and CodeType not in map(type, code.co_consts)
        and all(
            value is None or value is math or value is np or type(value) in _NUMBERS
            for value in _surroundings(body)
        )
    )


def _surroundings(function: FunctionType) -> list[Any]:
    """What a function can reach besides its arguments; None for each name that is no global."""
    return [
        *map(function.__globals__.get, function.__code__.co_names),
        *map(contents, function.__closure__ or ()),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]
