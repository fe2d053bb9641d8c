"""A file's digest: XXH3-128 of its blocks' XXH3-128s, so that threads can share the work.

The digest of a file of one block is that block's.
"""

from __future__ import annotations

from collections import deque
from typing import TypeAlias

from xxhash import xxh3_128, xxh3_128_hexdigest

BLOCK_BYTES = 2 << 20  # A huge page.

Extent: TypeAlias = tuple[int, memoryview]  # An offset in a file, and what goes there.


def cut(offset: int, data: memoryview, size: int = BLOCK_BYTES) -> deque[Extent]:
    """The data that goes at `offset`, cut at the file's multiples of `size`."""
    first = size - offset % size
    rest = [(offset + at, data[at : at + size]) for at in range(first, len(data), size)]
    return deque([(offset, data[:first]), *rest] if data else ())


class Checksum:
    """Blocks may come in any order and on any threads, but each one's bytes in their order."""

    def __init__(self) -> None:
        self._begun: dict[int, xxh3_128] = {}
        self._ended: dict[int, bytes] = {}

    def add(self, offset: int, data: memoryview) -> None:
        for extent in cut(offset, data):
            self.add_within_block(extent)

    def add_within_block(self, extent: Extent) -> None:
        offset, data = extent
        block = offset // BLOCK_BYTES
        state = self._begun.pop(block, None) or xxh3_128()
        state.update(data)
        if (offset + len(data)) % BLOCK_BYTES:
            self._begun[block] = state
        else:
            self._ended[block] = state.digest()

    def digest(self) -> str:
        blocks = self._ended | {block: state.digest() for block, state in self._begun.items()}
        joined = b"".join(map(blocks.__getitem__, sorted(blocks)))
        return joined.hex() if len(blocks) == 1 else xxh3_128_hexdigest(joined)


def is_whole_digest(digest: str, content: memoryview) -> bool:
    """Whether `digest` is the plain XXH3-128, by which a stored file may also be named."""
    return len(content) > BLOCK_BYTES and xxh3_128_hexdigest(content) == digest
