"""The calls that wait for the journal to become durable."""

from __future__ import annotations

from functools import partial

from herds_proto.errors import Fault, HerdsError
from herds_server.core.connection import Connection
from herds_server.core.gate import Gate


class Syncs:
    def __init__(self, gate: Gate) -> None:
        self.waiting: dict[tuple[Connection, int], int] = {}  # The tick at which each was asked.
        self._gate = gate
        self._ticks = 0

    def add(self, connection: Connection, call: int) -> None:
        self.waiting[connection, call] = self._ticks
        self._gate.once_durable.append(partial(self._answer, connection, call))
        self._gate.wants_sync = True

    def tick(self) -> None:
        self._ticks += 1

    def fail(self, error: HerdsError, *, after_ticks: int = 0) -> None:
        """End the calls that have waited that long."""
        for (connection, call), asked in list(self.waiting.items()):
            if self._ticks - asked >= after_ticks:
                del self.waiting[connection, call]
                connection.fail(call, Fault.of(error))

    def _answer(self, connection: Connection, call: int) -> None:
        if self.waiting.pop((connection, call), None) is not None:
            connection.answer(call)
