"""A starting node settles on one journal: its own, its holder's, or the two pieced together."""

from __future__ import annotations

import contextlib
import logging

from herds_proto.errors import ConfigError, HerdsError
from herds_proto.v1 import copies_pb2 as pb
from herds_server.storage.disk import Intern
from herds_server.storage.journal import JOURNAL, MARK, Journal
from herds_server.storage.log import (
    CHUNK_BYTES,
    FORMAT,
    Flaw,
    Header,
    Log,
    Point,
    base_record,
    epoch_record,
)

_logger = logging.getLogger(__name__)


def hello(journal: Journal, process: bytes, *, starting: bool) -> pb.FromOwner:
    return pb.FromOwner(
        hello=pb.Hello(
            format=FORMAT,
            rank=journal.rank,
            npes=journal.npes,
            process=process,
            epoch=journal.promised,
            starting=starting,
            lineage=journal.lineage,
        )
    )


class Recovery:
    """Feed `receive` with the copy while `downloading`, and call `settle`. Then get the attached
    files that can be had, and call `cut_incomplete` and `open_epoch`.

    All of it may block. Whatever is raised, no record has been lost.
    """

    def __init__(self, journal: Journal, holding: pb.Holding | None) -> None:
        """`holding` is the holder's answer to our hello; None if there is no second copy."""
        self._journal = journal
        self._holding = holding = holding or pb.Holding(epoch=journal.promised + 1)
        if journal.lineage and holding.lineage not in (b"", journal.lineage):
            raise ConfigError(
                f"{journal.disk.path} and its second copy, {holding.path} on the next rank, come "
                "from different clusters; move away the one that does not belong, and start again"
            )
        theirs = Point(holding.tip.epoch, holding.tip.position)
        their_mark = Point(holding.mark.epoch, holding.mark.position)
        self._needed = journal.mark.synced
        # Within one epoch, a sound journal has all that was acknowledged, whatever the copy had.
        if journal.damage or their_mark.epoch > journal.tip.epoch:
            self._needed = max(self._needed, their_mark)
        journal.drop_draft()  # Of an attempt that was cut short.
        self._remaining = 0
        self._draft: Log | None = None
        if theirs > journal.tip or (journal.damage and holding.edition):
            self._remaining, self._draft = holding.size, journal.start_draft()

    @property
    def downloading(self) -> bool:
        return self._remaining > 0

    def receive(self, chunk: bytes) -> None:
        assert self._draft is not None
        offset = self._holding.size - self._remaining
        self._journal.ballast.cover(self._draft.file.write, offset, chunk)
        self._remaining -= len(chunk)

    def settle(self, lineage: bytes) -> Log:
        """The journal to go on with; an empty one of this `lineage` if the rank is new."""
        journal, holding = self._journal, self._holding
        draft = self._checked_draft()
        self._require(journal.log is not None or not holding.damage)
        if draft is not None:
            self._require(draft.tip >= self._needed)
            if journal.damage:
                _logger.warning("%s; repaired it from the second copy", journal.damage)
        else:
            self._require(not journal.damage and journal.tip >= self._needed)
            if journal.log is None:
                draft = journal.start_draft()
                journal.ballast.cover(draft.start, Header(journal.rank, journal.npes, lineage))
                journal.ballast.cover(draft.append, *base_record(Point(), draft.chain))
            elif torn := journal.log.file.size() - journal.log.size:
                path = journal.disk.path / JOURNAL
                _logger.warning("cutting %d bytes of an unfinished write off %s", torn, path)
                journal.cut_tail()
        journal.ensure_mark()
        if draft is not None:
            journal.draft_ready = True
            # Records beyond what is needed may yet turn out to lack their files.
            journal.sync_now(up_to=self._needed)
        assert journal.log is not None
        return journal.log

    def cut_incomplete(self, intern: Intern) -> None:
        """Cut the unsynced tail where a record has outlived its file: that too is a torn write.

        Nothing there was called durable, so its senders still have it, and send it again.
        """
        journal, log = self._journal, self._journal.log
        assert log is not None
        absent = {d for d, nbytes in log.files.items() if not intern(d, nbytes).present}
        tail = log.attachments_after(self._needed.position) if absent else []
        if journal.scratch or all(absent.isdisjoint(files) for _, files in tail):
            return
        # The cut may undo a release, so it goes before any record that lacks a file.
        end = next(at for at, files in tail if not all(intern(*f).present for f in files.items()))
        path = journal.disk.path / JOURNAL
        _logger.warning("cutting %d bytes whose files were lost off %s", log.size - end, path)
        log.file.truncate(end)
        journal.log = Log(log.file)
        journal.log.scan()

    def open_epoch(self) -> None:
        journal = self._journal
        assert journal.log is not None
        journal.promised = self._holding.epoch
        journal.ballast.cover(journal.log.append, *epoch_record(journal.promised))
        journal.sync_now()

    def _checked_draft(self) -> Log | None:
        """What was downloaded, if it gets us any further than our own journal does."""
        draft, holding = self._draft, self._holding
        if draft is None:
            return None
        with contextlib.suppress(Flaw):
            draft.scan()
            self._graft(draft)
        if draft.size < holding.size:
            holding.damage = f"{holding.path}/{JOURNAL} is damaged at offset {draft.size}"
        if draft.tip <= self._journal.tip:
            self._journal.drop_draft()
            return None
        draft.file.truncate(draft.size)
        return draft

    def _graft(self, draft: Log) -> None:
        """Add our own records beyond the copy's end, which may lie past our damage."""
        if (own := self._journal.log) is None or draft.size != self._holding.size:
            return
        offset = draft.tip.position - own.shift if own.edition else draft.size
        end = draft.size
        while offset > 0 and (data := own.file.read(offset, CHUNK_BYTES)):
            self._journal.ballast.cover(draft.file.write, end, data)
            offset, end = offset + len(data), end + len(data)
            draft.scan()  # The chain admits only what truly follows.

    def _require(self, complete: bool) -> None:
        if complete:
            return
        journal, holding = self._journal, self._holding
        journal.drop_draft()
        if journal.damage:
            cause, directory = journal.damage, str(journal.disk.path)
            if holding.path:
                cause += f", and the second copy cannot repair it ({holding.damage or 'too old'})"
            usable = journal.log is not None and journal.log.edition != 0
        else:
            cause = f"the only up-to-date journal is the copy on the next rank: {holding.damage}"
            directory, usable = holding.path, holding.edition != 0
        loss = (
            f"to start without the records from that offset on, remove {directory}/{MARK}"
            if usable
            else f"to start without its records, move {directory}/{JOURNAL} and {MARK} away"
        )
        raise HerdsError(
            f"rank {journal.rank} cannot start: {cause}. Restore {directory} from a backup; "
            f"or, {loss} while its node is stopped"
        )
