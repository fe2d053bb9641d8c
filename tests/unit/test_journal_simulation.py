"""An owner and its holder under seeded faults: whatever was called durable always comes back.

JOURNAL_SEEDS=10000 makes a long run.
"""

import contextlib
import os
import random
from collections import deque

import pytest

from herds_proto.errors import ConfigError, OutOfSpace
from herds_proto.v1 import copies_pb2 as pb
from herds_server.storage import feed, holder, journal, log, owner, recovery
from herds_server.storage.feed import Feed, raise_if_final
from herds_server.storage.holder import Holder, Session
from herds_server.storage.journal import Journal
from herds_server.storage.owner import Owner
from herds_server.storage.recovery import Recovery, hello
from tests.sim.disk import Crash, Drive, SimAttachment

SEEDS = int(os.environ.get("JOURNAL_SEEDS", 150))
DIGESTS = [f"{i:032x}" for i in range(8)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for module in (log, feed, holder, owner, recovery):
        monkeypatch.setattr(module, "CHUNK_BYTES", 300)
    monkeypatch.setattr(owner, "_SLICE_BYTES", 5000)


def load(drive):
    return Journal(drive.directory("data"), 0, 2, scratch=False, ballast_bytes=400)


class Stream:
    def __init__(self, first):
        self.up, self.down, self.session = deque([first]), deque(), Session()


class Process:
    def __init__(self, world, drive):
        self.world, self.rng, self.drive = world, world.rng, drive
        self.role = self.sync = None

    def step_sync(self):
        """Begin, run and end are separate steps, as they are around the real thread."""
        if self.sync is None:
            if self.role.wants_sync:
                self.sync, self.ran = self.role.begin_sync(), False
        elif not self.ran:
            self.sync.run()
            self.ran = True
        else:
            sync, self.sync = self.sync, None
            self.role.end_sync(sync)


class HolderProcess(Process):
    def step(self):
        if self.role is None:
            self.role = Holder(load(self.drive), self.drive.intern)
        streams, draw = self.world.streams, self.rng.random()
        if draw < 0.3:
            self.step_sync()
        elif draw < 0.35:
            self.role.tick(0.25)
            self.drive.collect()
        elif streams:
            stream = self.rng.choice(streams)
            if stream.up and stream.up[0] is None:
                self.role.disconnect(stream.session)
                streams.remove(stream)
                return
            if stream.up:
                self.role.receive(stream.session, stream.up.popleft())
            if (message := self.role.next_message(stream.session)) is not None:
                stream.down.append(message)
            elif stream.session.closed:
                stream.down.append(None)
                streams.remove(stream)


class OwnerProcess(Process):
    def __init__(self, world, drive):
        super().__init__(world, drive)
        self.token = self.rng.randbytes(16)
        self.journal = self.stream = self.recovery = self.compaction = None
        self.cut_off = False
        self.records, self.files = [], {}  # The node's state.
        self.unacknowledged = deque()

    def step(self):
        self.journal = self.journal or load(self.drive)
        if self.role is None:
            self.recover()
            return
        draw = self.rng.random()
        if draw < 0.12 and self.world.stormy:
            self.write()
        elif draw < 0.3:
            self.step_sync()
        elif draw < 0.34:
            self.role.tick(0.25)
            self.drive.collect()
        elif draw < 0.44:
            self.compact()
        else:
            self.talk(self.role.feed)
        self.role.advance()
        assert self.role.durable <= self.role.committed <= self.role.written
        while self.unacknowledged and self.unacknowledged[0][0] <= self.role.durable:
            self.world.acknowledge(*self.unacknowledged.popleft()[1:])

    def connect(self, greeting):
        if self.world.holder is not None and not self.cut_off:
            self.stream = Stream(greeting)
            self.world.streams.append(self.stream)

    def hang_up(self):
        if self.stream is not None:
            self.stream.up.append(None)
        self.stream = self.recovery = None
        if self.role is not None:
            self.role.feed.disconnect()

    def recover(self):
        if self.stream is None:
            self.connect(hello(self.journal, self.token, starting=True))
        elif self.recovery is not None and not self.recovery.downloading:
            self.start()
        elif self.stream.down:
            message = self.stream.down.popleft()
            if message is None:
                self.hang_up()
            elif message.HasField("refusal"):
                raise_if_final(message.refusal)
            elif message.HasField("holding"):
                self.recovery = Recovery(self.journal, message.holding)
                if self.recovery.downloading:
                    self.stream.up.append(pb.FromOwner(download={}))
            elif message.chunk:
                self.recovery.receive(message.chunk)

    def start(self):
        settled = self.recovery.settle(self.rng.randbytes(16))
        for digest in settled.files.keys() & self.world.holder_drive.stored:
            self.drive.store(digest)
        files = [self.drive.intern(digest, 1) for digest in settled.files]
        self.files = {file.digest: file for file in files if file.present}
        self.journal.needs_sync(files)
        self.recovery.open_epoch()
        self.records = [int(payload) for payload in settled.payloads(settled.size)]
        self.hang_up()
        self.role = Owner(self.journal, Feed(self.journal, self.token))
        self.world.started(self)

    def write(self):
        digest = self.rng.choice(DIGESTS) if self.rng.random() < 0.3 else None
        if digest in self.files:
            self.world.release(digest)
            self.role.release([digest])
            del self.files[digest]
            return
        if digest:
            self.files[digest] = self.drive.intern(digest, 1)
            self.drive.store(digest)
        self.records.append(record := self.rng.getrandbits(40))
        payload = (b"%d" % record).ljust(self.rng.choice([0, 50, 700]))
        position = self.role.append(payload, [self.files[digest]] if digest else ())
        self.unacknowledged.append((position, record, digest, self.world.releases.get(digest)))
        if self.rng.random() < 0.5:
            self.role.request_sync()

    def compact(self):
        if self.compaction is not None:
            if next(self.compaction, True):
                self.compaction = None
        elif self.world.stormy and self.journal.draft is None and self.rng.random() < 0.05:
            snapshot = [(b"%d" % record, []) for record in self.records]
            if snapshot:
                snapshot[0][1].extend(self.files.values())
            self.compaction = self.role.compact(snapshot)

    def talk(self, feed):
        if self.stream is None:
            self.connect(feed.connect())
            if self.stream is None:
                feed.disconnect()
        elif self.stream.down and self.rng.random() < 0.6:
            if (message := self.stream.down.popleft()) is None:
                self.hang_up()
            else:
                assert message.refusal.reason != message.refusal.REASON_CORRUPT
                feed.receive(message)
        elif feed.wanted and self.rng.random() < 0.3:
            there = self.world.holder_drive
            gone = [digest for digest in feed.wanted if digest not in self.drive.stored]
            room = not (self.world.stormy and self.rng.random() < 0.2)
            sent = {digest: 1 for digest in feed.wanted if digest not in gone and room}
            for digest in sent:
                there.store(digest)
            feed.supplied(sent, gone)
        elif (message := feed.next_message()) is not None:
            self.stream.up.append(message)


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.holder_drive, self.home = Drive(self.rng), Drive(self.rng)
        self.drives = [self.home]  # All that the rank has ever run on.
        self.holder, self.owners, self.streams = None, [], []
        self.latest = None  # The owner with the highest epoch so far.
        self.stormy = True
        self.redundant = False  # Whether one more disk may fail.
        self.acknowledged, self.needed, self.releases = set(), set(), {}

    def acknowledge(self, record, digest, releases):
        assert record in self.latest.records, "a replaced owner acknowledged a record"
        self.acknowledged.add(record)
        if digest and releases == self.releases.get(digest):
            self.needed.add(digest)

    def release(self, digest):
        self.needed.discard(digest)
        self.releases[digest] = self.releases.get(digest, 0) + 1

    def started(self, process):
        if self.latest is None or process.journal.promised > self.latest.journal.promised:
            assert self.acknowledged <= set(process.records), "an acknowledged record is lost"
            assert self.needed <= process.files.keys(), "an acknowledged file is lost"
            assert len(set(process.records)) == len(process.records)
            self.latest, self.home = process, process.drive

    def run(self):
        for _ in range(4000):
            self.step()
            if self.rng.random() < 0.008:
                self.fault()
        self.stormy = False
        for drive in (self.holder_drive, *self.drives):
            drive.capacity = drive.fuse = float("inf")
        for process in self.owners:
            process.cut_off = False
        self.settle()
        # The last word is the copy's.
        self.kill(self.latest)
        self.home = Drive(self.rng)
        self.settle()

    def settle(self):
        for _ in range(20_000):
            self.step()
            if self.owners == [self.latest] and self.holder and self.holder.role:
                role, copy = self.latest.role, self.holder.role
                if (
                    role.durable == role.written == role.feed.synced
                    and role.feed.state == "current"
                    and not role.full
                    and copy.journal.log.file.data == role.log.file.data
                    and copy.held.keys() == role.log.files.keys()
                ):
                    return
        raise AssertionError("no calm after the storm")

    def step(self):
        if self.holder is None and self.rng.random() < 0.03:
            self.holder = HolderProcess(self, self.holder_drive)
        if not self.owners and self.rng.random() < 0.1:
            self.owners.append(OwnerProcess(self, self.home))
        if (process := self.rng.choice([self.holder, *self.owners])) is None:
            return
        try:
            process.step()
        except Crash:
            self.kill(process, power=self.rng.random() < 0.7)
        except OutOfSpace:
            assert process.role is None  # Only a start may fail for lack of room.
            self.kill(process)
        except ConfigError as error:
            assert "taken over" in str(error) or "already running" in str(error)
            self.kill(process)
        if process is self.latest and process.stream in self.streams:
            self.redundant |= process.role.feed.synced >= max(process.role.durable, 1)

    def kill(self, process, *, power=False):
        drive = process.drive
        if process is self.holder:
            for stream in self.streams:
                stream.down.append(None)
            self.holder, self.streams = None, []
        else:
            self.owners.remove(process)
            process.hang_up()
            drive.fuse = -1
            with contextlib.suppress(Crash, AttributeError):
                process.compaction.close()
        drive.revive()
        if power:
            drive.lose_power()

    def fault(self):
        rng = self.rng
        process = rng.choice([self.holder, *self.owners])
        if process is None:
            return
        drive = process.drive
        match rng.randrange(10):
            case 0 | 1 | 2:
                drive.fuse = rng.randrange(12)
            case 3:
                for victim in filter(None, [self.holder, *self.owners]):
                    self.kill(victim, power=True)
            case 4:
                full = drive.capacity == float("inf")
                drive.capacity = drive.used + rng.randrange(500) if full else float("inf")
            case 5 if process is not self.holder:
                process.cut_off = not process.cut_off
                process.hang_up()
            case 6 if self.redundant:  # A replacement, on an empty disk or on an old one.
                self.drives.append(Drive(rng))
                busy = [running.drive for running in self.owners]
                spare = rng.choice([drive for drive in self.drives if drive not in busy])
                self.owners.append(OwnerProcess(self, spare))
            case 7 | 8 | 9 if self.redundant and self.owners == [self.latest]:
                self.harm(process)

    def harm(self, process):
        rng, drive, copy = self.rng, process.drive, self.holder and self.holder.role
        if copy is None or copy.journal.promised != self.latest.journal.promised:
            return
        file = drive.directory("data").open("journal")
        end = process.role.journal.log.size
        if process is self.latest:  # The copy can repair only what it has.
            log = process.role.log
            same = copy.journal.log.edition == log.edition
            end = copy.journal.synced.position - log.shift if same else 0
        self.kill(process)
        self.redundant = False
        if end > 0 and rng.random() < 0.6:
            drive.directory("data").sync()
            file.flip(rng.randrange(end))
        else:
            drive.directories, drive.stored = {}, {}


def test_no_acknowledged_record_is_lost():
    acknowledged = 0
    for seed in range(SEEDS):
        world = World(seed)
        try:
            world.run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        acknowledged += len(world.acknowledged)
    assert acknowledged > 20 * SEEDS


@pytest.mark.parametrize(
    "broken",
    [
        (journal.Sync, "run", lambda sync: sync.mark.store(sync.mark_file)),
        (SimAttachment, "sync", lambda _: None),
        (Holder, "_objection", lambda *_: None),
    ],
    ids=["no fsync", "no fsync of files", "no fencing"],
)
def test_the_simulation_catches_a_broken_journal(monkeypatch, broken):
    monkeypatch.setattr(*broken)
    with pytest.raises(Exception, match=r"is lost|replaced owner|cannot start|no calm"):
        for seed in range(300):
            World(seed).run()
