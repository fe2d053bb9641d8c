"""Faults at the one moment at which they hurt, which random storms seldom find."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from herds import KeyRange
from herds.session import deletion
from herds_proto import ops
from herds_proto.errors import DuplicateKey, NodeLost, Timeout, TransformError
from herds_proto.values import stored
from tests.sim.chaos import Trial
from tests.sim.node import Node
from tests.sim.world import Client, simulation

BIG = np.arange(1000)
KEY = ("big", 0, 0)


def cut_power_keeping_only_the_journal(world, rank):
    """The journal's unsynced records reach the disk; their files and their copies do not."""
    rank.drive.directory("data").open("journal").sync()
    for each in world.ranks:
        each.drive.stored = {digest: True for digest, synced in each.drive.stored.items() if synced}
        world.crash(each, power=True)


@pytest.mark.parametrize(
    "define",
    [
        lambda client: client.put(KEY, BIG),
        lambda client: client.transform(KEY, np.copy, args=(BIG,)),
    ],
    ids=["a value", "an argument"],
)
def test_a_record_that_outlives_its_file_is_made_good_before_flush_returns(define):
    def writer(client):
        define(client)
        client.close()

    def reader(client):
        assert (client.fetch(KEY) == BIG).all()

    with simulation(1, 2) as world:
        world.sleep(0.1)
        owner = world.ranks[0]
        task = Client(world, writer).task
        assert world.clock.run(lambda: owner.node.core.shard.key_count, 1)
        cut_power_keeping_only_the_journal(world, owner)
        assert world.clock.run(lambda: task.done, 10)
        world.wipe(owner)
        world.run(reader)


@pytest.mark.parametrize("away_s", [2.9, 60])
def test_a_flush_gives_a_long_lost_holder_a_moment_to_be_found(away_s):
    def script(client):
        client.put(KEY, 1)
        with pytest.raises(NodeLost) if away_s == 60 else contextlib.nullcontext():
            client.flush()

    with simulation(0, 2, node_timeout=1) as world:
        world.sleep(0.1)
        world.partition({1}, away_s)
        world.clock.after(away_s, world.ranks[0].stir)
        world.sleep(2)
        world.run(script)


def test_a_refusal_is_raised_once_though_its_stream_keeps_breaking():
    def script(client):
        client.put(KEY, 1)
        client.put(KEY, 2)
        with pytest.raises(DuplicateKey):
            client.flush()
        client.flush()
        assert client.fetch(KEY) == 1

    for seed in range(20):
        with simulation(seed, 2) as world:
            world.sleep(0.1)
            for _ in range(6):
                world.clock.after(world.rng.uniform(0, 0.03), world.cut, bool)
            world.run(script)


@pytest.mark.parametrize("in_a_region", [False, True], ids=["fetch", "region"])
def test_a_power_cut_does_not_bring_back_the_failure_of_a_key_defined_anew(in_a_region):
    def script(client):
        client.transform(KEY, abs, args=("not a number",))
        with pytest.raises(TransformError):
            client.fetch(KEY)
        client._session.ask(0, ops.Sync)
        client.put(KEY, 7)
        with client.comm_region() if in_a_region else contextlib.nullcontext():
            reader = client.transform(("reader", 2, 0), int, [KEY])
            client._session.publish()
            for rank in world.ranks[:2]:
                world.crash(rank, power=True)
        assert client.fetch(reader) == 7

    for seed in range(60):
        with simulation(seed, 3) as world:
            world.sleep(0.1)
            world.run(script)


def test_deleting_a_key_while_its_replicas_run_leaves_nothing_behind():
    def waiter(client):
        client.transform(KEY, abs, [("absent", 1, 0)], replicas=2, spread=True)
        with pytest.raises(Timeout):
            client.fetch(KEY, wait=True, timeout=0.1)
        client.close()

    def deleter(client):
        client.task.sleep(0.05)
        client.delete(KEY)
        client.close()

    with simulation(0, 2) as world:
        world.sleep(0.1)
        world.run(waiter, deleter)
        Trial(world, []).await_quiet()


@pytest.mark.parametrize("copied", ["never", "before", "between the rounds"])
def test_no_copy_outlives_a_delete_and_none_is_sought_in_vain(copied, monkeypatch):
    def copy_to_pe_1(client):
        reader = client.transform(("reader", 1, 0), abs, [KEY])
        client.fetch(reader)
        client._session.emit(1, ops.Keep([reader.address]))
        client.flush()

    def script(client):
        address = client.put(KEY, 7).address
        client.flush()
        if copied == "before":
            copy_to_pe_1(client)
            client._session.ask(0, ops.Ping)

        def remove_late(*args):
            if copied == "between the rounds":
                copy_to_pe_1(client)
            remove(*args)

        with monkeypatch.context() as patch:
            patch.setattr(deletion, "_remove", remove_late)
            patch.setattr(deletion, "_await_dropped_copies", last_round)
            client.delete(KEY)
        assert not any(address in node.core.shard.values for node in world.nodes)

    remove, last_round = deletion._remove, mock.Mock(wraps=deletion._await_dropped_copies)
    for seed in range(40):
        with simulation(seed, 2) as world:
            world.sleep(0.1)
            world.delays = (0.3,)
            world.run(script)
    assert last_round.call_count == (0 if copied == "never" else 40)


class SlowNode(Node):
    """Its next plan of errands, or of kernels, takes as long as it is told."""

    def __init__(self, rank):
        super().__init__(rank)
        self.delays = {}

    def execute(self, plan):
        delay = self.delays.pop("errands" if plan.errand else "kernels", 0)
        self.world.clock.after(delay, super().execute, plan)


# Together they are more than one plan may produce.
CUTS = [KeyRange("block", range(first, first + 25_000)) for first in range(1, 51)]


@contextlib.contextmanager
def node_with_a_block():
    with (
        simulation(0, 1, node_kind=SlowNode) as world,
        mock.patch.object(stored, "LARGE_BYTES_MIN", 256 << 10),
    ):
        world.sleep(0.1)
        world.run(lambda c: (c.put(KeyRange("block", range(26_000)), np.arange(26_000)), c.flush()))
        yield world, world.nodes[0].delays


def start_slow_kernel(client, delays):
    delays["kernels"] = 5
    client._session.emit(0, ops.Evaluate(client.transform(("slow", 0, 0), int).address))
    client.flush()


def test_many_reads_of_finished_values_do_not_wait_for_a_kernel():
    def script(client):
        start_slow_kernel(client, delays)
        assert [cut[0] for cut in client.fetch(CUTS)] == list(range(1, 51))
        assert client.inspect(("slow", 0, 0)).state == "scheduled"

    with node_with_a_block() as (world, delays):
        world.run(script)


def test_a_read_that_was_queued_before_a_delete_feeds_no_later_recipe():
    keys = KeyRange("x", range(4))

    def fill(client, value):
        for key in keys:
            client.put(key, value)
        client.flush()

    def reader(client):
        fill(client, 1)
        delays["errands"] = 1
        client.fetch([*CUTS, keys], wait=True)

    def writer(client):
        client.task.sleep(0.2)
        client.delete(keys)
        fill(client, 2)
        client.task.sleep(0.1)
        start_slow_kernel(client, delays)
        assert list(client.fetch(client.concat(("y", 0, 0), keys))) == [2] * 4

    with node_with_a_block() as (world, delays):
        world.run(reader, writer)
