"""What a node remembers of each caller across streams and restarts, to apply its batches once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from herds_proto.errors import Fault
from herds_proto.ops import Refused
from herds_server.core.gate import Gate
from herds_server.core.paging import weight
from herds_server.core.records import RECORD_BYTES, Gone, Mark, Record

# Callers that vanish without a goodbye are remembered up to this many.
_ABSENT_MAX = 10_000


@dataclass(eq=False)
class Sender:
    id: bytes
    applied: int = 0
    committed: int = 0
    durable: int = 0
    refusals: list[Refused] = field(default_factory=list)
    uploads: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))  # Old, new.
    uploads_changed: bool = False
    leases: tuple[str, ...] = ()
    absent_ticks: int = 0
    wake: Callable[[], None] | None = None  # Of its open stream.


class Senders:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._senders: dict[bytes, Sender] = {}

    def get(self, sender_id: bytes) -> Sender:
        # Moving it to the end keeps the table ordered by last visit.
        sender = self._senders[sender_id] = self._senders.pop(sender_id, Sender(sender_id))
        if len(self._senders) > _ABSENT_MAX:
            absent = next((s for s in self._senders.values() if not (s.wake or s.leases)), sender)
            if absent is not sender:
                self.forget(absent)
        return sender

    def advance(self, sender: Sender, sequence: int, refusal: Fault | None) -> int:
        """Note that a batch has been applied. Returns about how many bytes the note takes."""
        nbytes = RECORD_BYTES
        sender.applied = sequence
        if refusal:
            sender.refusals.append(Refused(sequence, refusal))
        if self._senders.get(sender.id) is sender:
            uploads = _copy(sender.uploads) if sender.uploads_changed else None
            sender.uploads_changed = False
            self._gate.records.append(_mark(sender, uploads))
            if uploads or sender.refusals:
                nbytes += weight((uploads, sender.refusals))
        self._acknowledge(sender)
        return nbytes

    def forget(self, sender: Sender) -> None:
        if self._senders.pop(sender.id, None) and sender.applied:
            self._gate.records.append(Gone(sender.id))

    def overdue_tenants(self, patience_ticks: float) -> list[Sender]:
        """At each tick: those who hold a lease, and have had no stream for too long."""
        tenants = [sender for sender in self._senders.values() if sender.leases]
        for sender in tenants:
            sender.absent_ticks = 0 if sender.wake else sender.absent_ticks + 1
        return [sender for sender in tenants if sender.absent_ticks > patience_ticks]

    def pinned_codes(self) -> set[int]:
        return {code for s in self._senders.values() for codes in s.uploads for code in codes}

    def snapshot(self) -> list[Record]:
        return [_mark(s, _copy(s.uploads)) for s in self._senders.values() if s.applied]

    def replay(self, record: Mark | Gone) -> None:
        if isinstance(record, Gone):
            self._senders.pop(record.sender, None)
            return
        sender = self._senders.setdefault(record.sender, Sender(record.sender))
        sender.applied, sender.refusals = record.sequence, record.refusals
        sender.uploads, sender.leases = record.uploads or sender.uploads, record.leases

    def resume(self) -> None:
        for sender in self._senders.values():
            self._acknowledge(sender)

    def _acknowledge(self, sender: Sender) -> None:
        sequence = sender.applied

        def committed() -> None:
            sender.committed = sequence
            if sender.wake:
                sender.wake()

        def durable() -> None:
            sender.durable = sequence
            if sender.wake:
                sender.wake()

        self._gate.once_committed.append(committed)
        self._gate.once_durable.append(durable)


def _mark(sender: Sender, uploads: tuple[list[int], list[int]] | None) -> Mark:
    return Mark(sender.id, sender.applied, sender.refusals.copy(), uploads, sender.leases)


def _copy(uploads: tuple[list[int], list[int]]) -> tuple[list[int], list[int]]:
    return uploads[0].copy(), uploads[1].copy()
