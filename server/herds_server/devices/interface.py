"""All that HERDS asks of a chip with memory of its own. `cuda.py` is the model to follow.

`herds-node --device package.module:Class` calls `Class(seat)`, in the node's own process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from herds.device import Device

DeviceArray: TypeAlias = Any  # An `xp.ndarray`.
Pinned: TypeAlias = NDArray[np.uint8]


class Seat(NamedTuple):
    """A node's place among those that share its host's devices."""

    local_rank: int = 0
    nodes_on_host: int = 1


class Event(Protocol):
    def synchronize(self) -> None:
        """Wait for all that its stream held when it was recorded."""


class Stream(Protocol):
    """A queue of work. The host does not wait for it, and streams do not wait for each other."""

    def use(self) -> object:
        """Queue this thread's array operations here."""

    def wait_event(self, event: Any) -> None:
        """Hold back later work until the event has happened."""


class Accelerator(Device, Protocol):
    capacity_bytes: int  # This node's share of the memory.
    main: Stream  # Where kernels run. Freed memory is handed out again in this stream's order.

    def activate(self) -> None:
        """Make this the calling thread's device."""

    def when_full(self, make_room: Callable[[int], bool]) -> None:
        """Have an allocation of so many bytes that fails call this, and try again if it is true."""

    def new_stream(self) -> Stream: ...

    def record(self, stream: Any) -> Event: ...

    def fork(self) -> bool:
        """Hold back later work on every stream, whoever makes it, until `main` has caught up.

        The host does not wait. False if that cannot be done, and the host will.
        """

    def join(self) -> bool:
        """Hold back later work on `main` until every stream has caught up. False as for `fork`."""

    def owns(self, array: DeviceArray) -> bool:
        """Whether no other object leads to this array's memory."""

    def pin(self, nbytes: int) -> Pinned:
        """Host memory that the device can copy to and from by itself."""

    def copy_in(self, array: DeviceArray, offset: int, source: Pinned, stream: Any) -> None:
        """Queue a copy into a contiguous array, `offset` bytes from its start."""

    def copy_out(self, array: DeviceArray, offset: int, target: Pinned, stream: Any) -> None: ...

    def synchronize(self) -> None:
        """Wait for every stream. If this raises, the device is of no more use to this process."""
