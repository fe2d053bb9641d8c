"""A bounded cache whose entries, guards, decide for themselves whether they still apply."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

# Gives its result while all is as it was; False if mutable data has changed; otherwise None.
Guard = Callable[[Any], Any]


class Guards:
    """Guards filed under hints, bounded in number and in the bytes that they keep alive."""

    _PER_HINT_MAX = 8
    _HINTS_MAX = 4096
    _BYTES_MAX = 256 << 20  # Besides the newest entry, which may be of any size.

    def __init__(self) -> None:
        self.by_hint: dict[int, tuple[Guard, ...]] = {}  # Safe to read without the lock.
        self._sizes: dict[Guard, int] = {}
        self._bytes = 0
        self._lock = threading.RLock()

    def find(self, hint: int, obj: object) -> Any:
        """Give the result of a guard that `obj` passes, or None."""
        for guard in self.by_hint.get(hint, ()):
            if found := guard(obj):
                return found
            if found is False:  # Data seldom changes back, and hashing it again is dear.
                with self._lock:
                    self._file(hint, [g for g in self.by_hint.get(hint, ()) if g is not guard])
        return None

    def add(self, hint: int, guard: Guard, size_bytes: int) -> None:
        with self._lock:
            while self._bytes > self._BYTES_MAX or len(self.by_hint) >= self._HINTS_MAX:
                self._file(next(iter(self.by_hint)), [])
            self._sizes[guard] = size_bytes
            self._bytes += size_bytes
            self._file(hint, [guard, *self.by_hint.get(hint, ())][: self._PER_HINT_MAX])

    def _file(self, hint: int, guards: list[Guard]) -> None:
        for guard in self.by_hint.pop(hint, ()):
            if guard not in guards:
                self._bytes -= self._sizes.pop(guard)
        if guards:
            self.by_hint[hint] = tuple(guards)
