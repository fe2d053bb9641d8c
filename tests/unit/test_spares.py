"""A dead value's file is written over only if nobody can still see it."""

import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from herds_proto.values import FileStore, draft, freeze, spares, thaw

SMALL, STREAMED = 300_000, 5_000_000  # Elements: one thread writes the first, two the second.


@pytest.fixture
def node(tmp_path):
    store = FileStore(tmp_path / "node", spare_bytes=1 << 30)
    if not store.spares._is_safe:
        pytest.skip("this file system does not tell when a file is mapped")
    return store


def leave_spare(node, count, look=lambda large: None):
    """Store and delete a value. Gives what `look` made of it, and the spare's path."""
    seen = look(freeze(np.arange(count), node))
    node.collect(node.garbage())
    return seen, next((node.directory / "spares").iterdir(), None)


@pytest.mark.parametrize("by_client", [False, True])
@pytest.mark.parametrize("change", [-70_001, 0, 70_001])
@pytest.mark.parametrize("count", [SMALL, STREAMED])
def test_the_next_value_takes_the_file(node, count, change, by_client):
    _, spare = leave_spare(node, count)
    pinned = os.open(spare, os.O_PATH)  # Keeps the inode's number from reuse, yet opens nothing.
    array = -np.arange(count + change)
    large = freeze(array, FileStore(None, near=node.directory) if by_client else node)
    assert os.path.samestat(os.stat(large.path), os.fstat(pinned))
    assert large.verify()
    assert np.array_equal(thaw(large), array)
    os.close(pinned)


@pytest.mark.parametrize("by_client", [False, True])
@pytest.mark.parametrize("change", [-70_001, 70_001])
def test_a_spare_that_a_client_resized_fits_the_next_value(node, change, by_client):
    _, spare = leave_spare(node, SMALL)
    client = FileStore(None, near=node.directory)
    assert freeze(np.ones(SMALL + change), client).path is not None
    array = -np.arange(SMALL)
    large = freeze(array, client if by_client else node)
    assert spare.exists() == by_client
    assert large.verify()
    assert np.array_equal(thaw(large), array)


@pytest.mark.parametrize("page_offset", [0, 16, 4000])
@pytest.mark.parametrize("can_populate", [True, False])
@pytest.mark.parametrize("helpers", [0, 1, 3])
def test_a_spare_is_written_over_whole_however_it_is_copied(
    node, monkeypatch, page_offset, can_populate, helpers
):
    monkeypatch.setattr(draft, "_HELPERS", helpers)
    leave_spare(node, STREAMED)
    if not can_populate:
        monkeypatch.setattr(draft, "_MADV_POPULATE_WRITE", -1)
    room = -np.arange(STREAMED + 512)
    array = room[(page_offset - room.ctypes.data) % 4096 // 8 :][:STREAMED]
    large = freeze(array, node)
    assert not node.spares.any
    assert large.verify()
    assert np.array_equal(thaw(large), array)


@pytest.mark.parametrize("by_client", [False, True])
def test_a_helper_that_outlives_an_interrupted_write_harms_no_other_value(
    node, monkeypatch, by_client
):
    store = FileStore(None, near=node.directory) if by_client else node
    leave_spare(node, STREAMED)
    stalled, resume, ended = threading.Event(), threading.Event(), threading.Event()

    def checksum(self, extent):
        if stalled.is_set():
            raise KeyboardInterrupt

    def help_late(job):
        take, do = job.args
        item = take()  # The copy of the second half.
        stalled.set()
        threading.Thread(target=lambda: (resume.wait(), do(item), ended.set())).start()

    def helpers(pid):
        return [SimpleNamespace(put=help_late)]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(draft.Checksum, "add_within_block", checksum)
        patch.setattr(draft, "_HELPERS", 3)
        patch.setattr(draft, "_helpers", helpers)
        freeze(np.ones(STREAMED, int), store)
    large = freeze(array := -np.arange(STREAMED), store)
    resume.set()
    ended.wait()
    assert np.array_equal(thaw(large), array)


def test_a_forked_child_keeps_no_spare_mapped(node):
    leave_spare(node, STREAMED)
    client = FileStore(None, near=node.directory)
    freeze(np.ones(STREAMED), client)
    if (child := os.fork()) == 0:
        os._exit(str(node.directory) in Path("/proc/self/maps").read_text())
    assert os.waitpid(child, 0)[1] == 0


def test_a_mapped_file_is_left_alone(node):
    mapped, spare = leave_spare(node, SMALL, thaw)
    assert not spare.samefile(freeze(-np.arange(SMALL), node).path)
    assert np.array_equal(mapped, np.arange(SMALL))


def test_a_file_that_another_node_shares_is_left_alone(node, tmp_path):
    other = FileStore(tmp_path / "other")

    def share(large):
        other.adopt(shared := other.get(large.digest, large.nbytes), Path(large.path))
        return shared

    shared, _ = leave_spare(node, SMALL, share)
    freeze(-np.arange(SMALL), node)
    assert shared.verify()


def test_two_takers_get_two_files(node):
    leave_spare(node, SMALL)
    clients = [FileStore(None, near=node.directory) for _ in range(2)]
    values = [freeze(np.full(SMALL, i), client) for i, client in enumerate(clients)]
    assert all(large.verify() for large in values)


@pytest.mark.parametrize("by_client", [False, True])
@pytest.mark.parametrize("look", [thaw, lambda large: large])
def test_a_writer_that_keeps_its_mapping_spares_what_is_still_read(node, by_client, look):
    writer = FileStore(None, near=node.directory) if by_client else node
    leave_spare(node, STREAMED)
    seen = look(freeze(np.full(STREAMED, 1), writer))
    node.collect(node.garbage())
    for step in range(2, 5):
        large = freeze(np.full(STREAMED, step), writer)
        assert large.verify() and (thaw(large) == step).all()
        del large
        node.collect(node.garbage())
    assert (thaw(seen) == 1).all()


def test_spares_go_after_a_while(node, monkeypatch):
    monkeypatch.setattr(spares, "KEPT_SECONDS", 600)
    leave_spare(node, SMALL)
    node.spares.decay()
    assert node.spares.any
    monkeypatch.setattr(spares, "KEPT_SECONDS", 0)
    node.spares.decay()
    assert not node.spares.any
