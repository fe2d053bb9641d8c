"""The loop of `herds.indexed` as a CUDA kernel, with one thread for each index."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numba

from herds.device import Loop

cuda = importlib.import_module("numba.cuda")  # numba-cuda's, which numba's stubs do not describe.

_BLOCK_THREADS = 256


def compile_grid(body: Callable[..., None], arguments: Any) -> Loop:
    element = cuda.jit(device=True)(body)

    def thread(count: int, arguments: tuple[Any, ...]) -> None:
        i = cuda.grid(1)
        if i < count:
            element(i, *arguments)

    # With a signature the inputs are read-only, whatever the arrays say of themselves.
    kernel = cuda.jit((numba.int64, arguments))(thread)
    return lambda count, values: kernel.forall(count, _BLOCK_THREADS)(count, values)
