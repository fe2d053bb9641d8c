"""Faults at the one moment at which they hurt, which random storms seldom find."""

import numpy as np
import pytest

from herds_proto.errors import DuplicateKey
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
