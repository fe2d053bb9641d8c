"""`herds.indexed`: one Python function for each index, compiled for whichever device runs it."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from herds.device import CPU, Device, Loop
from herds.kernel import current
from herds_proto.code import capture
from herds_proto.pickling.identity import digest

Shape: TypeAlias = int | Sequence[int]
Body: TypeAlias = Callable[..., None]

_COMPILED_MAX = 256


def indexed(fn: Body, shape: Shape | Callable[..., Shape], dtype: DTypeLike) -> Callable[..., Any]:
    """Turn `fn(i, *inputs, out)` into a kernel that returns `out`, compiled by numba.

    `out` starts as zeros of this `shape` and `dtype`, and `fn` is called for each `i` along its
    first axis, in any order or all at once. `shape` may be a function of the inputs.
    """
    body = getattr(fn, "py_func", fn)
    if type(body) is not FunctionType:
        raise TypeError(f"indexed compiles a Python function, not {fn!r:.80}")
    shape = shape if callable(shape) else _checked(shape)
    if np.dtype(dtype).kind not in "biufc":
        raise TypeError(f"indexed fills an array of numbers, not of {np.dtype(dtype)}")
    dtype = np.dtype(dtype).name

    def kernel(*inputs: Any) -> Any:
        return _run(body, _checked(shape(*inputs)) if callable(shape) else shape, dtype, inputs)

    kernel.__name__, kernel.__qualname__ = body.__name__, body.__qualname__
    return kernel


def body_of(kernel: FunctionType) -> FunctionType | None:
    """What `indexed` was given, if it made this kernel and nothing else sees the inputs."""
    if kernel.__globals__ is not globals() or not kernel.__closure__:
        return None
    cells = dict(zip(kernel.__code__.co_freevars, kernel.__closure__, strict=True))
    shape = cells["shape"].cell_contents
    return cells["body"].cell_contents if shape is len or not callable(shape) else None


def _checked(shape: Any) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if not lengths or min(lengths) < 0:
        raise ValueError(f"a shape is one or more lengths, none negative, not {shape!r:.80}")
    return lengths


def _run(body: Body, shape: Any, dtype: Any, inputs: tuple[Any, ...]) -> Any:
    device = getattr(getattr(current, "context", None), "device", CPU)
    xp = device.xp
    arrays = (np.ndarray, xp.ndarray)
    values = [xp.asarray(v, order="C") if isinstance(v, arrays) else v for v in inputs]
    out = xp.zeros(shape, dtype)
    kinds = [
        _array_type(value.dtype, value.ndim, readonly=True)
        if isinstance(value, arrays)
        else _plain_type(value)
        for value in values
    ]
    code, captures = capture(body)  # numba freezes all that the function reads.
    source = _Source(code.id, digest(captures) if captures else b"", body)
    loop = _compiled(device, source, (*kinds, _array_type(out.dtype, out.ndim, readonly=False)))
    if len(out):
        loop(len(out), (*values, out))
    return out


@dataclass(frozen=True)
class _Source:
    """A function, equal to any copy of it."""

    code: int
    captures: bytes
    body: Body = field(compare=False)


@functools.lru_cache(_COMPILED_MAX)
def _compiled(device: Device, source: _Source, kinds: tuple[Any, ...]) -> Loop:
    import numba

    try:
        inspect.signature(source.body).bind(0, *kinds)
    except TypeError as error:
        raise TypeError(
            f"{source.body.__qualname__} must take i, {len(kinds) - 1} inputs and out: {error}"
        ) from None
    return device.compile(source.body, numba.types.Tuple(kinds))  # type: ignore[no-untyped-call]


@functools.cache
def _array_type(dtype: np.dtype[Any], ndim: int, *, readonly: bool) -> Any:
    import numba

    return numba.types.Array(numba.from_dtype(dtype), ndim, "C", readonly=readonly)


def _plain_type(value: Any) -> Any:
    import numba

    if not _is_numeric(value):
        raise TypeError(
            f"an indexed kernel takes arrays, numbers and tuples of numbers, not {value!r:.80}"
        )
    return numba.typeof(value)  # type: ignore[no-untyped-call]


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float | complex | np.number | np.bool_)
