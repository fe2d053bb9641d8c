"""Large values, little memory, long lives and the stated limits."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import herds
from benchmarks import scale, usage
from herds import KeyRange, Ref
from herds_proto.link import files
from tests.cluster.nodes import Nodes

MIB = 1 << 20
LARGE = np.arange(MIB)


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """A client and a node that move values as if they were on two hosts."""
    with Nodes(tmp_path_factory.mktemp("apart"), 1) as nodes, nodes.start().connect() as cluster:
        yield cluster


def test_tcp_nodes_on_one_host_share_one_file_from_the_first_put(tmp_path, monkeypatch):
    monkeypatch.delattr(files, "read_chunks")
    monkeypatch.delattr(files, "write_chunks")
    monkeypatch.setattr("herds.session.session._FIRST_CONTACT_S", 60)
    with Nodes(tmp_path, 2, copies=1, share_files=True) as nodes:
        with herds.connect(nodes.start().wait_until_ready().peers_file) as cluster:
            key = cluster.put(("large", 0, 0), LARGE)
            assert np.array_equal(cluster.fetch(cluster.transfer_to_remote(key, 1)), LARGE)
        first, second = (next(nodes.data_dir(pe).glob("values/" + "?" * 32)) for pe in range(2))
        assert first.samefile(second)


def test_200_mb_in_a_closure_cross_in_chunks(apart, ns):
    table = np.arange(25_000_000)
    assert apart.fetch(apart.transform((ns, 0, 0), lambda: int(table.sum()))) == table.sum()
    apart.drop(ns)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_small_requests_pass_a_large_transfer(apart, ns, monkeypatch, direction):
    halfway, served = threading.Event(), threading.Event()
    read_chunks, write_chunks = files.read_chunks, files.write_chunks

    async def paused(chunks):
        async for chunk in chunks:
            yield chunk
            halfway.set()
            await asyncio.to_thread(served.wait)

    if direction == "up":
        monkeypatch.setattr(files, "read_chunks", lambda large: paused(read_chunks(large)))
        array = np.arange(4 * MIB)
        define = partial(apart.put, (ns, 0, 0), array)
    else:
        monkeypatch.setattr(files, "write_chunks", lambda to, c: write_chunks(to, paused(c)))
        array = np.ones(4 * MIB)
        define = partial(apart.transform, (ns, 0, 0), np.ones, args=array.shape)
    with ThreadPoolExecutor(1) as thread:
        moving = thread.submit(lambda: apart.fetch(define()))
        try:
            assert halfway.wait(60)
            small = apart.transform((ns, 1, 1), abs, [apart.put((ns, 1, 0), -7)])
            assert apart.fetch(small, timeout=60) == 7
            assert not moving.done()
        finally:
            served.set()
        assert np.array_equal(moving.result(), array)


@pytest.mark.parametrize(
    "parts",
    [
        [LARGE, LARGE[:0].astype(float), LARGE[:5], LARGE[::-2]],
        [LARGE.astype(">i4"), LARGE / 3],
        [LARGE.reshape(-1, 8).T, np.ones((2, MIB // 8), bool)],
        [LARGE, 7],
    ],
    ids=["an empty one", "two types", "rows", "a number"],
)
def test_concat_of_large_arrays(cluster, ns, parts):
    keys = [cluster.put((ns, i, 0), part) for i, part in enumerate(parts)]
    expected = np.concatenate([np.atleast_1d(part) for part in parts if np.size(part)])
    joined = cluster.fetch(cluster.concat((ns, 0, 1), keys))
    np.testing.assert_array_equal(joined, expected, strict=True)


@pytest.mark.parametrize("part", [slice(None), slice(None, None, -1), slice(5, -9, 2)])
@pytest.mark.parametrize("shape", [(MIB,), (1 << 10, 1 << 8, 4), (16, MIB // 16)])
def test_large_ranges_are_joined_and_cut(cluster, ns, shape, part):
    array = LARGE.reshape(shape)
    keys = cluster.put(KeyRange(ns, range(len(array))), array)[part]
    rows = array[part]
    expected = np.concatenate(rows) if rows.ndim > 1 else rows
    joined = cluster.fetch(cluster.concat((ns, 0, 1), keys))
    np.testing.assert_array_equal(joined, expected, strict=True)
    np.testing.assert_array_equal(cluster.fetch(keys), rows, strict=True)
    cluster.drop(ns)


def test_a_node_holds_and_joins_twice_its_memory_limit():
    limit, length = 192 * MIB, 12_500
    count = 2 * limit // (8 * length)

    def part(i):
        return np.arange(i * length, (i + 1) * length)

    with herds.local(1, memory_limit=limit) as cluster:
        with cluster.comm_region():
            keys = [
                cluster.put(("parts", i, 0), part(i))
                if i % 2
                else cluster.transform(("parts", i, 0), part, args=(i,))
                for i in range(count)
            ]
        whole = cluster.fetch(cluster.concat(("whole", 0, 0), keys))
        assert usage.peak_bytes(cluster) < limit
        assert cluster.status()[0].epoch == 1
    assert all(np.array_equal(row, part(i)) for i, row in enumerate(whole.reshape(count, length)))


def test_a_map_makes_more_than_its_node_may_hold():
    limit, length = 192 * MIB, MIB // 2
    with herds.local(1, memory_limit=limit) as cluster:
        with cluster.comm_region():
            keys = cluster.map(KeyRange("rows", range(64)), lambda: np.ones(length))
        assert cluster.fetch(keys[-1]).sum() == length
        assert usage.peak_bytes(cluster) < limit


def test_too_many_keys_are_refused_until_some_go():
    with herds.local(1, memory_limit="64MiB") as cluster:
        for i in range(200_000):
            cluster.put(("many", i, 0), i)
        with pytest.raises(herds.OutOfSpace, match="memory limit"):
            cluster.flush()
        assert cluster.fetch(("many", 100_000, 0)) == 100_000
        cluster.drop("many")
        assert cluster.fetch(cluster.put(("few", 0, 0), 1)) == 1


def live_objects(ctx):
    gc.collect()
    return sys.getallocatedblocks()


def growth(cluster, step, count):
    """The most objects that a node gains in a round of steps, at best in three."""
    readings = []
    for first in range(0, 4 * count, count):
        for i in range(first, first + count):
            step(i)
        readings.append(cluster.run(live_objects))
    return np.diff(readings, axis=0).min(axis=0).max()


def test_loops_and_visitors_leave_nothing_behind():
    def version(v):
        return Ref(("state", 0, v), v % 2)

    def iterate(v):
        cluster.transform(version(v + 1), np.negative, [version(v)])
        cluster.delete(version(v))

    def visit(i):
        with herds.connect(cluster.peers_file) as client:
            keys = [client.transform(("visit", pe, i), abs, args=(-i,)) for pe in range(2)]
            assert client.fetch(keys) == [i, i]
            client.delete(keys)

    with herds.local(2) as cluster:
        cluster.put(version(0), np.ones(1024))
        assert growth(cluster, iterate, 100) < 100
        assert growth(cluster, visit, 40) < 40
        assert list(cluster.keys()) == [version(400)]


def test_sixteen_nodes():
    (report,) = scale.sixteen_nodes(lambda full: full // 100)
    assert report.startswith("all results right")


def test_the_limits_can_be_reached(cluster, ns):
    longest = (ns.ljust(1024, "é"),) * 3
    assert cluster.fetch(cluster.put(longest, 1)) == 1
    one = cluster.put((ns, 0, 0), 1)
    total = cluster.transform((ns, 0, 1), lambda *ones: sum(ones), [one] * 300_000)
    assert cluster.fetch(total) == 300_000
    cluster.drop(ns)
    cluster.delete(longest)


def test_past_a_limit_the_call_is_refused_and_defines_nothing(cluster, ns):
    key, long = (ns, 0, 0), Ref((ns, "x" * 1024, 0), 0)
    with pytest.raises(ValueError, match="limit is 1,024"):
        cluster.put((ns, "x" * 1025, 0), 1)
    with pytest.raises(ValueError, match="limit is 1 TiB"):
        cluster.put(key, np.broadcast_to(0.0, (1 << 37,)))
    with pytest.raises(ValueError, match="limit is 48 MiB"):
        cluster.transform(key, max, [long] * 50_000)
    with pytest.raises(ValueError, match="limit is 48 MiB"):
        cluster.transform(key, max, args=[bytes(200_000)] * 300)
    for endless in (KeyRange(ns, range(10**15)), KeyRange(ns, range(-(2**63), 2**63))):
        for call in (cluster.fetch, cluster.delete, partial(cluster.map, fn=int)):
            with pytest.raises(ValueError, match="limit is 16,777,216 chunks"):
                call(endless)
    assert not cluster.contains(key)
