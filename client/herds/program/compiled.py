"""What the inner loops are compiled with. Importing this module imports numba."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba.core.cgutils
from numba import extending, njit, types

LINE_BYTES = 64

cgutils: Any = numba.core.cgutils  # It has no annotations.

F = TypeVar("F", bound=Callable[..., Any])


def compiled(loop: F) -> F:
    """Compile at the first call, to code that lets the node's network thread run meanwhile."""
    dispatcher = njit(nogil=True)(loop)
    # With the package and the home directory both read-only, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(F, dispatcher)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *args), cgutils.voidptr_t)
        options = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # To read, into all caches, data.
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [a.type for a in (address, *options)])
        instruction = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(instruction, [address, *options])

    return types.void(array, types.uint64), emit


def _copy_line(_: Any, target: Any, at: Any, source: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to = _address(context, builder, target, *args[:2])
        origin = _address(context, builder, source, *args[2:])
        cgutils.raw_memcpy(builder, to, origin, cgutils.intp_t(LINE_BYTES), 1)

    return types.void(target, types.uint64, source, types.uint64), emit


prefetch = cast(Callable[[Any, Any], None], extending.intrinsic(_prefetch))
"""`prefetch(array, i)` starts to load item `i` of a contiguous array. Any `i` is harmless.

A loop that knows its next random subscripts can so have their cache misses overlap.
"""

copy_line = cast(Callable[[Any, Any, Any, Any], None], extending.intrinsic(_copy_line))
"""`copy_line(target, i, source, j)` copies `LINE_BYTES`, which both arrays must have there.

Copying too much of a short run is quicker than a loop whose end the processor cannot foresee.
"""
