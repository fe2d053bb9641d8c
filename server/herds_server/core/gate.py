"""Output commit: nothing leaves a node before the journal holds all that it could depend on."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from herds_proto.values import Codec, Large
from herds_server.core.records import Record, Results

Action: TypeAlias = Callable[[], None]


class Journal(Protocol):
    """Positions only grow, and `durable <= committed <= written`."""

    def append(self, payload: bytes, attached: Sequence[Large] = ()) -> int: ...

    def sync(self) -> None:
        """Ask for all that is written to become durable soon."""

    @property
    def epoch(self) -> int: ...
    @property
    def written(self) -> int: ...
    @property
    def committed(self) -> int: ...
    @property
    def durable(self) -> int: ...
    @property
    def full(self) -> bool: ...
    @property
    def journal_bytes(self) -> int: ...
    @property
    def copy_state(self) -> str: ...
    @property
    def copy_down_s(self) -> float: ...


class Gate:
    """Gathers one turn's records, and holds back its actions until those are safe."""

    def __init__(self, journal: Journal, codec: Codec) -> None:
        self.records: list[Record] = []
        self.once_committed: list[Action] = []
        self.once_durable: list[Action] = []
        self.wants_sync = False
        self._journal, self._codec = journal, codec
        self._uncommitted: deque[tuple[int, list[Action]]] = deque()
        self._undurable: deque[tuple[int, list[Action]]] = deque()

    def encode(self, records: list[Record]) -> tuple[bytes, list[Large]]:
        """A journal payload, and the files in it that no recipe could make again."""
        payload, files = self._codec.encode(records)
        if files:
            files = self._codec.encode([r for r in records if type(r) is not Results])[1]
        return payload, files

    def turn(self) -> None:
        journal = self._journal
        # An action may lead to more records and actions.
        while True:
            if self.records:
                journal.append(*self.encode(self.records))
                self.records.clear()
            if self.once_committed:
                self._uncommitted.append((journal.written, self.once_committed))
                self.once_committed = []
            if self.once_durable:
                self._undurable.append((journal.written, self.once_durable))
                self.once_durable = []
            if self.wants_sync:
                self.wants_sync = False
                journal.sync()
            if self._uncommitted:
                _release(self._uncommitted, journal.committed)
            if self._undurable:
                _release(self._undurable, journal.durable)
            if not (self.records or self.once_committed or self.once_durable):
                return


def _release(held: deque[tuple[int, list[Action]]], position: int) -> None:
    while held and held[0][0] <= position:
        for action in held.popleft()[1]:
            action()
