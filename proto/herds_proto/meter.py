"""This process's traffic, counted by the packet. A node reports it to whoever monitors it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from threading import get_ident


class Meter:
    def __init__(self) -> None:
        self.sent_bytes = 0
        self.received_bytes = 0
        self.batches = 0  # Of definitions, as received.
        self.definitions = 0
        self._waited_s = 0.0
        self._waiting_since: dict[int, float] = {}  # By thread.

    @property
    def credit_wait_s(self) -> float:
        """With the waits that are still going on."""
        starts = list(self._waiting_since.values())
        return self._waited_s + sum(time.monotonic() - start for start in starts)

    @contextlib.contextmanager
    def waiting_for_credit(self) -> Iterator[None]:
        if get_ident() in self._waiting_since:  # In a handler, which runs during another wait.
            yield
            return
        self._waiting_since[get_ident()] = time.monotonic()
        try:
            yield
        finally:
            waited_s = time.monotonic() - self._waiting_since.pop(get_ident())
            self._waited_s += waited_s


meter = Meter()
