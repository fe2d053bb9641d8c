import asyncio
import contextlib
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import xxhash

from herds_proto.errors import OutOfSpace
from herds_proto.link.files import RemoteFiles
from herds_proto.link.handover import Handover, Reception
from herds_proto.v1 import files_pb2 as pb
from herds_proto.v1.files_pb2_grpc import FilesStub
from herds_proto.values import FileStore, freeze, same, thaw
from herds_proto.values import store as store_module
from herds_server.net.files import add_file_service

ARRAY = np.arange(700_000)  # More than one gRPC message may hold.


@pytest.fixture
def node(tmp_path):
    return FileStore(tmp_path / "node")


def files(store):
    return {name for name in os.listdir(store.directory) if name != store.token}


def damage(large):
    os.chmod(large.path, 0o600)
    with open(large.path, "r+b") as file:
        file.seek(1000)
        file.write(b"\xff")


@contextlib.contextmanager
def limited(kind, soft):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_a_file_goes_only_when_unreferenced_and_collected(node):
    large = freeze(ARRAY, node)
    digest, copy = large.digest, thaw(large)
    assert freeze(ARRAY, node) is large
    assert node.garbage() == []
    del large
    assert node.garbage() == [digest]
    assert files(node) == {digest}
    node.collect([digest])
    assert files(node) == set()
    assert np.array_equal(copy, ARRAY)


def test_a_digest_that_lived_again_waits_for_its_own_collection(node):
    digest = freeze(ARRAY, node).digest
    first = node.garbage()
    freeze(ARRAY, node)
    second = node.garbage()
    node.collect(first)
    assert files(node) == {digest}
    node.collect(second + node.garbage())
    assert files(node) == set()


def test_collection_does_not_race_with_writes_of_the_same_content(node):
    def churn(_):
        for _ in range(100):
            large = freeze(ARRAY[:40_000], node)
            node.collect(node.garbage())
            assert large.present
            del large
            node.collect(node.garbage())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    node.collect(node.garbage())
    assert files(node) == set()


def test_sweep_keeps_only_what_recovery_mentioned(node):
    kept, _ = freeze(ARRAY, node), freeze(ARRAY + 1, node)
    (node.directory / "torn.draft").touch()
    restarted = FileStore(node.directory)
    recovered = restarted.get(kept.digest, kept.nbytes)
    restarted.sweep()
    assert files(restarted) == {kept.digest}
    recovered.sync()
    assert recovered.verify()


def test_verify_removes_a_damaged_file_and_a_new_write_restores_it(node):
    large = freeze(ARRAY, node)
    damage(large)
    assert not large.verify() and not large.present
    freeze(ARRAY, node)
    assert large.verify()


def test_a_cut_file_is_missing_and_no_bus_error(node):
    large = freeze(ARRAY, node)
    os.chmod(large.path, 0o600)
    os.truncate(large.path, 5000)
    assert not large.present
    with pytest.raises(FileNotFoundError):
        thaw(large)


def test_a_full_disk_leaves_nothing_behind(node):
    with limited(resource.RLIMIT_FSIZE, 1 << 20), pytest.raises(OutOfSpace):
        freeze(ARRAY, node)
    assert files(node) == set()


def test_more_live_values_than_file_descriptors():
    client = FileStore(None)
    with limited(resource.RLIMIT_NOFILE, 2 * len(os.listdir("/proc/self/fd")) + 40):
        stored = [freeze(np.full(140_000, i), client) for i in range(100)]
        copies = [thaw(large) for large in stored]
    for i, copy in enumerate(copies):
        copy[-1] = -1
        assert thaw(stored[i])[-1] == i


def test_dropping_a_thawed_value_unmaps_it(node):
    large = freeze(ARRAY, node)
    tail = thaw(large)[-5:]
    assert large.digest in Path("/proc/self/maps").read_text()
    del tail
    assert large.digest not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("count", [40_000, 700_000, 3_000_001])
def test_a_digest_does_not_depend_on_how_the_bytes_came(node, count):
    large = freeze(np.arange(count), node)
    content = bytes(large.read())
    blocks = [xxhash.xxh3_128_digest(content[i : i + 2**21]) for i in range(0, len(content), 2**21)]
    expected = xxhash.xxh3_128_digest(b"".join(blocks)) if blocks[1:] else blocks[0]
    assert large.digest == expected.hex()
    assert FileStore(None).write(large.pieces(777_777), large.nbytes) == large


def test_a_file_named_by_its_whole_digest_is_sound_and_travels(node):
    fresh = freeze(ARRAY, FileStore(None))
    named = node.get(xxhash.xxh3_128_hexdigest(fresh.read()), fresh.nbytes)
    Path(named.path).write_bytes(fresh.read())
    assert named != fresh and same(named, fresh) and named.verify()
    wanted = FileStore(None).get(named.digest, named.nbytes)
    serve(node, lambda channel: RemoteFiles(channel, wanted.store).receive(wanted))
    assert np.array_equal(thaw(wanted), ARRAY)
    damage(named)
    assert not named.verify()


def test_a_file_is_handed_over_as_a_link(node):
    sent, handover = freeze(ARRAY, FileStore(None, near=node.directory)), Handover()
    assert not handover.link(sent)
    handover.open(node.directory)
    assert handover.link(sent) and handover.link(sent)
    assert not handover.link(freeze(-ARRAY, FileStore(None)))  # It is in memory.
    reception = Reception(node, handover.token)
    reception.accept(handover.take())
    assert node.garbage() == [] and handover.take() == []
    assert os.path.samefile(node.get(sent.digest, sent.nbytes).path, sent.path)
    assert os.stat(sent.path).st_nlink == 1


@pytest.mark.parametrize("survivor", ["caller", "node", "next start"])
def test_a_link_that_was_never_announced_goes_with_its_stream(node, survivor):
    handover = Handover()
    handover.open(node.directory)
    assert handover.link(freeze(ARRAY, FileStore(None, near=node.directory)))
    ends = {"caller": handover.close, "node": Reception(node, handover.token).close}
    ends.get(survivor, node.sweep)()
    assert files(node) == set()


def serve(node, scenario):
    async def main():
        server = grpc.aio.server()
        add_file_service(server, node)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            options = [("grpc.enable_http_proxy", 0)]
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
                await scenario(channel)
        finally:
            await server.stop(None)

    asyncio.run(main())


@pytest.mark.parametrize("share_host", [False, True])
@pytest.mark.parametrize("from_node", [False, True])
def test_values_travel_both_ways_and_one_host_reads_in_place(tmp_path, node, share_host, from_node):
    local = FileStore(tmp_path / "peer" if from_node else None)

    async def scenario(channel):
        remote = RemoteFiles(channel, local, share_host=share_host)
        staging = await remote.staging()
        assert (staging is local) == (from_node or not share_host)
        sent = freeze(ARRAY, staging)
        assert files(node) == set()
        await asyncio.gather(remote.send(sent), remote.send(sent))
        arrived = node.get(sent.digest, sent.nbytes)
        assert np.array_equal(thaw(arrived), ARRAY)
        assert files(node) == {sent.digest}

        made = freeze(-ARRAY, node)
        wanted = local.get(made.digest, made.nbytes)
        await remote.receive(wanted)
        assert np.array_equal(thaw(wanted), -ARRAY)
        assert os.path.samefile(wanted.path, made.path) == share_host
        with pytest.raises(FileNotFoundError):
            await remote.receive(local.get("0" * 32, 5))

        shutil.rmtree(node.directory)
        node.directory.mkdir()
        await remote.send(sent)
        assert arrived.verify()

    serve(node, scenario)


@pytest.mark.parametrize("mounted", [False, True])
def test_another_host_shares_nothing_though_it_has_the_same_path(node, monkeypatch, mounted):
    if mounted:
        monkeypatch.setattr(store_module, "_boot_id", lambda: "another host's")
    else:
        (node.directory / node.token).unlink()
    local = FileStore(None)

    async def scenario(channel):
        assert await RemoteFiles(channel, local, share_host=True).staging() is local

    serve(node, scenario)


def test_an_upload_lives_until_it_is_claimed_or_expires(node, monkeypatch):
    async def scenario(channel):
        remote, large = RemoteFiles(channel, FileStore(None)), freeze(ARRAY, FileStore(None))
        await remote.send(large)
        await remote.send(large)
        for _ in range(2):
            assert node.garbage() == []
            node.get(large.digest, large.nbytes)
        assert node.garbage() == [large.digest]
        node.collect([large.digest])
        monkeypatch.setattr(store_module, "LEASE_SECONDS", 0)
        await remote.send(large)
        assert node.garbage() == [large.digest]

    serve(node, scenario)


def test_a_full_node_refuses_an_upload_and_takes_it_later(node):
    async def scenario(channel):
        remote, large = RemoteFiles(channel, FileStore(None)), freeze(ARRAY, FileStore(None))
        with limited(resource.RLIMIT_FSIZE, 1 << 20), pytest.raises(OutOfSpace, match="no room"):
            await remote.send(large)
        assert files(node) == set()
        await remote.send(large)
        assert files(node) == {large.digest}

    serve(node, scenario)


def test_a_damaged_file_is_not_handed_out(node):
    large, local = freeze(ARRAY, node), FileStore(None)
    damage(large)
    wanted = local.get(large.digest, large.nbytes)

    async def scenario(channel):
        with pytest.raises(FileNotFoundError):
            await RemoteFiles(channel, local).receive(wanted)

    serve(node, scenario)
    assert not wanted.present and not large.present


@pytest.mark.parametrize(
    ("digest", "chunks", "cause"),
    [
        ("../outside", [], "not a digest"),
        ("0" * 32, [], "only 0 of 3"),
        ("0" * 32, [b"ab"], "only 2 of 3"),
        ("0" * 32, [b"ab", b"cd"], "more bytes"),
        ("0" * 32, [b"abc"], "checksum"),
    ],
)
def test_a_bad_upload_is_refused_by_cause(node, digest, chunks, cause):
    requests = [pb.UploadRequest(file=pb.FileName(digest=digest, nbytes=3))]
    requests += [pb.UploadRequest(chunk=chunk) for chunk in chunks]

    async def scenario(channel):
        call = FilesStub(channel).Upload()
        for request in requests:
            await call.write(request)
        await call.done_writing()
        with pytest.raises(grpc.aio.AioRpcError, match=cause):
            async for _ in call:
                pass

    serve(node, scenario)
    assert files(node) == set()
