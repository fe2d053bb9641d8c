"""What the inner loops are compiled with. Importing this module imports numba."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import extending, njit, types
from numba.core import cgutils

F = TypeVar("F", bound=Callable[..., Any])


def compiled(loop: F) -> F:
    """Compile at the first call, to code that lets the node's network thread run meanwhile."""
    dispatcher = njit(nogil=True)(loop)
    # With the package and the home directory both read-only, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(F, dispatcher)


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        items = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(items, [args[1]]), cgutils.voidptr_t)
        options = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # To read, into all caches, data.
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [a.type for a in (address, *options)])
        instruction = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(instruction, [address, *options])

    return types.void(array, types.uint64), emit


prefetch = cast(Callable[[Any, Any], None], extending.intrinsic(_prefetch))
"""`prefetch(array, i)` starts to load item `i` of a contiguous array. Any `i` is harmless.

A loop that knows its next random subscripts can so have their cache misses overlap.
"""
