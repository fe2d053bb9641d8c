"""The journal on real disks, threads and gRPC."""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from herds_proto.errors import ConfigError, HerdsError, VersionMismatch
from herds_proto.link.channels import listen
from herds_proto.peers import Peers
from herds_proto.values import FileStore
from herds_server.net.files import add_file_service
from herds_server.storage import holder, log
from herds_server.storage.disk import OsFile
from herds_server.storage.durability import Durability


class Node:
    """As much of a node as its journal needs."""

    def __init__(self, root, rank, *, npes=2, copies=2, data=None, socket=None, scratch=False):
        addresses = [f"unix:{root}/{r}.sock" for r in range(npes)]
        if socket:
            addresses[rank] = f"unix:{root}/{socket}"
        self.peers = Peers(root / "peers.yaml", tuple(addresses), copies)
        self.rank, self.path = rank, data or root / f"rank-{rank}"
        self.fatal = None
        self.files = FileStore(self.path / "values")
        self.journal = Durability(
            self.path,
            rank=rank,
            peers=self.peers,
            scratch=scratch,
            files=self.files,
            on_progress=lambda: None,
            on_fatal=functools.partial(setattr, self, "fatal"),
        )
        self.server = None
        RUNNING.append(self)

    async def start(self):
        self.server = listen(self.peers, self.rank)
        add_file_service(self.server, self.files)
        self.journal.add_service(self.server)
        await self.server.start()
        self.payloads = list(await self.journal.recover())
        return self

    async def flush(self, *payloads, attached=()):
        for payload in payloads:
            self.journal.append(payload, attached)
        self.journal.sync()
        await until(lambda: self.journal.durable == self.journal.written)

    async def stop(self):
        await self.journal.close()
        if self.server is not None:
            await self.server.stop(None)

    def large(self, data):
        return self.files.write([data], len(data))

    def has(self, digest):
        self.files.collect(self.files.garbage())
        return (self.path / "values" / digest).exists()


RUNNING = []


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


async def pair(root, **options):
    return await asyncio.gather(*(Node(root, rank, **options).start() for rank in range(2)))


async def alone(root, **options):
    return await Node(root, 0, npes=1, copies=1, **options).start()


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def on_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        async def main():
            try:
                await test(*args, **kwargs)
            finally:
                while RUNNING:
                    await RUNNING.pop().stop()

        asyncio.run(main())

    return run


@pytest.fixture
def root(monkeypatch):
    monkeypatch.setattr(holder, "GRACE_S", 0.0)
    with tempfile.TemporaryDirectory(dir="/tmp") as path:  # Socket paths must be short.
        yield Path(path)


@pytest.fixture
def small_disk(root):
    path = root / "small"
    path.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting is not allowed here")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            pass


@pytest.mark.parametrize("scratch", [False, True])
@on_loop
async def test_one_copy_commits_at_once_and_comes_back(root, scratch):
    node = await alone(root, scratch=scratch)
    payloads = [b"", b"a", os.urandom(3 << 20), b"z"]
    for payload in payloads:
        assert node.journal.append(payload) == node.journal.committed
    await until(lambda: node.journal.durable == node.journal.written)  # Nobody asked for it.
    assert (node.journal.copy_state, node.journal.copy_down_s) == ("none", 0)
    assert node.path.stat().st_mode & 0o777 == 0o700
    await node.stop()
    again = await alone(root, scratch=scratch)
    assert again.payloads == payloads
    assert again.journal.epoch > node.journal.epoch


@on_loop
async def test_a_directory_serves_one_process_and_one_rank(root):
    node = await alone(root)
    with pytest.raises(ConfigError, match="in use by another process"):
        await alone(root)
    await node.stop()
    with pytest.raises(ConfigError, match="rank 0 of 1 nodes, not to rank 0 of 2"):
        Node(root, 0)


@on_loop
async def test_a_newer_format_is_refused_and_left_alone(root):
    await (await alone(root)).stop()
    path = root / "rank-0/journal"
    data = path.read_bytes()
    header = data[:8] + struct.pack("<I", log.FORMAT + 1) + data[12 : log.HEADER_BYTES - 8]
    path.write_bytes(newer := log.sealed(header) + data[log.HEADER_BYTES :])
    with pytest.raises(VersionMismatch, match="format 2"):
        await alone(root)
    assert path.read_bytes() == newer


@on_loop
async def test_damage_is_refused_and_the_remedy_works(root):
    node = await alone(root)
    await node.flush(b"first")
    offset = node.journal.journal_bytes
    await node.flush(b"last")
    await node.stop()
    flip(node.path / "journal", -10)
    with pytest.raises(HerdsError, match=rf"journal is damaged at offset {offset}.*remove .*/mark"):
        await alone(root)
    await RUNNING.pop().stop()
    (node.path / "mark").unlink()
    assert (await alone(root)).payloads == [b"first"]


@on_loop
async def test_a_failed_fsync_is_fatal(root, monkeypatch):
    node = await alone(root)

    def fail(_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(OsFile, "sync", fail)
    position = node.journal.append(b"a")
    await until(lambda: node.fatal)
    assert "Input/output error" in str(node.fatal)
    assert node.journal.durable < position
    assert node.journal.append(b"b") > node.journal.committed


@on_loop
async def test_an_empty_replacement_recovers_records_and_files(root):
    first, second = await pair(root)
    assert first.journal.copy_state == "current"
    kept, dropped = first.large(b"k" * 3_000_000), first.large(b"d" * 1_000_000)
    await first.flush(b"one", big := os.urandom(5 << 20), attached=[kept, dropped])
    assert second.has(kept.digest) and second.has(dropped.digest)
    first.journal.release([dropped.digest])
    await until(lambda: not second.has(dropped.digest))
    await first.stop()
    new = await Node(root, 0, data=root / "new", socket="new.sock").start()
    assert new.payloads == [b"one", big]
    assert new.files.get(kept.digest, kept.nbytes).verify()
    assert new.journal.epoch > first.journal.epoch
    await new.flush(b"two")


@pytest.mark.parametrize("scratch", [False, True])
@on_loop
async def test_the_owner_keeps_no_file_alive_for_long(root, scratch):
    first, second = await pair(root, scratch=scratch)
    large = first.large(b"v" * 1_000_000)
    digest = large.digest
    await first.flush(b"one", attached=[large])
    del large
    await until(lambda: not first.has(digest))
    await first.stop()
    first = await Node(root, 0, scratch=scratch).start()  # It fetches the file, for the replay.
    await until(lambda: not first.has(digest))
    assert second.has(digest)


@on_loop
async def test_a_starting_node_says_what_it_waits_for(root, caplog):
    waiting = asyncio.ensure_future(Node(root, 0).start())
    await until(lambda: "waiting for the journal's second copy: rank 1 at" in caplog.text)
    await Node(root, 1).start()
    await (await waiting).flush(b"one")


@on_loop
async def test_a_directory_of_another_cluster_replaces_nothing(root):
    (root / "other").mkdir(0o700)
    for place in (root / "other", root):
        first, second = await pair(place)
        await first.flush(b"one")
        await asyncio.gather(first.stop(), second.stop())
    copy = (root / "rank-1/copy/journal").read_bytes()
    waiting = asyncio.ensure_future(Node(root, 1).start())
    with pytest.raises(ConfigError, match="different clusters"):
        await Node(root, 0, data=root / "other/rank-0").start()
    waiting.cancel()
    assert (root / "rank-1/copy/journal").read_bytes() == copy


@on_loop
async def test_a_damaged_last_copy_is_refused_and_the_remedy_works(root):
    first, second = await pair(root)
    await first.flush(b"one", b"two")
    await asyncio.gather(first.stop(), second.stop())
    shutil.rmtree(first.path)
    flip(second.path / "copy/journal", -10)
    waiting = asyncio.ensure_future(Node(root, 1).start())
    with pytest.raises(HerdsError, match=r"copy/journal is damaged at offset \d+.*copy/mark"):
        await Node(root, 0).start()
    waiting.cancel()
    while RUNNING:
        await RUNNING.pop().stop()
    (second.path / "copy/mark").unlink()
    assert (await pair(root))[0].payloads == [b"one"]


@on_loop
async def test_damage_on_either_side_is_repaired_from_the_other(root):
    first, second = await pair(root)
    large = first.large(b"v" * 1_000_000)
    await first.flush(b"one", b"two", attached=[large])
    for journal, store in [(first.path, second.path), (second.path / "copy", first.path)] * 2:
        await asyncio.gather(first.stop(), second.stop())
        flip(journal / "journal", 100)
        (store / "values" / large.digest).chmod(0o600)
        flip(store / "values" / large.digest, 5)
        first, second = await pair(root)
        assert first.payloads == [b"one", b"two"]
        pins = [node.files.get(large.digest, large.nbytes) for node in (first, second)]
        await first.flush()
        assert all(pin.verify() for pin in pins)
        assert (first.path / "journal").read_bytes() == (second.path / "copy/journal").read_bytes()


@on_loop
async def test_nothing_is_durable_while_the_holder_is_away(root):
    first, second = await pair(root)
    await first.flush(b"before")
    await second.stop()
    shutil.rmtree(second.path)
    position = first.journal.append(b"alone")
    first.journal.sync()
    await until(lambda: first.journal.committed == position)
    assert first.journal.copy_state == "unreachable"
    assert first.journal.copy_down_s > 0
    assert first.journal.durable < position
    second = await Node(root, 1).start()
    await until(lambda: first.journal.durable == position)
    assert (first.journal.copy_state, first.journal.copy_down_s) == ("current", 0)
    assert (first.path / "journal").read_bytes() == (second.path / "copy/journal").read_bytes()


@on_loop
async def test_a_second_claimant_is_refused(root):
    first, _ = await pair(root)
    with pytest.raises(ConfigError, match="rank 0 is already running"):
        await Node(root, 0, data=root / "other", socket="other.sock").start()
    await first.flush(b"unharmed")
    assert first.fatal is None


FROZEN_OWNER = """
import asyncio, pathlib, sys
from tests.unit.test_journal_nodes import Node, until

async def main():
    node = await Node(pathlib.Path(sys.argv[1]), 0).start()
    await node.flush(b"old")
    print("flushed", flush=True)
    await until(lambda: node.fatal)
    print(node.fatal, flush=True)
    await node.stop()

asyncio.run(main())
"""


@on_loop
async def test_a_frozen_owner_is_replaced_and_fenced(root):
    command = [sys.executable, "-c", FROZEN_OWNER, root]
    child = await asyncio.create_subprocess_exec(
        *command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
    )
    try:
        await Node(root, 1).start()
        assert await child.stdout.readline() == b"flushed\n"
        child.send_signal(signal.SIGSTOP)
        new = await Node(root, 0, data=root / "new", socket="new.sock").start()
        assert new.payloads == [b"old"]
        child.send_signal(signal.SIGCONT)
        assert b"another process has taken over rank 0" in await child.stdout.readline()
        await new.flush(b"new")
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()


@on_loop
async def test_copies_may_change_between_starts(root):
    history = []
    for copies in (1, 2, 1, 2):
        first, second = await pair(root, copies=copies)
        assert first.payloads == history
        history.append(bytes([len(history)]))
        await first.flush(history[-1])
        await asyncio.gather(first.stop(), second.stop())
    shutil.rmtree(first.path)
    assert (await pair(root))[0].payloads == history


@on_loop
async def test_compaction_keeps_what_is_appended_meanwhile(root):
    first, second = await pair(root)
    kept, dropped = first.large(b"k" * 1_000_000), first.large(b"d" * 1_000_000)
    await first.flush(*[bytes(100_000)] * 100, attached=[kept, dropped])
    snapshot = [(b"%d" % i, [kept] if i == 7 else []) for i in range(5000)]
    compacting = asyncio.ensure_future(first.journal.compact(iter(snapshot)))
    since, positions = [], [first.journal.written]
    while not compacting.done():
        since.append(b"since %d" % len(since))
        positions.append(first.journal.append(since[-1]))
        await asyncio.sleep(0 if len(since) < 100 else 0.001)
    await first.flush()
    assert len(since) > 5 and positions == sorted(set(positions))
    assert first.journal.journal_bytes < 1_000_000
    await until(lambda: not second.has(dropped.digest))
    await first.stop()
    shutil.rmtree(first.path)
    first = await Node(root, 0).start()
    assert first.payloads == [payload for payload, _ in snapshot] + since
    assert first.files.get(kept.digest, kept.nbytes).verify()


@on_loop
async def test_a_full_disk_loses_nothing(root, small_disk):
    node = await alone(root, data=small_disk / "data")
    journal, payloads = node.journal, []
    fill(small_disk)
    while journal.committed == journal.written:
        payloads.append(os.urandom(1_000_000))
        journal.append(payloads[-1])
        assert journal.full
    assert len(payloads) > 16  # The ballast took these.
    payloads.append(b"behind the one that did not fit")
    assert journal.append(payloads[-1]) > journal.committed
    await journal.compact(iter([(b"harmless", ())]))
    (small_disk / "filler").unlink()
    await node.flush()
    await node.stop()
    assert (await alone(root, data=node.path)).payloads == payloads


@on_loop
async def test_compaction_frees_a_full_disk(root, small_disk):
    node = await alone(root, data=small_disk / "data")
    await node.flush(bytes(10 << 20))
    fill(small_disk)
    await node.journal.compact(iter([(bytes(20 << 20), ())]))
    assert node.journal.journal_bytes > 10 << 20  # It gave up.
    await node.journal.compact(iter([(b"small", ())]))
    await until(lambda: not node.journal.full)
    await node.stop()
    assert (await alone(root, data=node.path)).payloads == [b"small"]


@on_loop
async def test_a_full_holder_says_so_and_takes_releases(root, small_disk):
    first, _ = await asyncio.gather(
        Node(root, 0).start(), Node(root, 1, data=small_disk / "data").start()
    )
    large = first.large(bytes(30 << 20))
    position = first.journal.append(b"too large", [large])
    await until(lambda: first.journal.copy_state == "full")
    assert first.journal.durable < position == first.journal.committed
    first.journal.release([large.digest])
    await first.flush()
    await until(lambda: first.journal.copy_state == "current")

    fill(small_disk)
    await first.flush(bytes(1 << 20))  # The holder's ballast takes it.
    assert first.journal.copy_state == "full"
    position = first.journal.append(bytes(20 << 20))
    await until(lambda: first.journal.copy_down_s)
    assert first.journal.durable < position == first.journal.committed
    (small_disk / "filler").unlink()
    await first.flush()
