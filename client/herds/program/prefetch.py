"""The processor's prefetch instruction, for compiled loops. Importing this module imports numba.

A loop that knows its next random subscripts can have their cache misses overlap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from herds.program.columns import Array


def _typed(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        items = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(items, [args[1]]), cgutils.voidptr_t)
        options = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # To read, into all caches, data.
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        instruction = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(instruction, [address, *options])

    return types.void(array, types.uint64), emit


prefetch: Callable[[Array, Any], None] = extending.intrinsic(_typed)
"""`prefetch(array, i)` starts to load item `i` of a contiguous array. Any `i` is harmless."""
