"""One journal, cut or flipped at every byte."""

import random

import pytest

from herds_proto.errors import HerdsError
from herds_server.storage.journal import Journal
from herds_server.storage.owner import Owner
from herds_server.storage.recovery import Recovery
from tests.sim.disk import Drive

DIGEST = "0123456789abcdef" * 2
PAYLOADS = [b"snapshot", b"", b"with a file", b"last"]

# What `written` gives, which every later release must read.
FORMAT_1 = bytes.fromhex(
    "48455244534a4e4c0100000000000000010000007369787465656e20627974657320696475965417da0e01ef"
    "08000000f7ffffff01736e617073686f740cdef96cb6ccd48d18000000e7ffffff0501000000000000003200"
    "000000000000a584efd16332b6feaaf48da63dba634c00000000ffffffff0110d500bcec1e430827000000d8"
    "ffffff02010000000123456789abcdef0123456789abcdef09000000000000007769746820612066696c6580"
    "2727ffc8de59f004000000fbffffff016c61737425302829b9805e1c10000000efffffff03ffffffffffffff"
    "ffffffffffffffffffbe59ff8fe576d7fb"
)


def start(drive, *, scratch=False):
    journal = Journal(drive.directory("data"), 0, 1, scratch=scratch, ballast_bytes=0)
    recovery = Recovery(journal, None)
    log = recovery.settle(b"sixteen bytes id")
    recovery.open_epoch()
    return Owner(journal, None), list(log.payloads(log.size))


def sync(owner):
    job = owner.begin_sync()
    job.run()
    owner.end_sync(job)


def written(*, synced, scratch=False):
    """A drive, its journal's file, and the offset at which each payload ends."""
    drive = Drive(random.Random(0))
    owner, _ = start(drive, scratch=scratch)
    owner.append(b"replaced")
    list(owner.compact([(PAYLOADS[0], ())]))
    sync(owner)
    ends = [owner.log.size]
    for payload in PAYLOADS[1:]:
        owner.append(payload, [drive.intern(DIGEST, 9)] if b"file" in payload else ())
        ends.append(owner.log.size)
    owner.release(["f" * 32])
    if synced:
        sync(owner)
    return drive, owner.log.file, ends


def test_format_1_stays_as_it_is():
    assert written(synced=True)[1].data == FORMAT_1
    drive = Drive(random.Random(0))
    drive.directory("data").create("journal").write(0, FORMAT_1)
    owner, payloads = start(drive)
    assert (payloads, owner.log.files, owner.log.epoch) == (PAYLOADS, {DIGEST: 9}, 2)


@pytest.mark.parametrize("scratch", [False, True])
def test_an_unsynced_tail_may_end_at_any_byte(scratch):
    for size in range(written(synced=False)[2][0], len(FORMAT_1)):
        drive, file, ends = written(synced=False, scratch=scratch)
        file.truncate(size)
        owner, payloads = start(drive, scratch=scratch)
        assert payloads == PAYLOADS[: sum(end <= size for end in ends)]
        owner.append(b"next")
        assert start(drive, scratch=scratch)[1] == [*payloads, b"next"]


@pytest.mark.parametrize(
    ("harm", "options"),
    [
        ("truncate", {"synced": True}),
        ("flip", {"synced": True}),
        ("flip", {"synced": False, "scratch": True}),
    ],
)
def test_harm_to_any_acknowledged_byte_is_refused(harm, options):
    for offset in range(len(FORMAT_1)):
        drive, file, _ = written(**options)
        getattr(file, harm)(offset)
        before = bytes(file.data)
        with pytest.raises(HerdsError, match=r"data/journal is damaged at offset \d+.*backup"):
            start(drive, scratch=options.get("scratch", False))
        assert drive.directory("data").open("journal").data == before


def test_a_missing_journal_is_refused():
    drive, _, _ = written(synced=True)
    drive.directory("data").remove("journal")
    with pytest.raises(HerdsError, match="data/journal is missing"):
        start(drive)


def test_a_damaged_mark_alone_loses_nothing():
    for offset in [*range(56), *range(4096, 4096 + 56)]:
        drive, _, _ = written(synced=True)
        drive.directory("data").open("mark").flip(offset)
        assert start(drive)[1] == PAYLOADS
