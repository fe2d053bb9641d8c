"""Results that stay on the device that made them.

Such a value is never journalled or sent. Before one is handed out, an errand brings it to the host,
and that outcome takes its place like any other result. If the node dies first, its key is lazy.
"""

from __future__ import annotations

from typing import Any, Protocol

from herds_proto.values import Stored


class Keeper(Protocol):
    """A device's memory. These wait, so they are for the evaluator and not for the core."""

    def finish(self, resident: Resident) -> None: ...

    def download(self, resident: Resident) -> Stored: ...

    def equal(self, a: Resident, b: Resident) -> bool: ...


class Resident:
    __slots__ = ("__weakref__", "finished", "keeper", "nbytes", "shape", "stored")

    def __init__(self, keeper: Keeper, shape: tuple[int, ...], nbytes: int) -> None:
        self.keeper, self.shape, self.nbytes = keeper, shape, nbytes
        self.finished = False  # Whether the device is known to have computed it.
        self.stored: Stored = None  # Its form on the host, once it has one.


def residents_in(value: Any) -> list[Resident]:
    """The value itself, or those in a bundle of several outputs."""
    return [item for item in (value if type(value) is list else [value]) if type(item) is Resident]


def on_host(value: Any) -> Any:
    """The value, or bundle, with no part of it only on a device. For the evaluator."""
    if type(value) is list:
        return list(map(on_host, value))
    return value.keeper.download(value) if type(value) is Resident else value
