"""Ranks that share a host write to each other beside the link, for as long as their run lasts."""

import os

import numpy as np
import pytest

import herds
from tests.cluster.nodes import Nodes


@pytest.fixture(scope="module", params=[True, False], ids=["one host", "apart"])
def pair(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("express") / ("long-" * 30)
    with Nodes(directory, 2, share_files=request.param) as nodes, nodes.start().connect() as client:
        client.run(lambda ctx: ctx.barrier())
        yield nodes, client, request.param


def sockets(nodes):
    return list(nodes.directory.rglob("*.socket"))


def warm_up(ctx):
    for _ in range(4):
        ctx.barrier()


def test_small_letters_leave_the_link_alone_only_on_one_host(pair):
    nodes, cluster, shares = pair

    def program(ctx):
        warm_up(ctx)
        session, told = ctx._session, []
        session.tell = lambda *args, tell=session.tell: (told.append(1), tell(*args))
        try:
            total = sum(ctx.allreduce(step) for step in range(50))
        finally:
            del session.tell
        return total, len(told)

    assert cluster.run(program) == [(2450, 0 if shares else 50)] * 2
    assert not sockets(nodes)


def test_letters_come_in_order_when_they_overtake_or_find_no_room(pair):
    sizes = np.random.default_rng(0).choice([1, 100, 100_000, 900_000], 300, p=[0.5, 0.3, 0.1, 0.1])

    def program(ctx):
        warm_up(ctx)
        mailbox = ctx._traffic._post._mailbox
        for number, size in enumerate(sizes):
            mailbox.send(1 - ctx.pe, number, [memoryview(bytes(size))])
        letters = [mailbox.receive(block=True) for _ in sizes]
        return [(letter.header, len(letter.buffers[0])) for letter in letters]

    assert pair[1].run(program) == [list(enumerate(sizes))] * 2


def test_a_waiting_rank_ends_with_its_run_and_leaves_nothing_open(pair):
    nodes, cluster, _ = pair

    def fails(ctx):
        warm_up(ctx)
        ctx.allreduce(1 // ctx.pe)

    def descriptors(ctx):
        return len(os.listdir("/proc/self/fd"))

    before = cluster.run(descriptors)
    for _ in range(20):
        with pytest.raises(herds.ProgramError, match="ZeroDivisionError"):
            cluster.run(fails)
    assert max(np.subtract(cluster.run(descriptors), before)) < 10
    assert not sockets(nodes)


def test_a_node_that_dies_in_a_run_ends_it_and_removes_its_socket_later(pair):
    nodes, cluster, shares = pair

    def dies(ctx):
        warm_up(ctx)
        if ctx.pe:
            os._exit(1)
        ctx.barrier()

    with pytest.raises(herds.NodeLost):
        cluster.run(dies)
    nodes.processes[1].wait()
    assert len(sockets(nodes)) == shares
    nodes.start(1).wait_until_ready()
    assert cluster.run(lambda ctx: ctx.allreduce(1)) == [2, 2]
    assert not sockets(nodes)
