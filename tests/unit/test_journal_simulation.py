"""An owner and its holder under seeded faults: whatever was called durable always comes back.

JOURNAL_SEEDS=10000 makes a long run.
"""

import contextlib
import os
import random
from collections import deque

import pytest

from herds_proto.errors import ConfigError, OutOfSpace
from herds_server.storage import feed, holder, journal, log, owner, recovery
from herds_server.storage.holder import Holder
from herds_server.storage.journal import Journal
from tests.sim.disk import Crash, Drive, SimAttachment
from tests.sim.journals import HolderEnd, OwnerEnd

SEEDS = int(os.environ.get("JOURNAL_SEEDS", 150))
DIGESTS = [f"{i:032x}" for i in range(8)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for module in (log, feed, holder, owner, recovery):
        monkeypatch.setattr(module, "CHUNK_BYTES", 300)
    monkeypatch.setattr(owner, "_SLICE_BYTES", 5000)


def load(drive):
    return Journal(drive.directory("data"), 0, 2, scratch=False, ballast_bytes=400)


class HolderProcess(HolderEnd):
    def step(self):
        if self.role is None:
            self.role = Holder(load(self.drive), self.drive.intern)
        streams, draw = self.pair.streams, self.rng.random()
        if draw < 0.3:
            self.step_sync()
        elif draw < 0.35:
            self.role.tick(0.25)
            self.drive.collect()
        elif streams:
            self.serve(self.rng.choice(streams))


class OwnerProcess(OwnerEnd):
    def __init__(self, world, drive):
        super().__init__(world, drive)
        self.records, self.files = [], {}  # The node's state.
        self.unacknowledged = deque()

    def step(self):
        self.journal = self.journal or load(self.drive)
        if self.role is None:
            self.recover()
            return
        draw = self.rng.random()
        if draw < 0.12 and self.pair.stormy:
            self.write()
        elif draw < 0.3:
            self.step_sync()
        elif draw < 0.34:
            self.role.tick(0.25)
            self.drive.collect()
        elif draw < 0.44:
            self.compact()
        else:
            self.talk()
        self.role.advance()
        assert self.role.durable <= self.role.committed <= self.role.written
        while self.unacknowledged and self.unacknowledged[0][0] <= self.role.durable:
            self.pair.acknowledge(*self.unacknowledged.popleft()[1:])

    def started(self, payloads):
        files = [self.drive.intern(digest, 1) for digest in self.role.log.files]
        self.files = {file.digest: file for file in files if file.present}
        self.records = list(map(int, payloads))
        self.pair.started(self)

    def write(self):
        digest = self.rng.choice(DIGESTS) if self.rng.random() < 0.3 else None
        if digest in self.files:
            self.pair.release(digest)
            self.role.release([digest])
            del self.files[digest]
            return
        if digest:
            self.files[digest] = self.drive.intern(digest, 1)
            self.drive.store(digest)
        self.records.append(record := self.rng.getrandbits(40))
        payload = (b"%d" % record).ljust(self.rng.choice([0, 50, 700]))
        position = self.role.append(payload, [self.files[digest]] if digest else ())
        self.unacknowledged.append((position, record, digest, self.pair.releases.get(digest)))
        if self.rng.random() < 0.5:
            self.role.request_sync()

    def compact(self):
        if self.step_compaction():
            return
        if self.pair.stormy and self.journal.draft is None and self.rng.random() < 0.05:
            snapshot = [(b"%d" % record, []) for record in self.records]
            if snapshot:
                snapshot[0][1].extend(self.files.values())
            self.compaction = self.role.compact(snapshot)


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
            process.hang_up()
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
