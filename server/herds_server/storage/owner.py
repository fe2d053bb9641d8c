"""A running node's journal: appends, compaction, and when a position is committed or durable."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from herds_proto.errors import OutOfSpace
from herds_server.storage.disk import Attachment
from herds_server.storage.feed import Feed
from herds_server.storage.journal import Journal, Sync
from herds_server.storage.log import (
    CHUNK_BYTES,
    FRAME_BYTES,
    Log,
    Point,
    base_record,
    data_record,
    release_record,
)

Snapshot = Iterable[tuple[bytes, Sequence[Attachment]]]

_SLICE_BYTES = 256 << 10
_RECORD_COST_BYTES = 512  # Making a small record takes as long as writing this much.


class Owner:
    """Call `advance` after anything that `feed` was told."""

    def __init__(self, journal: Journal, feed: Feed | None) -> None:
        assert journal.log is not None
        self.journal = journal
        self.feed = feed
        self.log = journal.log
        self.written = self.committed = journal.tip.position
        self.durable = 0
        self.halted = False  # Once set, nothing more is written or acknowledged.
        self._sync_through = 0
        self._backlog: deque[tuple[int, bytes]] = deque()  # Records that found no room.
        self._uncopied: deque[tuple[int, Sequence[Attachment]]] = deque()
        self._copied_to = 0  # How much of the log a compaction's draft accounts for.
        self.advance()

    @property
    def full(self) -> bool:
        return not self.journal.ballast.held

    @property
    def wants_sync(self) -> bool:
        journal = self.journal
        if journal.draft_ready:
            return True
        return journal.synced.position < min(self._sync_through, journal.tip.position)

    def append(self, payload: bytes, attached: Sequence[Attachment] = ()) -> int:
        kind, body = data_record(payload, attached)
        if attached:
            self.journal.needs_sync(list(attached))
            self._uncopied.append((self.written + len(body) + FRAME_BYTES, tuple(attached)))
        return self._add(kind, body)

    def release(self, digests: Iterable[str]) -> int:
        kind, body = release_record(digests)
        return self._add(kind, body) if body else self.written

    def request_sync(self) -> None:
        self._sync_through = self.written
        if self.feed is not None:
            self.feed.request_sync(self.written)

    def tick(self, elapsed_s: float) -> None:
        self._drain_backlog()
        if not self._backlog:
            self.journal.ballast.restore()
        if self.feed is not None:
            self.feed.tick(elapsed_s)
        self.request_sync()
        self.advance()

    def advance(self) -> None:
        if self.halted:
            return
        feed = self.feed
        committed = self.log.size + self.log.shift
        if feed is not None and feed.in_step:
            committed = min(committed, feed.written)
        if committed > self.committed:
            self.committed = committed
        if self.journal.scratch:
            self.durable = self.committed
        else:
            synced = self.journal.synced.position
            if feed is not None:
                synced = min(synced, feed.synced)
            if synced > self.durable:
                self.durable = synced
        while self._uncopied and self._uncopied[0][0] <= self.committed:
            self._uncopied.popleft()

    def begin_sync(self) -> Sync:
        if self.journal.draft_ready:
            self._complete_draft()
        return self.journal.begin_sync()

    def end_sync(self, sync: Sync) -> None:
        promotable = self.journal.end_sync(sync)
        self.advance()
        if promotable and (draft := self._complete_draft()):
            self.journal.promote()
            self.log = draft
            self._sync_through = self.written

    def compact(self, snapshot: Snapshot) -> Iterator[None]:
        """Steps that draft a journal from `snapshot`, the state as of now. One at a time.

        The sync after the last step swaps the draft in. Without room for it, it is dropped.
        """
        if self._backlog:
            return iter(())
        return self._draft(snapshot, self.log.tip, self.log.chain, self.log.size)

    def _add(self, kind: int, body: bytes) -> int:
        self.written += len(body) + FRAME_BYTES
        try:
            if self._backlog or self.halted:
                self._backlog.append((kind, body))
            else:
                self.log.append(kind, body)
        except OutOfSpace:
            self._backlog.append((kind, body))
            self._drain_backlog()
        self.advance()
        return self.written

    def _drain_backlog(self) -> None:
        while self._backlog:
            try:
                self.journal.ballast.cover(self.log.append, *self._backlog[0])
                self._backlog.popleft()
            except OutOfSpace:
                if self.journal.draft is None:
                    return
                self.journal.drop_draft()

    def _draft(self, snapshot: Snapshot, base: Point, chain: int, offset: int) -> Iterator[None]:
        journal, cover = self.journal, self.journal.ballast.cover
        assert self.log.header is not None
        draft = None
        try:
            draft = journal.start_draft()
            cover(draft.start, self.log.header)
            spent = 0
            for payload, attached in snapshot:
                cover(draft.append, *data_record(payload, attached))
                if attached:
                    journal.needs_sync([a for a in attached if a.digest not in self.log.files])
                spent += len(payload) + _RECORD_COST_BYTES
                if spent >= _SLICE_BYTES:
                    spent = 0
                    yield
                    if journal.draft is not draft:
                        return
            cover(draft.append, *base_record(base, chain))
            self._copied_to, behind = offset, self.log.size - offset
            while behind > CHUNK_BYTES:
                yield
                if journal.draft is not draft:
                    return
                behind -= CHUNK_BYTES  # We gain on the appends, however fast they come.
                self._copy_tail(draft, self.log.size - behind)
            journal.draft_ready = True
        except OutOfSpace:
            pass
        finally:
            if journal.draft is draft and not journal.draft_ready:
                journal.drop_draft()

    def _complete_draft(self) -> Log | None:
        draft = self.journal.draft
        assert draft is not None
        try:
            self._copy_tail(draft, self.log.size)
        except OutOfSpace:
            self.journal.drop_draft()
            return None
        assert (draft.tip, draft.chain) == (self.log.tip, self.log.chain)
        return draft

    def _copy_tail(self, draft: Log, end: int) -> None:
        while self._copied_to < end:
            data = self.log.file.read(self._copied_to, min(end - self._copied_to, CHUNK_BYTES))
            offset = self._copied_to + self.log.shift - draft.shift
            self.journal.ballast.cover(draft.file.write, offset, data)
            self._copied_to += len(data)
        draft.scan()
