"""A journal's directory: the file, the mark that says how far it was synced, and a successor.

The mark is what tells a torn tail from damage. It moves only after an fsync, and nothing is called
durable before the mark has moved, so whatever is wrong short of it is damage.
"""

from __future__ import annotations

import contextlib
import struct
from dataclasses import dataclass
from typing import NamedTuple

from herds_proto.errors import ConfigError, VersionMismatch
from herds_server.storage.disk import BALLAST_BYTES, Attachment, Ballast, Disk, File
from herds_server.storage.log import Flaw, Log, Point, sealed, unsealed

JOURNAL, DRAFT, MARK = "journal", "journal.new", "mark"

_MARK = struct.Struct("<QQQQ16s")
_SLOT_BYTES = 4096  # Marks alternate between two slots, so that a torn write spares one.


class Mark(NamedTuple):
    serial: int = 0
    synced: Point = Point()
    promised: int = 0  # The highest epoch that this directory has seen granted.
    lineage: bytes = b""

    def store(self, file: File) -> None:
        content = _MARK.pack(self.serial, *self.synced, self.promised, self.lineage)
        file.write(self.serial % 2 * _SLOT_BYTES, sealed(content))

    @classmethod
    def load(cls, file: File) -> Mark | None:
        marks = []
        for offset in (0, _SLOT_BYTES):
            if content := unsealed(file.read(offset, _MARK.size + 8), _MARK):
                serial, epoch, position, promised, lineage = _MARK.unpack(content)
                lineage = lineage if any(lineage) else b""
                marks.append(cls(serial, Point(epoch, position), promised, lineage))
        return max(marks, default=None)


@dataclass
class Sync:
    """The blocking half of a group commit. `run` may be called on any thread."""

    attachments: list[Attachment]
    files: list[File | Disk]
    mark: Mark
    mark_file: File
    draft: Log | None
    scratch: bool

    def run(self) -> None:
        if self.scratch:
            self.mark.store(self.mark_file)
            return
        for attachment in self.attachments:
            if attachment.present:
                attachment.sync()
        for file in self.files:
            file.sync()
        self.mark.store(self.mark_file)
        self.mark_file.sync()


def require_identity(disk: Disk, rank: int, npes: int) -> None:
    """Refuse another rank's journal. Any other fault is for `Journal` to find."""
    if (file := disk.open(JOURNAL)) is None:
        return
    log = Log(file)
    with contextlib.suppress(Flaw, VersionMismatch):
        log.read_header()
    if log.header is not None and log.header[:2] != (rank, npes):
        raise ConfigError(
            f"{disk.path / JOURNAL} belongs to rank {log.header.rank} of {log.header.npes} nodes, "
            f"not to rank {rank} of {npes}; check the peers file and the data directory"
        )


class Journal:
    """The owner's journal, or a holder's copy of it. One `Sync` may be under way at a time."""

    def __init__(
        self, disk: Disk, rank: int, npes: int, *, scratch: bool, ballast_bytes: int = BALLAST_BYTES
    ) -> None:
        """Read and check all of it. Nothing in it is changed."""
        self.disk, self.rank, self.npes, self.scratch = disk, rank, npes, scratch
        self.draft: Log | None = None
        self.draft_ready = False  # The next sync makes the draft fit to be promoted.
        self.unsynced: list[Attachment] = []
        self.synced = Point()  # By this process; the mark may be an earlier one's.
        self._names_dirty = True

        self._mark_file = disk.open(MARK)
        mark = Mark.load(self._mark_file) if self._mark_file else None
        self.mark = mark or Mark()
        file = disk.open(JOURNAL)
        self.log = Log(file) if file else None
        # Scratch data meets no power cut, and without a mark we cannot tell what one excuses.
        self.damage = self._check(strict=self._mark_file is not None and (scratch or not mark))
        self.promised = max(self.mark.promised, self.tip.epoch)

        disk.remove(DRAFT)
        self.ballast = Ballast(disk, ballast_bytes)
        if self._mark_file is not None and not scratch:
            self._mark_file.sync()  # Or both slots could be in flight at once.

    @property
    def tip(self) -> Point:
        return self.log.tip if self.log else Point()

    @property
    def lineage(self) -> bytes:
        return self.log.header.lineage if self.log and self.log.header else self.mark.lineage

    @property
    def has_mark(self) -> bool:
        return self._mark_file is not None and self._mark_file.size() >= 2 * _SLOT_BYTES

    @property
    def dirty(self) -> bool:
        if self.draft_ready or self.unsynced or self.promised > self.mark.promised:
            return True
        return self.log is not None and not self.damage and self.tip != self.synced

    def needs_sync(self, attachments: list[Attachment]) -> None:
        if not self.scratch:
            self.unsynced += attachments

    def ensure_mark(self) -> None:
        """Allocate the mark, so that no sync needs space. May raise OutOfSpace."""
        if not self.has_mark:
            file = self._mark_file = self._mark_file or self.ballast.cover(self.disk.create, MARK)
            size, self._names_dirty = file.size(), True
            self.ballast.cover(file.write, size, bytes(2 * _SLOT_BYTES - size))
            self.mark.store(file)

    def cut_tail(self) -> None:
        if self.log is not None:
            self.log.file.truncate(self.log.size)

    def start_draft(self) -> Log:
        self.drop_draft()
        self.draft = Log(self.ballast.cover(self.disk.create, DRAFT))
        return self.draft

    def drop_draft(self) -> None:
        if self.draft is not None:
            self.draft.file.truncate(0)  # A sync may keep it open, and we want the space now.
            self.disk.remove(DRAFT)
            self.draft, self.draft_ready = None, False

    def begin_sync(self) -> Sync:
        assert self._mark_file is not None
        mark = self.mark._replace(serial=self.mark.serial + 1, promised=self.promised)
        files: list[File | Disk] = []
        if self.log is not None and not self.damage:
            files.append(self.log.file)
            mark = mark._replace(synced=self.tip, lineage=self.lineage)
        if draft := self.draft if self.draft_ready else None:
            files.append(draft.file)
        if self._names_dirty:
            files.append(self.disk)
        attachments, self.unsynced, self._names_dirty = self.unsynced, [], False
        return Sync(attachments, files, mark, self._mark_file, draft, self.scratch)

    def end_sync(self, sync: Sync) -> bool:
        """Returns whether the draft may now be promoted."""
        self.mark = sync.mark
        if not self.damage:
            self.synced = sync.mark.synced
        return sync.draft is not None and sync.draft is self.draft

    def promote(self) -> None:
        """Make the draft the journal, between two syncs.

        Both files are synced at least as far as the mark, so a power cut may keep either.
        """
        self.disk.rename(DRAFT, JOURNAL)
        self.log, self.draft, self.draft_ready = self.draft, None, False
        self.damage, self.synced, self._names_dirty = "", Point(), True

    def sync_now(self, up_to: Point | None = None) -> None:
        """Block for a sync, and promote the draft if it is ready. The mark stops at `up_to`."""
        sync = self.begin_sync()
        if up_to is not None:
            sync.mark = sync.mark._replace(synced=min(sync.mark.synced, up_to))
        sync.run()
        if self.end_sync(sync):
            self.promote()

    def _check(self, *, strict: bool) -> str:
        path = self.disk.path / JOURNAL
        if (log := self.log) is None:
            return f"{path} is missing, from offset 0" if self.mark.lineage else ""
        flaw = ""
        try:
            log.scan()
        except Flaw as error:
            flaw = str(error)
        except VersionMismatch as error:
            raise VersionMismatch(f"cannot read {path}: {error}; upgrade HERDS") from None
        if self.mark.lineage not in (b"", self.lineage):
            return f"{path} is not the journal that its mark describes, from offset 0"
        if log.edition and log.tip >= self.mark.synced and not (flaw and strict):
            return ""
        return f"{path} is damaged at offset {log.size}: {flaw or 'it ends too soon'}"
