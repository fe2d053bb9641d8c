"""What a kernel runs on, and the one such thing that every node has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

Loop: TypeAlias = Callable[[int, tuple[Any, ...]], None]
"""Given a count and arguments, calls a body with each index below the count, and the arguments."""

_OPTIONS: dict[str, Any] = {
    "boundscheck": True,  # A bad index must not take the node down.
    "error_model": "numpy",  # Dividing by zero gives what it does on a GPU.
    "nogil": True,
    # No allocation, as on a GPU. Counting references to the arrays would take 14 times as long.
    "_nrt": False,
}


class Device(Protocol):
    """One with memory of its own is a `herds_server.devices.interface.Accelerator`."""

    name: str
    xp: Any  # The module, much like NumPy, whose arrays it works on.

    def compile(self, body: Callable[..., None], arguments: Any) -> Loop:
        """The loop of `herds.indexed`, for the numba type of a tuple of arguments."""


class Cpu:
    name = "cpu"
    xp: Any = np

    def compile(self, body: Callable[..., None], arguments: Any) -> Loop:
        import numba

        element = numba.njit(forceinline=True, **_OPTIONS)(body)

        def loop(count: int, arguments: tuple[Any, ...]) -> None:
            for i in range(count):
                element(i, *arguments)

        compiled: Loop = numba.njit((numba.int64, arguments), **_OPTIONS)(loop)
        return compiled


CPU = Cpu()
