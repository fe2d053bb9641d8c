"""The caller's end of a link, without I/O: what to send, what to keep and what to resend."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from herds_proto import ops
from herds_proto.errors import Fault
from herds_proto.values import Codec, Large

PROTOCOL = 3
OPERATION_BYTES_MAX = 48 << 20
PACKET_BYTES = 1 << 20  # gRPC is fastest with messages of about this size.

_BATCH_BYTES_MAX = 4 << 20
_CREDIT_BYTES = 8 << 20  # Sent or queued, but not yet applied.
_RETAINED_BYTES_MAX = 128 << 20  # Not yet durable.
_FILE_BYTES = 1 << 20  # What a file counts for at least, since it holds a descriptor.
_FILE_DISCOUNT = 8  # So files of 1 GiB in all may wait to become durable, perhaps in memory.
_UPLOADS_MAX = 256
_UPLOAD_BYTES_MAX = 64 << 20


class Batch(Struct, gc=False):
    sequence: int  # Zero for requests.
    operations: bytes
    files: Sequence[Large] = ()  # The node must have these before it gets the batch.
    sent_through: int = 0  # All bytes of definitions up to and including this batch.
    refused: bool = False


class Receipt(Struct, gc=False):
    applied: int
    durable: int
    replies: bytes
    pulls_answered: int = 0


class Window:
    """Definitions reach the node exactly once and in order; requests, at most once.

    Not thread-safe. `wake` is called whenever there is something new to send.
    """

    def __init__(self, codec: Codec, wake: Callable[[], None]) -> None:
        self.sequence = 0
        self.applied = 0
        self.durable = 0
        self.setbacks = 0  # How often `applied` has gone back.
        self.copyings = 0  # Stands still only while the node surely answers no peer's pull.
        self._pulls_answered: int | None = None
        self.uploaded: set[int] = set()
        self._uploaded_bytes = 0
        self._encode = codec.encode
        self._decode = codec.decoder(list[ops.Reply])
        self._wake = wake
        self._unsent: deque[Batch] = deque()
        self._retained: dict[int, Batch] = {}  # Taken but not yet durable, by sequence.
        self._defined_bytes = self._applied_bytes = self._durable_bytes = 0
        self._defined_before = 0  # The last batch is free, or a large one would cost a round trip.

    @property
    def has_credit(self) -> bool:
        return (
            self._defined_before - self._applied_bytes < _CREDIT_BYTES
            and self._defined_bytes - self._durable_bytes < _RETAINED_BYTES_MAX
        )

    @property
    def busy(self) -> bool:
        """Whether there is anything to send, or to resend on a new stream."""
        return bool(self._unsent or self._retained)

    @property
    def uploads_are_many(self) -> bool:
        return len(self.uploaded) >= _UPLOADS_MAX or self._uploaded_bytes >= _UPLOAD_BYTES_MAX

    def upload(self, upload: ops.Upload) -> None:
        if upload.code not in self.uploaded:
            self.define([upload])
            self.uploaded.add(upload.code)
            self._uploaded_bytes += getattr(upload.payload, "nbytes", 0)

    def forget_uploads(self) -> None:
        """Let the node free code that no recipe uses."""
        self.uploaded.clear()
        self._uploaded_bytes = 0
        self.define([ops.ForgetUploads()])

    def define(self, definitions: Sequence[ops.Definition]) -> None:
        operations, files = self._encode(definitions)
        if len(operations) > _BATCH_BYTES_MAX and len(definitions) > 1:
            self.define(definitions[: len(definitions) // 2])
            self.define(definitions[len(definitions) // 2 :])
            return
        defined_bytes = self._defined_bytes + len(operations)
        for file in files:
            defined_bytes += max(_FILE_BYTES, file.nbytes // _FILE_DISCOUNT)
        batch = Batch(self.sequence + 1, operations, files, defined_bytes)
        # No call comes between these lines, so Ctrl-C cannot part them.
        self._defined_before = self._defined_bytes
        self.sequence, self._defined_bytes = batch.sequence, defined_bytes
        self._unsent.append(batch)
        self._wake()

    def ask(self, *requests: ops.Request) -> None:
        self._unsent.append(Batch(0, *self._encode(requests)))
        self._wake()

    def take(self) -> list[Batch]:
        """The batches for the next packet."""
        batches: list[Batch] = []
        room = PACKET_BYTES
        while self._unsent and (not batches or len(self._unsent[0].operations) <= room):
            batch = self._unsent.popleft()
            if 0 < batch.sequence <= self.durable:  # The new stream's welcome made it needless.
                continue
            if batch.sequence:
                self._retained[batch.sequence] = batch
            batches.append(batch)
            room -= len(batch.operations)
        return batches

    def receive(self, receipt: Receipt) -> tuple[list[ops.Reply], list[Large]]:
        """The replies in a receipt, and the files that they mention."""
        replies, files = self._decode(receipt.replies) if receipt.replies else ([], [])
        if ops.Refused in map(type, replies):
            replies = [r for r in replies if type(r) is not ops.Refused or self._new(r)]
        if receipt.pulls_answered != self._pulls_answered:
            self._pulls_answered, self.copyings = receipt.pulls_answered, self.copyings + 1
        # A node that restarted can be ahead of what this stream has resent so far.
        for sequence in range(self.applied + 1, receipt.applied + 1):
            if batch := self._retained.get(sequence):
                self.applied, self._applied_bytes = sequence, batch.sent_through
        for sequence in range(self.durable + 1, receipt.durable + 1):
            if batch := self._retained.pop(sequence, None):
                self.durable, self._durable_bytes = sequence, batch.sent_through
        return replies, files

    def rewind(self) -> None:
        """The stream broke: queue again all that is not durable, and drop the requests."""
        taken = max(self._retained, default=self.durable)
        waiting = [batch for batch in self._unsent if batch.sequence > taken]
        self._unsent = deque([*self._retained.values(), *waiting])
        self._pulls_answered = None  # A node that restarts counts afresh.
        # After a power cut, the node may come back without what it had only applied.
        self.setbacks += self.applied > self.durable
        self.applied, self._applied_bytes = self.durable, self._durable_bytes

    def _new(self, refusal: ops.Refused) -> bool:
        batch = self._retained.get(refusal.sequence)
        if batch is None or batch.refused:
            return False
        batch.refused = True
        return True


class Caller(Protocol):
    """The owner of a window, as the stream that serves it sees it."""

    @property
    def wanted(self) -> bool:
        """Whether a broken stream should be opened again."""

    def take(self) -> tuple[list[Batch], int]:
        """The next batches, and the highest durable sequence that was heard."""

    def receive(self, receipt: Receipt) -> None: ...

    def broken(self) -> None:
        """An open stream ended."""

    def lost(self, fault: Fault) -> None:
        """The node refuses us or has been away too long: whoever waits for it must fail."""
