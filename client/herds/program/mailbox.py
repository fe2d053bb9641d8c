"""What collectives and conveyors need from the node that runs a program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class Letter(NamedTuple):
    source: int
    header: Any  # As it was sent, but with lists for tuples.
    buffers: Sequence[memoryview]  # Read-only, and not aligned.


class Mailbox(Protocol):
    """Messages between the ranks of one run: reliable, and in order from each sender.

    There is no flow control at this level, so senders bound what they have in flight. Once the
    run is aborted, because a rank failed or a node was lost, every call raises.
    """

    pe: int
    npes: int

    def send(self, pe: int, header: Any, buffers: Sequence[memoryview] = ()) -> None:
        """Copy a letter to another rank, without blocking.

        `header` is a small MessagePack value. `buffers` are contiguous and hold at most
        `LETTER_BYTES_MAX` together.
        """

    def receive(self, *, block: bool) -> Letter | None:
        """The next letter; `None` only if there is none and `block` is false."""

    def publish(self) -> None:
        """Wait until the keys that this rank has defined are visible to every other rank."""


LETTER_BYTES_MAX = 1 << 20
