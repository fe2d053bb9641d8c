"""Real nodes are killed, frozen, wiped and replaced. Nothing acknowledged may be lost."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import herds
from tests.cluster.nodes import Nodes
from tests.cluster.ordeal import endure, wait_for_copies


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path, 3) as nodes:
        yield nodes.start()


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def unrepeatable(*_):
    return os.urandom(8)


def test_kills_under_load_break_no_promise(nodes):
    verdict = endure(nodes, ["one", "all", "one", "wipe", "two"])
    assert verdict.clean, verdict
    assert verdict.kills == 8 and verdict.acknowledged > 400


def test_the_check_notices_a_loss(tmp_path):
    with Nodes(tmp_path, 2, copies=1) as nodes:
        assert endure(nodes.start(), ["wipe"], clients=1).lost


def test_an_empty_rank_0_takes_over_at_another_address(nodes):
    large = np.arange(100_000)
    with nodes.connect() as cluster:
        cluster.register(len, name="length")
        cluster.put(("large", 0, 0), large)
        drawn = cluster.fetch(cluster.transform(("draw", 0, 0), unrepeatable))
        assert cluster.fetch(cluster.transform(("size", 1, 0), "length", [("large", 0, 0)]))
        cluster.run(lambda ctx: ctx.put(("rank", ctx.pe, 0), ctx.allreduce(1)))
        cluster.flush()
        wait_for_copies(cluster)
        nodes.wipe(0)
        nodes.move(0)
        cluster.put(("meanwhile", 0, 0), "queued")
        nodes.start(0)

        # This client, the peer that pulls, the programs, and the owner whose copy rank 0 holds.
        assert cluster.fetch([("draw", 0, 0), ("meanwhile", 0, 0)]) == [drawn, "queued"]
        assert np.array_equal(cluster.fetch(("large", 0, 0)), large)
        assert cluster.fetch(cluster.transform(("size", 1, 1), "length", [("draw", 0, 0)])) == 8
        assert cluster.run(lambda ctx: ctx.allreduce(ctx.fetch(("rank", ctx.pe, 0)))) == [9] * 3
        cluster.put(("last", 2, 0), large + 1)
        cluster.flush()

        nodes.wipe(2)
        nodes.start(2)
        assert np.array_equal(cluster.fetch(("last", 2, 0)), large + 1)


def test_a_fetch_in_flight_waits_for_its_node_and_for_that_nodes_peer(nodes, tmp_path, background):
    os.mkfifo(gate := tmp_path / "gate")
    with nodes.connect() as cluster:
        cluster.transform(("slow", 1, 0), gate.read_text)
        fetched = background(
            cluster.fetch, cluster.transform(("up", 2, 0), str.upper, [("slow", 1, 0)])
        )
        for rank in (1, 2):
            running = gate.open("w")
            nodes.restart(rank)
            if rank == 1:
                running.close()
        with running:
            running.write("at last")
        assert fetched.result() == "AT LAST"


def test_a_node_that_stays_away_is_named_and_its_return_is_noticed(tmp_path):
    with Nodes(tmp_path, 3, node_timeout=1) as nodes, nodes.start().connect() as cluster:
        source = cluster.put(("a", 1, 0), 5)
        reader = cluster.transform(("a", 2, 0), abs, [source])
        cluster.flush()
        nodes.kill(1)
        cluster.put(("a", 1, 1), "queued")
        for key in (source, reader):
            with pytest.raises(herds.NodeLost, match=f"PE 1 at {nodes.addresses[1]}"):
                cluster.fetch(key)

        # Rank 0 lives, and serves; but without its holder it must call nothing durable.
        with herds.connect(nodes.peers_file) as other:
            assert other.fetch(other.put(("a", 0, 0), "one copy")) == "one copy"
            with pytest.raises(herds.NodeLost, match="PE 1, which holds their second copy"):
                other.flush()
            assert "no second copy" in nodes.log(0)
            nodes.start(1).wait_until_ready()
            assert cluster.fetch([reader, ("a", 1, 1)]) == [5, "queued"]
            wait_for_copies(other)


def test_a_frozen_node_is_lost_until_it_thaws(tmp_path):
    with Nodes(tmp_path, 2) as nodes, nodes.start().connect(node_timeout=0.1) as cluster:
        ref = cluster.put(("a", 1, 0), "kept")
        cluster.flush()
        nodes.freeze(1)
        cluster.put(("a", 1, 1), "sent to the frozen")
        with pytest.raises(herds.NodeLost, match="PE 1"):
            cluster.fetch(ref)
        nodes.thaw(1)
        assert cluster.fetch([ref, ("a", 1, 1)]) == ["kept", "sent to the frozen"]


def test_two_processes_cannot_share_a_rank(nodes, tmp_path):
    with nodes.connect() as cluster:
        ref = cluster.put(("a", 1, 0), "mine")
        cluster.flush()
        elsewhere = [f"--bind=unix:{tmp_path}/.herds/private/rival", f"--data-dir={tmp_path}/rival"]
        for options, cause in [([], "in use by another process"), (elsewhere, "already running")]:
            rival = subprocess.run([*nodes.command(1), *options], capture_output=True, text=True)
            assert rival.returncode == 2 and cause in rival.stderr
        cluster.put(("a", 1, 1), "still mine")
        assert cluster.fetch(ref) == "mine"


def test_a_node_that_was_replaced_while_frozen_stops_when_it_thaws(nodes, tmp_path):
    with nodes.connect() as cluster:
        ref = cluster.put(("a", 1, 0), "kept")
        cluster.flush()
        nodes.freeze(1)
        frozen = nodes.processes.pop(1)
        try:
            nodes.data_dir(1).rename(tmp_path / "another host")
            nodes.move(1)
            nodes.start(1)
            cluster.put(("a", 1, 1), "sent to the frozen")
            cluster.flush()
            frozen.send_signal(signal.SIGCONT)
            assert frozen.wait(30) == 2
        finally:
            frozen.kill()
        assert "another process has taken over rank 1" in nodes.log(1)
        assert cluster.fetch([ref, ("a", 1, 1)]) == ["kept", "sent to the frozen"]


def test_a_local_cluster_restarts_its_nodes_in_the_middle_of_a_long_chain():
    def step(x):
        if x == 50_000 and os.getpid() == victim:
            os.kill(victim, signal.SIGKILL)
        return x + 1

    with herds.local(2) as cluster:
        victim = cluster.pids[0]
        handle = cluster.register(step)
        end = cluster.put(("chain", 0, 0), 0)
        for version in range(1, 100_001):
            end = cluster.transform(("chain", 0, version), handle, [end])
        assert cluster.fetch(end) == 100_000
        assert [node.epoch for node in cluster.status()] == [2, 1]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "spread": True}], ids=["alone", "spread"])
def test_a_kernel_that_keeps_killing_its_node_is_given_up_on(options):
    with herds.local(2) as cluster:
        bystander = cluster.put(("fine", 0, 0), "intact")
        killers = cluster.transform([("bad", 0, 0), ("bad", 1, 0)], die, [bystander], **options)
        with pytest.raises(herds.TransformError, match=r"\('bad', 0, 0\).*3 times"):
            cluster.fetch(cluster.transform(("reader", 1, 0), len, [killers[1]]))
        with pytest.raises(herds.TransformError, match="3 times"):
            cluster.fetch(killers[0])
        assert cluster.status()[0].epoch == 4
        cluster.transform(killers, lambda word: (word, word.upper()), [bystander])
        assert cluster.fetch(("reader", 1, 0)) == 6


def test_a_host_that_a_kernel_keeps_killing_is_outvoted():
    def kernel():
        return die() if herds.context().host == 2 else "agreed"

    with herds.local(3) as cluster:
        ref = cluster.transform(("a", 0, 0), kernel, replicas=3, spread=True)
        assert cluster.fetch(ref) == "agreed"
        assert cluster.status()[0].mismatches == {2: 1}


def test_the_example_gets_the_right_sum_and_shows_what_was_caught():
    example = Path(__file__).parents[2] / "examples" / "resilience.py"
    run = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    total, sound, doomed, bad = run.stdout.splitlines()
    assert f"{sum(i * i for i in range(600_000)):,}" in total
    assert sound == "PE 0: restarts 0, results outvoted 0"
    assert doomed == "PE 1: restarts 1, results outvoted 0"
    assert bad.startswith("PE 2: restarts 0") and 20 <= int(bad.split()[-1]) <= 30
