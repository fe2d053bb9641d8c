"""The callers that wait to run a program. The first has the turn, until it withdraws its call."""

from __future__ import annotations

from functools import partial

from herds_proto import ops
from herds_server.core.connection import Connection


class Turns:
    def __init__(self) -> None:
        self._queue: list[tuple[Connection, int]] = []

    def join(self, connection: Connection, call: int) -> None:
        connection.calls[call] = partial(self._leave, connection, call)
        self._queue.append((connection, call))
        if len(self._queue) == 1:
            self._grant()

    def _leave(self, connection: Connection, call: int) -> None:
        had_turn = self._queue[0] == (connection, call)
        self._queue.remove((connection, call))
        if had_turn and self._queue:
            self._grant()

    def _grant(self) -> None:
        connection, call = self._queue[0]
        connection.reply(ops.Answer(call, 0, 0, []))  # The call stays open.
