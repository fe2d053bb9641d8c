"""Steps the real state machines of a journal and of its second copy, over simulated drives.

Both ends share a `pair`, which has `rng`, `stormy`, `holder`, `holder_drive` and the open
`streams`. A step returns whether it found anything to do.
"""

from collections import deque

from herds_proto.v1 import copies_pb2 as pb
from herds_server.storage.feed import Feed, raise_if_final
from herds_server.storage.holder import Session
from herds_server.storage.owner import Owner
from herds_server.storage.recovery import Recovery, hello


class Stream:
    def __init__(self, first):
        self.up, self.down, self.session = deque([first]), deque(), Session()


class End:
    def __init__(self, pair, drive):
        self.pair, self.rng, self.drive = pair, pair.rng, drive
        self.role = self.syncing = None

    def step_sync(self):
        """Begin, run and end are separate steps, as they are around the real thread."""
        if self.syncing is None:
            if not self.role.wants_sync:
                return False
            self.syncing, self.ran = self.role.begin_sync(), False
        elif not self.ran:
            self.syncing.run()
            self.ran = True
        else:
            sync, self.syncing = self.syncing, None
            self.role.end_sync(sync)
        return True


class HolderEnd(End):
    def serve(self, stream):
        heard = bool(stream.up)
        if heard and stream.up[0] is None:
            self.role.disconnect(stream.session)
            self.pair.streams.remove(stream)
            return True
        if heard:
            self.role.receive(stream.session, stream.up.popleft())
        if (message := self.role.next_message(stream.session)) is not None:
            stream.down.append(message)
        elif stream.session.closed:
            stream.down.append(None)
            self.pair.streams.remove(stream)
        else:
            return heard
        return True

    def hang_up(self):
        for stream in self.pair.streams:
            stream.down.append(None)
        self.pair.holder, self.pair.streams = None, []


class OwnerEnd(End):
    def __init__(self, pair, drive):
        super().__init__(pair, drive)
        self.token = self.rng.randbytes(16)
        self.journal = self.stream = self.recovery = self.compaction = None
        self.cut_off = False

    def started(self, payloads):
        """Recovery is over, and `role` is the journal's owner."""
        raise NotImplementedError

    def connect(self, greeting):
        if self.pair.holder is not None and not self.cut_off:
            self.stream = Stream(greeting)
            self.pair.streams.append(self.stream)
        return self.stream is not None

    def hang_up(self):
        if self.stream is not None:
            self.stream.up.append(None)
        self.stream = self.recovery = None
        if self.role is not None:
            self.role.feed.disconnect()

    def recover(self):
        if self.stream is None:
            return self.connect(hello(self.journal, self.token, starting=True))
        if self.recovery is not None and not self.recovery.downloading:
            self.start()
        elif not self.stream.down:
            return False
        elif (message := self.stream.down.popleft()) is None:
            self.hang_up()
            return False
        elif message.HasField("refusal"):
            raise_if_final(message.refusal)
        elif message.HasField("holding"):
            self.recovery = Recovery(self.journal, message.holding)
            if self.recovery.downloading:
                self.stream.up.append(pb.FromOwner(download={}))
        elif message.chunk:
            self.recovery.receive(message.chunk)
        return True

    def start(self):
        settled = self.recovery.settle(self.rng.randbytes(16))
        for digest in settled.files:
            if digest in self.pair.holder_drive.stored:
                self.drive.store(digest)
        self.recovery.cut_incomplete(self.drive.intern)
        self.journal.needs_sync([self.drive.intern(*f) for f in self.journal.log.files.items()])
        self.recovery.open_epoch()
        self.hang_up()
        self.role = Owner(self.journal, Feed(self.journal, self.token))
        self.started(self.role.log.payloads(self.role.log.size))

    def step_compaction(self):
        if self.compaction is None:
            return False
        if next(self.compaction, True):
            self.compaction = None
        return True

    def talk(self):
        feed = self.role.feed
        if self.stream is None:
            if not self.connect(feed.connect()):
                feed.disconnect()
                return False
        elif self.stream.down and self.rng.random() < 0.6:
            if (message := self.stream.down.popleft()) is None:
                self.hang_up()
            else:
                assert message.refusal.reason != message.refusal.REASON_CORRUPT
                feed.receive(message)
        elif feed.wanted and self.rng.random() < 0.3:
            self.supply(feed)
        elif (message := feed.next_message()) is not None:
            self.stream.up.append(message)
        else:
            return bool(self.stream.down or feed.wanted)
        return True

    def supply(self, feed):
        gone = [digest for digest in feed.wanted if digest not in self.drive.stored]
        room = not (self.pair.stormy and self.rng.random() < 0.2)
        sent = {d: nbytes for d, nbytes in feed.wanted.items() if d not in gone and room}
        for digest in sent:
            self.pair.holder_drive.store(digest)
        feed.supplied(sent, gone)
