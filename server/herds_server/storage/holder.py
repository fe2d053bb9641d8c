"""The holder of the previous rank's copy, which also decides which process owns that rank."""

from __future__ import annotations

from dataclasses import dataclass, field

from herds_proto.errors import OutOfSpace
from herds_proto.v1 import copies_pb2 as pb
from herds_server.storage.disk import Intern
from herds_server.storage.journal import Journal, Sync
from herds_server.storage.log import CHUNK_BYTES, FORMAT, Flaw, Log

GRACE_S = 2.0  # How long an owner has to reconnect before a stranger may take its rank.


@dataclass(eq=False)
class Session:
    """One stream from a process that owns the rank, or claims it."""

    process: bytes = b""
    starting: bool = False
    closed: bool = False  # Send what `next_message` still gives, then end the stream.
    outbox: list[pb.FromHolder] = field(default_factory=list)
    greeted: bool = False
    outlived: set[bytes] = field(default_factory=set)  # Rivals whose probe it has answered.
    downloaded: int | None = None

    target: Log | None = None  # Where its bytes go: the copy, or a draft of a new one.
    received: int = 0
    complete_at: int = 0  # The size at which a draft may replace the copy.
    missing: set[str] = field(default_factory=set)  # Files that records already taken lack.
    asked: dict[str, int] = field(default_factory=dict)
    asked_at: int | None = None  # The offset of the record that waits for those files.
    gone: set[str] = field(default_factory=set)
    starved: bool = False  # Some file found no room.

    written: int = 0
    synced: int = 0
    syncing: int = 0
    sync_through: int = 0
    ack_due: bool = False


class Holder:
    def __init__(self, journal: Journal, intern: Intern) -> None:
        self.journal = journal
        self.owner: Session | None = None
        self._intern = intern
        self._last_process = b""
        self._vacant_s = 0.0
        self._sync_due = False
        held = journal.log.files if journal.log else {}
        self.held = {digest: intern(digest, nbytes) for digest, nbytes in held.items()}
        journal.needs_sync(list(self.held.values()))
        # A file is let go only once the record that released it has been synced.
        self._released: set[str] = set()
        self._releasing: set[str] = set()

    @property
    def wants_sync(self) -> bool:
        journal, owner = self.journal, self.owner
        if self._sync_due or owner is None:
            return self._sync_due
        if journal.draft_ready or journal.promised > journal.mark.promised:
            return True
        return owner.synced < min(owner.written, owner.sync_through)

    def receive(self, session: Session, message: pb.FromOwner) -> None:
        kind = message.WhichOneof("kind")
        try:
            if kind == "hello" and not session.closed:
                self._greet(session, message.hello)
            elif session is not self.owner:
                return
            elif kind == "extend":
                self._extend(session, message.extend)
            elif kind == "begin":
                self._begin(session, message.begin)
            elif kind == "supplied":
                self._supplied(session, set(message.supplied.gone))
            elif kind == "download":
                session.downloaded = 0
            elif kind == "alive":
                session.outlived.add(message.alive.rival)
        except OutOfSpace as error:
            self._refuse(session, pb.Refusal.REASON_FULL, str(error))
        except Flaw as flaw:
            offset = session.target.size if session.target else 0
            why = f"the journal of rank {self.journal.rank} is damaged at offset {offset}: {flaw}"
            self._refuse(session, pb.Refusal.REASON_CORRUPT, why)

    def next_message(self, session: Session) -> pb.FromHolder | None:
        journal = self.journal
        if session is self.owner and not session.greeted:
            if journal.mark.promised < journal.promised:
                return None
            session.greeted = True
            return pb.FromHolder(holding=self._holding())
        if session.outbox:
            return session.outbox.pop(0)
        if session.closed:
            return None
        if session.ack_due:
            session.ack_due = False
            full = session.starved or not journal.ballast.held
            ack = pb.Ack(written=session.written, synced=session.synced, full=full)
            return pb.FromHolder(ack=ack)
        log, offset = journal.log, session.downloaded
        if log is not None and offset is not None and offset < log.size:
            nbytes = min(log.size - offset, CHUNK_BYTES)
            session.downloaded = offset + nbytes
            # If the file has shrunk behind our back, the owner finds the damage.
            return pb.FromHolder(chunk=log.file.read(offset, nbytes).ljust(nbytes, b"\0"))
        return None

    def disconnect(self, session: Session) -> None:
        session.closed = True
        if session is self.owner:
            self.owner, self._vacant_s = None, 0.0
            self._abandon(session)

    def tick(self, elapsed_s: float) -> None:
        journal, owner = self.journal, self.owner
        self._vacant_s += elapsed_s
        self._sync_due = journal.has_mark and (journal.dirty or bool(self._released))
        if not journal.ballast.held:
            journal.ballast.restore()
            if owner is not None and owner.target is not None:
                owner.ack_due |= journal.ballast.held
        if owner is not None and owner.missing and not owner.asked:
            self._ask(owner, {digest: self.held[digest].nbytes for digest in owner.missing}, None)

    def begin_sync(self) -> Sync:
        self._sync_due = False
        self._releasing, self._released = self._released, set()
        if self.owner is not None:
            self.owner.syncing = self.owner.written
        return self.journal.begin_sync()

    def end_sync(self, sync: Sync) -> None:
        journal, owner = self.journal, self.owner
        if journal.end_sync(sync):
            self._released.update(self.held)
            journal.promote()
        in_use = [log.files for log in (journal.log, journal.draft) if log is not None]
        if owner is not None:
            in_use.append(owner.asked)
            owner.synced = owner.syncing
            self._report(owner)
        for digest in self._releasing - self._released:
            if not any(digest in files for files in in_use):
                self.held.pop(digest, None)

    def attach(self, files: dict[str, int]) -> bool:
        """Take a record only once its files are here, or the owner has done what it can."""
        session = self.owner
        assert session is not None and session.target is not None
        attachments = [self._intern(digest, nbytes) for digest, nbytes in files.items()]
        self.held.update(zip(files, attachments, strict=True))
        absent = {file.digest: file.nbytes for file in attachments if not file.present}
        if absent and session.asked_at != session.target.size:
            self._released.update(files)  # In case the record is never taken.
            self._ask(session, files, session.target.size)
            return False
        session.missing.update(absent.keys() - session.gone)
        self.journal.needs_sync(attachments)
        return True

    def release(self, digests: list[str]) -> None:
        assert self.owner is not None
        self._released.update(digests)
        self.owner.missing.difference_update(digests)

    def _greet(self, session: Session, hello: pb.Hello) -> None:
        journal, owner = self.journal, self.owner
        session.process, session.starting = hello.process, hello.starting
        if refusal := self._objection(hello):
            self._refuse(session, *refusal)
            return
        journal.ensure_mark()
        if owner is not None:
            self._refuse(owner, pb.Refusal.REASON_WAIT, "a newer session has taken over")
        self.owner, self._last_process = session, hello.process
        journal.promised = max(journal.promised, hello.epoch) + hello.starting

    def _objection(self, hello: pb.Hello) -> tuple[pb.Refusal.Reason.ValueType, str] | None:
        journal, owner, rank = self.journal, self.owner, hello.rank
        if hello.format != FORMAT:
            return pb.Refusal.REASON_VERSION, (
                f"rank {rank} writes journal format {hello.format}, and the next rank reads "
                f"format {FORMAT}; run one release of HERDS on all nodes"
            )
        if (rank, hello.npes) != (journal.rank, journal.npes):
            return pb.Refusal.REASON_MISCONFIGURED, (
                f"the node after rank {rank} of {hello.npes} holds the copy of rank "
                f"{journal.rank} of {journal.npes}; give every node the same peers file"
            )
        if not hello.starting:
            # Two processes can have one epoch only if we have lost our disk between them.
            if self._last_process:
                stranger = hello.process != self._last_process
            else:
                stranger = journal.lineage not in (b"", hello.lineage)
            if hello.epoch < journal.promised or (hello.epoch == journal.promised and stranger):
                return pb.Refusal.REASON_FENCED, (
                    f"another process has taken over rank {rank}, with epoch {journal.promised}, "
                    f"while this one, with epoch {hello.epoch}, was out of reach"
                )
        elif owner is not None and owner.process != hello.process:
            if hello.process in owner.outlived:
                return pb.Refusal.REASON_TAKEN, (
                    f"rank {rank} is already running in another process; "
                    "stop that one first, or check --rank"
                )
            probe = pb.FromHolder(probe=pb.Probe(rival=hello.process))
            if not owner.starting and probe not in owner.outbox:
                owner.outbox.append(probe)
            return pb.Refusal.REASON_WAIT, f"asking whether the last owner of rank {rank} lives"
        elif hello.epoch < journal.promised and hello.process != self._last_process:
            # Not the last owner's directory, whose lock would have proved that owner dead.
            why = f"the last owner of rank {rank} may yet reconnect"
            return (pb.Refusal.REASON_WAIT, why) if self._vacant_s < GRACE_S else None
        return None

    def _holding(self) -> pb.Holding:
        journal, log = self.journal, self.journal.log
        return pb.Holding(
            epoch=journal.promised,
            lineage=journal.lineage,
            edition=log.edition if log else 0,
            size=log.size if log else 0,
            chain=log.chain if log else 0,
            tip=pb.Point(**journal.tip._asdict()),
            mark=pb.Point(**journal.mark.synced._asdict()),
            damage=journal.damage,
            path=str(journal.disk.path),
        )

    def _begin(self, session: Session, begin: pb.Begin) -> None:
        self._abandon(session)
        session.missing, session.asked_at, session.complete_at = set(), None, begin.size
        log = self.journal.log
        if begin.resume and log is not None:
            self.journal.cut_tail()
            session.target, session.received = log, log.size
            session.missing = {digest for digest in log.files if not self.held[digest].present}
            if session.missing:
                self._ask(session, {digest: log.files[digest] for digest in session.missing}, None)
        else:
            session.target, session.received = self.journal.start_draft(), 0
        self._report(session)

    def _extend(self, session: Session, extend: pb.Extend) -> None:
        assert session.target is not None
        session.sync_through = extend.sync_through
        if data := extend.data:
            self.journal.ballast.cover(session.target.file.write, session.received, data)
            session.received += len(data)
            self._take_records(session)

    def _ask(self, session: Session, files: dict[str, int], offset: int | None) -> None:
        session.asked, session.asked_at = files, offset
        absent = {digest: size for digest, size in files.items() if not self.held[digest].present}
        session.outbox.append(pb.FromHolder(want=pb.Want(files=absent)))

    def _supplied(self, session: Session, gone: set[str]) -> None:
        asked, session.asked, session.gone = session.asked, {}, gone
        arrived = [self.held[digest] for digest in asked if self.held[digest].present]
        self.journal.needs_sync(arrived)
        self._released.update(asked)
        session.missing -= gone | {file.digest for file in arrived}
        self._take_records(session)
        session.starved = bool(session.missing)

    def _take_records(self, session: Session) -> None:
        assert session.target is not None
        if not session.asked:
            session.target.scan(self)
        self._report(session)

    def _report(self, session: Session) -> None:
        if (target := session.target) is None:
            return
        session.ack_due = True
        if session.missing:
            return
        session.starved = False
        if target is self.journal.log:
            session.written = target.tip.position
        elif target.size >= session.complete_at:
            self.journal.draft_ready = True

    def _abandon(self, session: Session) -> None:
        """Forget the bytes that have not become records of the copy."""
        self._released.update(session.asked)
        if self.journal.draft is not None:
            self._released.update(self.journal.draft.files)
            self.journal.drop_draft()
        elif session.target is not None:
            self.journal.cut_tail()
        session.target = None

    def _refuse(self, session: Session, reason: pb.Refusal.Reason.ValueType, message: str) -> None:
        self.disconnect(session)
        session.outbox = [pb.FromHolder(refusal=pb.Refusal(reason=reason, message=message))]
