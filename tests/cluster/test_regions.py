"""On a region's exit, all that it defined and all that this spawned has been evaluated."""

import operator

import pytest

import herds
from tests.cluster.signals import Tally, eventually


def tree(ns, leaves, node, depth):
    """Each kernel defines two more on other PEs, and returns without waiting for them."""
    context = herds.context()
    for child in (2 * node, 2 * node + 1) if depth else ():
        context.transform((ns, child, 0), tree, args=(ns, leaves, child, depth - 1), pe=child % 3)
    if not depth:
        leaves.add()


def test_a_region_evaluates_what_it_spawned_and_nothing_else(cluster, ns, tmp_path):
    leaves = Tally(tmp_path / "leaves")
    outside = cluster.transform((ns, 0, 1), leaves.add)
    with cluster.comm_region():
        cluster.transform((ns, 1, 0), tree, args=(ns, leaves, 1, 6))
    assert leaves.count == 64
    assert cluster.inspect(outside).state == "lazy"


def test_a_region_evaluates_what_a_kernel_with_several_outputs_spawned(cluster, ns, tmp_path):
    leaves = Tally(tmp_path / "leaves")
    with cluster.comm_region():
        first, _ = cluster.transform(
            [(ns, 0, 1), (ns, 1, 1)], lambda: (tree(ns, leaves, 1, 2), None)
        )
    assert leaves.count == 4
    assert cluster.fetch(first) is None


def test_regions_nest(cluster, ns):
    with cluster.comm_region():
        outer = cluster.transform((ns, 0, 0), int, [cluster.put((ns, 0, 1), 1)])  # So it waits.
        with cluster.comm_region():
            inner = cluster.transform((ns, 1, 0), int)
        assert [cluster.inspect(ref).state for ref in (outer, inner)] == ["lazy", "stored"]
        late = cluster.transform((ns, 2, 0), int)
        with cluster.comm_region():
            pass
    assert [cluster.inspect(ref).state for ref in (outer, late)] == ["stored", "stored"]


def test_a_region_delivers_transfers_and_concats(cluster, ns):
    source = cluster.transform((ns, 0, 0), int)
    with cluster.comm_region():
        refs = [
            cluster.transfer_to_remote(source, 1),
            cluster.transfer_from_remote(source, 0, as_key=(ns, 2, 0)),
            cluster.concat((ns, 1, 1), [source]),
        ]
    assert {cluster.inspect(ref).state for ref in refs} == {"stored"}


def test_a_region_raises_a_failure_after_evaluating_the_rest(cluster, ns):
    with pytest.raises(herds.TransformError, match="ZeroDivisionError"), cluster.comm_region():
        cluster.transform((ns, 0, 0), operator.floordiv, args=(1, 0))
        good = [cluster.transform((ns, i, 0), int) for i in range(1, 7)]
    assert {cluster.inspect(ref).state for ref in good} == {"stored"}


def test_a_region_raises_a_missing_input(cluster, ns):
    with pytest.raises(herds.MissingKey, match="'absent'"), cluster.comm_region():
        cluster.transform((ns, 0, 0), abs, [(ns, "absent", 0)])


def test_a_region_raises_a_push_of_nothing(cluster, ns):
    with pytest.raises(herds.MissingKey, match=ns), cluster.comm_region():
        cluster.transfer_to_remote((ns, 0, 0), 1)


def test_an_exception_leaves_a_region_at_once(cluster, ns):
    with pytest.raises(KeyError), cluster.comm_region():
        # With an input, since a region's other tasks may start as soon as they are defined.
        lazy = cluster.transform((ns, 0, 1), int, [cluster.put((ns, 0, 0), 1)])
        raise KeyError
    with cluster.comm_region():
        cluster.transform((ns, 1, 0), int)
    assert cluster.inspect(lazy).state == "lazy"


def test_a_programs_region_is_collective(cluster, ns, tmp_path):
    leaves = Tally(tmp_path / "leaves")

    def program(ctx):
        with ctx.comm_region():
            if ctx.pe == 0:
                ctx.transform((ns, 1, 0), tree, args=(ns, leaves, 1, 5))
            with ctx.comm_region():
                ctx.put((ns, "gift", 0), ctx.pe, pe=(ctx.pe + 1) % 3)
            gift = ctx.fetch((ns, "gift", 0))
        return gift, leaves.count

    assert cluster.run(program) == [(2, 32), (0, 32), (1, 32)]


def test_a_rank_may_read_what_another_ranks_kernel_defines(cluster, ns):
    def program(ctx):
        def define():
            herds.context().put((ns, "input", 0), -7, pe=2)

        with ctx.comm_region():
            if ctx.pe == 2:
                ctx.transform((ns, "output", 0), abs, [(ns, "input", 0)])
            if ctx.pe == 0:
                ctx.transform((ns, 0, 0), define)

    cluster.run(program)
    assert cluster.fetch((ns, "output", 0), pe=2) == 7


def test_every_rank_sees_a_failure_in_a_collective_region(cluster, ns):
    def program(ctx):
        try:
            with ctx.comm_region():
                ctx.transform((ns, 0, 0), operator.floordiv, args=(1, ctx.pe))
        except herds.TransformError as error:
            return type(error.__cause__)

    assert cluster.run(program) == [ZeroDivisionError] * 3


def spin():
    while True:
        pass


@pytest.mark.parametrize("ending", ["raises", "leaves"])
def test_a_region_that_ends_early_stops_what_it_started(cluster, ns, ending):
    with herds.connect(cluster.peers_file) as client:
        client.transform((ns, 0, "upload"), spin)  # Only known code on numbers starts early.
        with pytest.raises(ZeroDivisionError), client.comm_region():
            endless = client.transform((ns, 0, 0), spin)
            eventually(lambda: client.inspect(endless).state == "scheduled")
            if ending == "leaves":
                client.close()
                assert cluster.fetch(cluster.transform((ns, 0, 1), int), timeout=30) == 0
            raise ZeroDivisionError
        assert cluster.fetch(cluster.transform((ns, 0, 2), int), timeout=30) == 0
