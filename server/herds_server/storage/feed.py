"""The owner's side of the second copy: what to send next, and how far the holder has got.

It queues nothing. The bytes to send are read back from the journal, so a slow or absent holder
costs no memory.
"""

from __future__ import annotations

from herds_proto.errors import ConfigError, HerdsError, VersionMismatch
from herds_proto.v1 import copies_pb2 as pb
from herds_server.storage.journal import Journal
from herds_server.storage.log import CHUNK_BYTES, Log
from herds_server.storage.recovery import hello

STALL_S = 5.0  # A holder that owes us an answer for this long counts as unreachable.

_FATAL: dict[int, type[HerdsError]] = {
    pb.Refusal.REASON_TAKEN: ConfigError,
    pb.Refusal.REASON_FENCED: ConfigError,
    pb.Refusal.REASON_MISCONFIGURED: ConfigError,
    pb.Refusal.REASON_VERSION: VersionMismatch,
}


def raise_if_final(refusal: pb.Refusal) -> None:
    if refusal.reason in _FATAL:
        raise _FATAL[refusal.reason](refusal.message)


class Feed:
    def __init__(self, journal: Journal, process: bytes) -> None:
        self._journal = journal
        self._process = process
        self.written = 0  # As the holder has acknowledged, in this session.
        self.synced = 0
        self.wanted: dict[str, int] = {}  # Files to send, and then to report as `supplied`.
        self.in_step = True  # Whether a commit waits for the holder.
        self._sync_through = 0
        self._target = 0  # Once the holder has this, it is in step again.
        self._down = False
        self._full = False
        self._refused = False
        self._quiet_s = 0.0
        self._holding: pb.Holding | None = None  # The greeting of the session, if one is open.
        self._replies: list[pb.FromOwner] = []
        self._edition = self._sent = self._sync_sent = 0

    @property
    def available(self) -> bool:
        """Whether the copy is current, or on its way there."""
        return not (self._down or self._refused or self._quiet_s >= STALL_S)

    @property
    def state(self) -> str:
        if self._full:
            return "full"
        if not self.available:
            return "unreachable"
        return "current" if self.in_step and self.written else "catching up"

    def connect(self) -> pb.FromOwner:
        return hello(self._journal, self._process, starting=False)

    def disconnect(self) -> None:
        # After a broken session, commits wait for one more attempt: we may have been replaced.
        if self._holding is None:
            self._down = True
            self._full = False
            self._fall_behind()
        self._holding, self._replies, self.wanted = None, [], {}
        self.written = self.synced = self._edition = self._sent = self._sync_sent = 0

    def receive(self, message: pb.FromHolder) -> None:
        """Raises if this process must stop."""
        if not self._full:
            self._quiet_s = 0.0
        match message.WhichOneof("kind"):
            case "ack":
                self._acknowledged(message.ack)
            case "holding":
                self._holding, self._down = message.holding, False
                self._fall_behind()
            case "want":
                self.wanted = dict(message.want.files)
            case "probe":
                self._replies.append(pb.FromOwner(alive=message.probe))
            case "refusal":
                if message.refusal.reason == pb.Refusal.REASON_FENCED:
                    raise_if_final(message.refusal)
                self._full = message.refusal.reason == pb.Refusal.REASON_FULL
                self._refused = True
                self._fall_behind()

    def supplied(self, sent: dict[str, int], gone: list[str]) -> None:
        """Each of the `wanted` files has been `sent`, is `gone`, or found no room."""
        self.wanted = {}
        self._replies.append(pb.FromOwner(supplied=pb.Supplied(sent=sent, gone=gone)))

    def request_sync(self, position: int) -> None:
        self._sync_through = position

    def next_message(self) -> pb.FromOwner | None:
        log = self._journal.log
        if self._holding is None or log is None:
            return None
        if self._replies:
            return self._replies.pop(0)
        if log.edition != self._edition:
            return self._begin(log, self._holding)
        if self._sent == log.size and self._sync_sent == self._sync_through:
            return None
        data = log.file.read(self._sent, min(log.size - self._sent, CHUNK_BYTES))
        self._sent += len(data)
        self._sync_sent = self._sync_through
        return pb.FromOwner(extend=pb.Extend(data=data, sync_through=self._sync_through))

    def tick(self, elapsed_s: float) -> None:
        owed = self.written < self._journal.tip.position or self.synced < self._sync_through
        if owed and (self._full or not self.wanted):
            self._quiet_s += elapsed_s
            if self._quiet_s >= STALL_S:
                self._fall_behind()

    def _begin(self, log: Log, holding: pb.Holding) -> pb.FromOwner:
        resume = (
            not self._edition
            and not holding.damage
            and holding.edition == log.edition
            and log.ends_record(holding.size, holding.chain)
        )
        self._edition, self._sent = log.edition, holding.size if resume else 0
        return pb.FromOwner(begin=pb.Begin(resume=resume, size=log.size))

    def _acknowledged(self, ack: pb.Ack) -> None:
        if ack.written > self.written or ack.synced > self.synced:
            self._quiet_s, self._refused = 0.0, False
        self.written, self.synced, self._full = ack.written, ack.synced, ack.full
        if ack.full:
            self._fall_behind()
        elif ack.written >= self._target and ack.written:
            self.in_step = True

    def _fall_behind(self) -> None:
        self.in_step, self._target = False, self._journal.tip.position
