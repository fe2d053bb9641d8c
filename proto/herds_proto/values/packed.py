"""A frozen value that is small enough to live in memory and travel inside a message."""

from __future__ import annotations

from collections.abc import Callable

HOOK_BYTES_MIN = 512  # Below this, keeping track of a value costs about as much as the value.


class Packed:
    """Immutable bytes in the format of `layout`, equal and hashable by content."""

    __slots__ = ("__weakref__", "_source", "nbytes", "used")

    def __init__(self, data: bytes) -> None:
        self._source: bytes | Callable[[], bytes] = data
        self.nbytes = len(data)
        self.used = True  # Set by each read, cleared by whoever looks for cold values.

    def read(self) -> bytes:
        self.used = True
        source = self._source
        return source if isinstance(source, bytes) else source()

    def evict(self, read_back: Callable[[], bytes]) -> None:
        """Let go of the bytes; `read_back` supplies them from now on."""
        self._source = read_back

    def __eq__(self, other: object) -> bool:
        return type(other) is Packed and self.nbytes == other.nbytes and self.read() == other.read()

    def __hash__(self) -> int:
        return hash(self.read())

    def __repr__(self) -> str:
        return f"<Packed, {self.nbytes} bytes>"


PackedHook = Callable[[Packed], None]
"""Told of each new `Packed` of `HOOK_BYTES_MIN` or more, on the thread that made it."""
