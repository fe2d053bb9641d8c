"""What the ranks of a program do together."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from herds.program import bulk, collectives
from herds.program.columns import Array
from herds.program.conveyor import Conveyor
from herds.program.mailbox import Mailbox
from herds.program.traffic import Traffic
from herds_proto.errors import ProgramError

T = TypeVar("T")


class Team:
    """One rank's end of the collectives. Every rank makes the same calls in the same order.

    Keys that were defined before a collective are visible on every rank after it.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._traffic = Traffic(mailbox)

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self._together(collectives.barrier, "barrier()")

    def broadcast(self, x: T, root: int = 0) -> T:
        """A copy of `root`'s `x`; that of the other ranks is ignored."""
        root, npes = operator.index(root), self._traffic.npes
        if not 0 <= root < npes:
            raise ValueError(f"root {root} is out of range: the PEs are 0 to {npes - 1}")
        return cast(T, self._together(collectives.broadcast, f"broadcast(root={root})", x, root))

    def allgather(self, x: T) -> list[T]:
        """Copies of every rank's `x`, by rank."""
        return self.agree("allgather()", x)

    def alltoall(self, parcels: Sequence[T]) -> list[T]:
        """Send `parcels[p]` to each rank p; return what each sent here. One's own is not copied."""
        if len(parcels) != (npes := self._traffic.npes):
            raise ValueError(f"alltoall needs a parcel for each of {npes} PEs, not {len(parcels)}")
        return self._together(collectives.alltoall, "alltoall()", parcels)

    def allreduce(self, x: T, op: str = "sum") -> T:
        """The sum, min or max of the ranks' numbers or arrays, taken in rank order."""
        value: Any = x
        combine = collectives.reduction(op, value)
        if op == "sum" and getattr(value, "dtype", None) == np.bool_:
            value = value.astype(np.int64)  # Count, as `np.sum` does.
        shape = getattr(value, "shape", ())
        call = f"allreduce(op={op!r}, shape={shape})" if shape else f"allreduce(op={op!r})"
        return cast(T, self._together(collectives.allreduce, call, value, combine))

    def conveyor(self, handler: Callable[..., object]) -> AbstractContextManager[Conveyor]:
        """Open a conveyor whose rows go to `handler(*columns)`, in batches that it may keep.

        The handler runs only inside a push or an exit, never re-entrantly, and may push. Entry
        and exit are collective, and the exit waits until nothing is in flight.
        """
        if not callable(handler):
            raise TypeError(f"the handler must be callable, not {type(handler).__name__}")
        return Conveyor(self._traffic, handler).opened()

    def exchange(self, pes: ArrayLike, *columns: ArrayLike) -> tuple[Array, ...]:
        """Send row i to PE `pes[i]`; return the rows sent here, by sender and then position."""
        return tuple(bulk.exchange(self._traffic, pes, columns))

    def gather(self, local: ArrayLike, indices: ArrayLike) -> Array:
        """`whole[indices]`, where `whole[g]` is `local[g // npes]` on PE `g % npes`."""
        return bulk.gather(self._traffic, local, indices)

    def scatter_add(self, local: Array, indices: ArrayLike, values: ArrayLike = 1) -> None:
        """`np.add.at(whole, indices, values)`, with `whole` dealt as for `gather`."""
        bulk.scatter_add(self._traffic, local, indices, values)

    def agree(self, name: str, x: T) -> list[T]:
        """An allgather that is called `name` if the ranks turn out to disagree."""
        return self._together(collectives.allgather, name, x)

    def finish(self) -> None:
        """End this rank's part; raises unless all ranks end here with nothing left undone."""
        self._traffic.check()
        if self._traffic.channels:
            raise ProgramError(f"rank {self._traffic.pe} returned with a conveyor still open")
        collectives.barrier(self._traffic, "the end of the program")

    def _together(self, collective: Callable[..., T], call: str, *args: Any) -> T:
        traffic = self._traffic
        with traffic.collective(call), traffic.paused():
            traffic.publish()
            return collective(traffic, call, *args)
