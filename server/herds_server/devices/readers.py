"""Tells the kernels that cannot write to their inputs from those that might.

A device array has no read-only flag, so a kernel gets private copies of its inputs. For a kernel as
simple as `x + 1` that would double the time. Those known here get the values themselves; whatever
is not known counts as a writer.
"""

from __future__ import annotations

import dis
import functools
import math
from collections.abc import Sequence
from itertools import repeat
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from herds.indexing import body_of
from herds_proto.pickling.functions import contents
from herds_server.devices.interface import Accelerator

_NUMBERS = (int, float, complex, np.number, np.bool_)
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
    plain = (device.xp.ndarray, *_NUMBERS)  # Any other object's operators could do anything.
    if not all(map(isinstance, arguments, repeat(plain))):
        return False
    if type(function) is not FunctionType:
        is_elementwise = isinstance(function, (np.ufunc, *device.elementwise))
        return is_elementwise and len(arguments) <= function.nin
    if body := body_of(function):
        return _is_harmless(body)
    if not _is_arithmetic(function.__code__):
        return False
    return all(map(isinstance, _surroundings(function), repeat(_NUMBERS)))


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
            value is None or value is math or value is np or isinstance(value, _NUMBERS)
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
