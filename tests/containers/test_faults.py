"""Containers fail under busy clients. Nothing acknowledged may be lost, and no call may hang."""

import functools

import numpy as np
import pytest

import herds
from tests.cluster.ordeal import endure, eventually


@pytest.fixture(autouse=True)
def emptied(project):
    yield
    project.wait_until_ready()
    with project.connect() as cluster:
        for namespace in {ref.key.namespace for ref in cluster.keys()}:
            cluster.drop(namespace, dependents=True)


def survives(project, *blows):
    verdict = endure(project, blows, clients=2)
    assert verdict.clean, verdict
    assert verdict.acknowledged > 0 and verdict.blows.total() == len(blows)


def epochs(project):
    return np.array([rank.status.epoch for rank in project.ranks()])


def test_a_killed_container(project):
    def kill():
        project.node(0).kill()
        project.node(0).wait()
        project.node(0).start()

    before = epochs(project)
    survives(project, kill)
    assert list(epochs(project) - before) == [1, 0, 0, 0]


def test_the_engine_restarts_a_node_that_dies(project):
    def crash():
        project.node(1).exec_run(["sh", "-c", f"kill -9 {project.ranks()[1].facts.pid}"])

    before = project.node(1).attrs["RestartCount"]
    survives(project, crash)
    assert project.node(1).attrs["RestartCount"] == before + 1


def test_a_container_removed_with_its_volume(project):
    def replace():
        project.node(2).remove(force=True)
        project.volume(2).remove()
        project.compose("up", "--detach")

    survives(project, replace)


def test_a_container_cut_off_and_let_back(project):
    def cut_and_heal():
        project.network.disconnect(project.node(3))
        try:
            with pytest.raises(herds.NodeLost, match="PE 3"):
                with project.connect(node_timeout=0.5) as cluster:
                    cluster.contains(("any", 3, 0))
            eventually(lambda: "second copy" in project.ranks()[2].trouble)
        finally:
            project.network.connect(project.node(3), aliases=["node3"])

    before = epochs(project)
    survives(project, cut_and_heal)
    assert list(epochs(project)) == list(before)


def test_two_containers_come_back_on_each_others_addresses(project):
    def swap():
        addresses = {rank: project.address(rank) for rank in (1, 3)}
        # The engine gives out the lowest address that is free.
        lower, higher = sorted(addresses, key=lambda rank: int(addresses[rank].split(".")[-1]))
        project.compose("kill", "node1", "node3")
        project.node(higher).start()
        eventually(lambda: project.ranks()[higher].state != "down")
        project.node(lower).start()
        assert (project.address(1), project.address(3)) == (addresses[3], addresses[1])

    survives(project, swap)


def test_a_rolling_restart(project):
    def restart(rank):
        project.node(rank).stop()
        assert project.node(rank).attrs["State"]["ExitCode"] == 0
        project.node(rank).start()

    before = epochs(project)
    survives(project, *(functools.partial(restart, rank) for rank in range(4)))
    assert list(epochs(project) - before) == [1, 1, 1, 1]


def test_down_then_up(project):
    def down_then_up():
        project.compose("down")
        project.compose("up", "--detach")

    before = {project.node(rank).id for rank in range(4)}
    survives(project, down_then_up)
    assert not before & {project.node(rank).id for rank in range(4)}


def test_a_container_holds_twice_its_memory(project, ns):
    limit = 256 << 20
    sizes = [100_000] * (limit // 100_000) + [16 << 20] * 16  # Those that spill, and files.
    project.compose("up", "--detach", "--no-deps", "node3", HERDS_MEMORY=str(limit))
    try:
        project.wait_until_ready()
        assert project.ranks()[3].facts.memory_limit_bytes == limit
        with project.connect() as cluster:
            keys = [
                cluster.put((ns, index, 0), np.full(size // 8, index), pe=3)
                for index, size in enumerate(sizes)
            ]
            sums = [cluster.transform((ns, key.key.index, 1), np.sum, [key], pe=3) for key in keys]
            assert cluster.fetch(sums) == [index * (size // 8) for index, size in enumerate(sizes)]
            cluster.drop(ns, dependents=True)
        node = project.node(3).attrs
        assert (node["RestartCount"], node["State"]["OOMKilled"]) == (0, False)
    finally:
        project.compose("up", "--detach", "--no-deps", "node3")
