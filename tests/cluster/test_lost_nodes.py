"""A dead or frozen node ends its waiters with `NodeLost`; a busy one does not."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

import herds
from tests.cluster.nodes import Nodes
from tests.cluster.signals import Gate, Tally

PROMISED_S = 10


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_every_waiter_hears_of_a_lost_node(tmp_path, pool, fate):
    def program(ctx):
        ctx.barrier()
        with ctx.comm_region():
            gate.hold() if ctx.pe == 1 else None

    with Nodes(tmp_path, 3, copies=1, node_timeout=1) as nodes, Gate(tmp_path) as gate:
        with nodes.start().connect() as cluster, herds.connect(nodes.peers_file) as newcomer:
            near, far = (cluster.put(("x", pe, 0), pe) for pe in (0, 1))
            reader = cluster.transform(("reader", 0, 0), abs, [far])
            cluster.flush()
            waiters = [pool.submit(cluster.run, program)]
            gate.arrivals.wait()
            getattr(nodes, fate)(1)
            waiters += [
                pool.submit(cluster.fetch, far),
                pool.submit(cluster.fetch, reader),
                pool.submit(newcomer.fetch, far),
                pool.submit(newcomer.run, program),
            ]
            for waiter in waiters:
                with pytest.raises(herds.NodeLost, match="PE 1"):
                    waiter.result(PROMISED_S)
            assert cluster.fetch(near) == 0

            gate.open()
            nodes.thaw(1) if fate == "freeze" else nodes.start(1)
            nodes.wait_until_ready()
            assert cluster.fetch([far, reader]) == [1, 1]
            assert cluster.run(lambda ctx: ctx.allgather(ctx.pe)) == [[0, 1, 2]] * 3


def test_a_kernel_that_holds_the_gil_is_not_taken_for_dead(tmp_path, pool):
    runs = Tally(tmp_path / "runs")

    def hold_gil():
        runs.add()
        ctypes.PyDLL(None).sleep(15)  # Three times the 5 s in which a frozen node is noticed.
        return 1

    with Nodes(tmp_path, 2, node_timeout=1) as nodes, nodes.start().connect() as cluster:
        kept = cluster.put(("kept", 1, 0), "kept")
        cluster.flush()
        busy = cluster.transform(("busy", 1, 0), hold_gil)
        waiter = pool.submit(cluster.fetch, cluster.transform(("reader", 0, 0), abs, [busy]))
        runs.wait()
        with herds.connect(nodes.peers_file) as newcomer:
            assert newcomer.fetch(kept) == "kept"
        assert waiter.result() == 1
        assert runs.count == 1
