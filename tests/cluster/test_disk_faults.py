"""Journals and files are cut, flipped and lost under real nodes, and disks fill up."""

import contextlib
import os
import random
import shutil
import subprocess

import numpy as np
import pytest

import herds
from herds import KeyRange
from tests.cluster.nodes import Nodes
from tests.cluster.ordeal import eventually, wait_for_copies

MIB = 1 << 20


@pytest.fixture
def pair(tmp_path):
    with Nodes(tmp_path, 2) as nodes:
        yield nodes.start()


@pytest.fixture
def alone(tmp_path):
    with Nodes(tmp_path, 1) as nodes:
        yield nodes.start()


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 4
    path.unlink()  # A value's file is read-only.
    path.write_bytes(content)


def value_files(nodes, rank):
    paths = (nodes.data_dir(rank) / "values").iterdir()
    return [path for path in paths if path.is_file() and not path.suffix]


@pytest.mark.parametrize("harm", [os.truncate, flip], ids=["cut", "flipped"])
def test_a_damaged_journal_is_repaired_from_its_copy(pair, harm):
    rng, journal, known = random.Random(1), pair.data_dir(0) / "journal", {}
    with pair.connect() as cluster:
        for version, place in enumerate([0, rng.random(), 1]):
            for index in range(0, 100, 2):
                known[cluster.put(("a", index, version), index)] = index
            drawn = cluster.transform(("draw", 0, version), os.urandom, args=(8,))
            known[drawn] = cluster.fetch(drawn)
            cluster.flush()
            pair.kill(0)
            harm(journal, int(place * (journal.stat().st_size - 1)))
            pair.start(0)
            assert cluster.fetch(list(known)) == list(known.values())


def test_without_a_copy_a_torn_tail_is_cut_and_damage_is_refused(alone):
    journal = alone.data_dir(0) / "journal"
    with alone.connect() as cluster:
        ref = cluster.put(("a", 0, 0), "kept")
        cluster.flush()
        alone.kill()
        with journal.open("ab") as file:
            file.write(b"\x40\0\0\0\xbf\xff\xff\xff\x01half a rec")
        alone.start()
        assert cluster.fetch(ref) == "kept"
    alone.kill()
    flip(journal, journal.read_bytes().index(b"kept"))
    damaged = journal.read_bytes()
    assert alone.start().processes[0].wait(30) == 2
    assert f"{journal} is damaged at offset" in alone.log(0)
    assert journal.read_bytes() == damaged


@pytest.mark.parametrize("harm", ["wiped", "flipped"])
def test_large_values_come_back_from_the_copy_or_by_lineage(pair, harm):
    def scaled(array):
        herds.context().put(("child", 0, 0), "once")
        return 2 * array

    def words(_):  # Its pickle differs from process to process.
        return {f"word {i}" for i in range(40_000)}

    source = np.arange(100_000)
    with pair.connect() as cluster:
        refs = [cluster.put(("a", 0, 0), source)]
        for version, kernel in enumerate([np.negative, scaled, words], 1):
            refs.append(cluster.transform(("a", 0, version), kernel, refs[:1]))
        refs += cluster.transform([("b", 0, 0), ("b", 1, 0)], np.divmod, refs[:1], args=(7,))
        refs.append(cluster.map(KeyRange("c", range(0, 4, 2)), np.square, refs[:1]))
        before = cluster.fetch(refs)
        cluster.delete(("child", 0, 0))
        compact(cluster)

        pair.kill(0)
        if harm == "wiped":
            pair.wipe(0)
        else:
            for path in value_files(pair, 0):
                flip(path, 50_000)
        pair.start(0)
        assert cluster.inspect(refs[1]).state == "lazy"
        np.testing.assert_equal(cluster.fetch(refs), before)
        assert not cluster.contains(("child", 0, 0))


def compact(cluster):
    """Have rank 0 rewrite its journal, and its holder take the new one."""
    garbage = [cluster.put(("garbage", 0, i), bytes(200_000)) for i in range(10)]
    cluster.delete(garbage)
    eventually(lambda: cluster.status()[0].journal_bytes < MIB)
    cluster.put(("compacted", 0, 0), True)
    cluster.flush()
    wait_for_copies(cluster)


def test_a_lost_value_that_comes_out_differently_has_diverged(alone):
    def noise():
        return np.random.default_rng().random(50_000)

    with alone.connect() as cluster:
        seen, unseen = (cluster.transform(("noise", i, 0), noise) for i in range(2))
        seeded = cluster.transform(("seeded", 0, 0), lambda: herds.context().rng.random(50_000))
        stored = cluster.put(("stored", 0, 0), np.ones(50_000))
        with cluster.comm_region():
            cluster.transform(("size", 0, 0), len, [unseen])
        _, replayable = cluster.fetch([seen, seeded])
        alone.kill()
        for path in value_files(alone, 0):
            path.unlink()
        alone.start()

        assert np.array_equal(cluster.fetch(seeded), replayable)
        assert len(cluster.fetch(unseen)) == 50_000
        with pytest.raises(herds.HerdsError, match=r"missing or damaged.*Put the value again"):
            cluster.fetch(stored)
        for _ in range(2):
            with pytest.raises(herds.Diverged, match=r"\('noise', 0, 0\)"):
                cluster.fetch(seen)
            compact(cluster)
            alone.restart()
        cluster.put(seen, "a second value")
        with pytest.raises(herds.DuplicateKey):
            cluster.flush()
        cluster.delete(seen)
        assert cluster.fetch(cluster.put(seen, "anew")) == "anew"


def churn_numbers(cluster, version):
    return [cluster.put(("churn", 0, i), version) for i in range(25_000)]


def churn_strings(cluster, version):
    return [cluster.put(("churn", 0, i), f"{version:250}") for i in range(6000)]


def churn_long_keys(cluster, version):
    return [cluster.put(("churn", 0, f"{i:1000}"), version) for i in range(1000)]


def churn_failures(cluster, version):
    def fail():
        raise ValueError("why " * 5000)

    with contextlib.suppress(herds.TransformError), cluster.comm_region():
        refs = [cluster.transform(("churn", 0, i), fail) for i in range(30)]
    return refs


def churn_outputs(cluster, version):
    refs = [("churn", 0, i) for i in range(30)]
    cluster.fetch(cluster.transform(refs, lambda: [bytes(50_000)] * 30))
    return refs


def churn_names(cluster, version):
    """Each step leaves enough for a compaction, wherever the last one fell."""
    for part in (bytes(200_000), bytes(210_000), b""):
        cluster.register(lambda a=part, b=part, c=part, d=part, e=part, f=part: 0, name="churn")
    return []


def churn_files(cluster, version):
    refs = [cluster.put(("churn", 0, i), np.full(100_000, i + 10 * version)) for i in range(3)]
    refs.append(cluster.transform(("churn", 1, 0), np.negative, refs[:1]))
    cluster.fetch(refs)
    return refs


def test_disk_stays_proportional_to_the_live_keys(pair):
    def used():
        files = [path for rank in range(2) for path in pair.data_dir(rank).rglob("*")]
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in files if path.name != "ballast")
        return float("inf")

    churns = [churn_numbers, churn_strings, churn_long_keys, churn_failures]
    churns += [churn_outputs, churn_names, churn_files]
    with pair.connect() as cluster:
        live = cluster.put(KeyRange("live", range(1000)), np.arange(1000))
        for version, churn in enumerate(churns):
            cluster.delete(churn(cluster, version))
            cluster.flush()
            print(churn.__name__)
            eventually(lambda: used() < 1.5 * MIB)
        pair.restart()
        assert cluster.fetch(live).tolist() == list(range(1000))
        assert not list(cluster.keys("churn"))


@pytest.fixture
def cramped(tmp_path):
    """Two nodes. Rank 0 has a disk of 48 MiB, of which its two ballasts take 32."""
    with Nodes(tmp_path, 2) as nodes:
        disk = nodes.data_dir(0)
        disk.mkdir(parents=True)
        command = ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", disk]
        if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("mounting is not allowed here")
        try:
            yield nodes.start()
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


def fill(cluster, index, nbytes):
    """Put values until one is refused, and return those that were acknowledged."""
    acknowledged = {}
    with pytest.raises(herds.OutOfSpace):
        for version in range(1000):
            ref = cluster.put(("filler", index, version), value := os.urandom(nbytes))
            cluster.flush()
            acknowledged[ref] = value
    return acknowledged


def accepts(cluster, key, value):
    with contextlib.suppress(herds.OutOfSpace):
        cluster.put(key, value)
        cluster.flush()
        return True
    return False


@pytest.mark.parametrize("nbytes", [200_000, 2 * MIB], ids=["records", "files"])
@pytest.mark.parametrize("rank", [0, 1], ids=["own disk", "holder's disk"])
def test_a_full_disk_loses_nothing_and_delete_frees_it(cramped, rank, nbytes):
    with cramped.connect() as cluster:
        kept = cluster.put(("kept", rank, 0), "intact")
        acknowledged = fill(cluster, rank, nbytes)
        assert len(acknowledged) * nbytes > 8 * MIB
        cramped.restart(0)
        assert cluster.fetch(list(acknowledged)) == list(acknowledged.values())
        cluster.drop("filler")
        value = os.urandom(nbytes)
        eventually(lambda: accepts(cluster, ("after", rank, 0), value))
        cramped.restart()
        assert cluster.fetch([kept, ("after", rank, 0)]) == ["intact", value]


def test_a_result_that_finds_no_room_is_computed_once_there_is(cramped):
    with cramped.connect() as cluster:
        fill(cluster, 0, 2 * MIB)
        ref = cluster.transform(("result", 0, 0), np.ones, args=(MIB // 2,))
        with pytest.raises(herds.OutOfSpace):
            cluster.fetch(ref)
        cluster.drop("filler")
        eventually(lambda: not value_files(cramped, 0))
        assert cluster.fetch(ref).sum() == MIB // 2


def test_more_keys_than_the_ballast_could_name_can_be_dropped_from_a_full_disk(cramped):
    disk = cramped.data_dir(0)
    subprocess.run(["mount", "-o", "remount,size=80m", disk], check=True)
    with cramped.connect() as cluster:
        with pytest.raises(herds.OutOfSpace):
            for batch in range(200):
                for i in range(500):
                    cluster.put(("filler", 0, f"{batch} {i:1000}"), None)
                cluster.flush()
        cluster.drop("filler")
        eventually(lambda: accepts(cluster, ("after", 0, 0), "room"))
