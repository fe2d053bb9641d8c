"""Remembers which kernel is running, so that one that keeps killing its node can be named.

The evaluator writes each key's address into a mapped file. That costs no system call, and the
kernel keeps the page when the process dies.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from pathlib import Path

import msgspec

from herds_proto.keys import Address, parse

STRIKES_MAX = 3

_MARKER_BYTES = 16 << 10  # More than the longest address.
_SUSPECTS_MAX = 32


class Running:
    def __init__(self, directory: Path) -> None:
        self._strikes_file = directory / "strikes"
        self.marker: mmap.mmap | bytearray = bytearray(_MARKER_BYTES)
        # On a full disk the node must still start, so that keys can be deleted.
        with contextlib.suppress(OSError), open(directory / "running", "a+b") as file:
            os.posix_fallocate(file.fileno(), 0, _MARKER_BYTES)
            self.marker = mmap.mmap(file.fileno(), _MARKER_BYTES)

    def culprit(self) -> Address | None:
        """At start-up: the key whose kernel has now been running at too many deaths."""
        suspect = self._marked()
        self.clear()
        if suspect is None:
            return None
        try:
            strikes = msgspec.msgpack.decode(self._strikes_file.read_bytes(), type=dict[bytes, int])
        except (OSError, msgspec.DecodeError):
            strikes = {}
        count = strikes.pop(suspect, 0) + 1
        if count < STRIKES_MAX:
            strikes[suspect] = count
        with contextlib.suppress(OSError):
            recent = dict(list(strikes.items())[-_SUSPECTS_MAX:])
            self._strikes_file.write_bytes(msgspec.msgpack.encode(recent))
        return suspect if count >= STRIKES_MAX else None

    def clear(self) -> None:
        self.marker[0] = 0

    def _marked(self) -> Address | None:
        if not self.marker[0]:
            return None
        # The end of a longer address may follow, but only one prefix is an address.
        content = bytes(self.marker[:])
        prefixes = (content[:length] for length in range(1, len(content)))
        return next((prefix for prefix in prefixes if parse(prefix).pe >= 0), None)
