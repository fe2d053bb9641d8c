"""A deep demand goes to the nodes in bulk, evaluates only what is needed, and ends promptly."""

import pytest

from herds_proto.errors import MissingKey, Timeout, TransformError
from tests.sim.chaos import Trial
from tests.sim.crowd import Crowd
from tests.sim.world import simulation

STEPS = 2000


def increment(x):
    return x + 1


def chains(client, *names):
    """Each changes PE at every step, and they are defined in turn."""
    for step in range(1, STEPS + 1):
        for name in names:
            client.transform((name, step, 0), increment, [(name, step - 1, 0)])
    return [(name, STEPS, 0) for name in names]


def kernels_run(world):
    return sum(node.core.administration.status().kernels_run for node in world.nodes)


@pytest.mark.parametrize("npes", [2, 3, 7])
def test_a_chain_across_pes_takes_little_over_a_packet_a_step(npes):
    def script(client):
        for name in ("wanted", "other"):
            client.put((name, 0, 0), 0)
        wanted, _ = chains(client, "wanted", "other")
        client.flush()
        before = world.packets.total()
        assert client.fetch(wanted) == STEPS
        assert world.packets.total() - before < 1.4 * STEPS
        client.close()

    with simulation(0, npes, Crowd) as world:
        world.run(script)
        assert kernels_run(world) == STEPS


@pytest.mark.parametrize(
    ("first", "options", "error"),
    [
        (None, {}, MissingKey),
        (None, {"wait": True, "timeout": 1}, Timeout),
        ("", {}, TransformError),
    ],
)
def test_a_deep_fetch_that_fails_leaves_no_demand_behind(first, options, error):
    def script(client):
        if first is not None:
            client.put(("chain", 0, 0), first)
        with pytest.raises(error):
            client.fetch(*chains(client, "chain"), **options)
        client.task.sleep(2)
        assert not any(node.core.graph.blocked for node in world.nodes)
        client.close()

    with simulation(0, 2) as world:
        world.run(script)
        Trial(world, []).await_quiet()


@pytest.mark.parametrize("seed", range(3))
def test_a_withdrawal_does_not_chase_its_demand_round_a_cycle_for_ever(seed):
    def script(client):
        for step in range(600):
            client.transform(("ring", step, 0), increment, [("ring", (step + 1) % 600, 0)])
        client.flush()
        with pytest.raises(Timeout):
            client.fetch(("ring", 0, 0), timeout=0.008)
        client.task.sleep(4)
        before = world.packets.total()
        client.task.sleep(2)
        assert world.packets.total() == before
        client.close()

    with simulation(seed, 2, Crowd) as world:
        world.run(script)


def test_keys_that_are_defined_anew_are_no_longer_expected():
    def waiter(client):
        with pytest.raises(Timeout):
            client.fetch(*chains(client, "chain"), wait=True, timeout=20)
        client.close()

    def redefiner(client):
        client.task.sleep(3)
        client.drop("chain")
        for step in range(1, STEPS):
            client.transform(("chain", step, 0), increment, args=(step,))
        client.close()

    with simulation(0, 2) as world:
        world.run(waiter, redefiner)
        assert kernels_run(world) == 0
