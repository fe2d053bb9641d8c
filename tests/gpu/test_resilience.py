"""Replicas, validation, deletion, recovery and faults, for values on a device."""

import os
import signal

import numpy as np
import pytest

import herds
from tests.cluster.nodes import Nodes
from tests.cluster.signals import Tally, eventually
from tests.gpu.test_values import chain, on_gpu
from tests.gpu.tools import DEVICE, Counts, environment, is_on_device, ruin_the_context


def noise(*_):
    return herds.context().xp.asarray(np.frombuffer(os.urandom(400_000), np.uint8))


def kill(cluster):
    cluster.flush()
    os.kill(cluster.pids[0], signal.SIGKILL)


def test_replicas_are_compared_on_the_device_bit_for_bit(gpus, ns):
    def flips_a_sign(x):
        return x * (-0.0 if herds.context().replica == 0 else 0.0), x * np.nan

    counts, before = Counts(gpus), gpus.status()[0].mismatches.get(0, 0)
    source = gpus.put((ns, 0, 0), np.ones(4))
    with gpus.comm_region():
        zeros, _ = on_gpu(gpus, [(ns, 0, 1), (ns, 0, 2)], flips_a_sign, source, replicas=3)
    assert counts("kernels", "uploads", "downloads") == (3, 1, 0)
    assert gpus.status()[0].mismatches[0] == before + 1
    assert not np.signbit(gpus.fetch(zeros)).any()

    with pytest.raises(herds.ValidationFailed, match="replicas agreed"):
        gpus.fetch(on_gpu(gpus, (ns, 0, 3), noise, replicas=2, retries=1))


def test_spread_replicas_each_use_their_own_device(gpus, ns):
    counts = Counts(gpus, pe=1)
    _, made = chain(gpus, ns, gpus.put((ns, 0, 0), np.arange(3)), 1)
    options = {"replicas": 2, "spread": True, "validate": is_on_device}
    assert gpus.fetch(on_gpu(gpus, (ns, 0, 2), np.square, made, **options)).tolist() == [1, 4, 9]
    assert counts("kernels") == (1,)
    with pytest.raises(herds.DeviceUnavailable, match="PE 2 has no GPU"):
        gpus.fetch(on_gpu(gpus, (ns, 0, 3), np.square, made, replicas=3, spread=True))


def test_validation_runs_on_the_device_and_cannot_change_the_result(gpus, ns):
    def check(x):
        x -= 2
        return is_on_device(x) and (x == 0).all()

    counts, source = Counts(gpus), gpus.put((ns, 0, 0), np.zeros(4))
    third = on_gpu(gpus, (ns, 0, 1), lambda x: x + herds.context().attempt, source, validate=check)
    assert gpus.fetch(third).tolist() == [2] * 4
    assert counts("downloads") == (1,)


def test_an_exception_fails_its_key_and_nothing_else(gpus, ns):
    epoch = gpus.status()[0].epoch
    _, made = chain(gpus, ns, gpus.put((ns, 0, 0), np.ones(4)), 1)
    with pytest.raises(herds.TransformError, match="ValueError"):
        gpus.fetch(on_gpu(gpus, (ns, 0, 2), lambda x: x.reshape(3), made))
    assert gpus.fetch(made)[0] == 2
    assert gpus.status()[0].epoch == epoch


def test_what_has_left_the_node_or_outlived_its_input_survives_a_kill(start, tmp_path):
    with start(data_dir=tmp_path) as cluster:
        links = chain(cluster, "x", cluster.put(("x", 0, 0), np.zeros(4)), 3)
        fetched = on_gpu(cluster, ("fetched", 0, 0), noise)
        orphan = on_gpu(cluster, ("orphan", 0, 0), np.add, links[1], cluster.put(("in", 0, 0), 5))
        block = herds.KeyRange("block", range(400_000))
        cluster.map(block, noise, vectorized=True, device="gpu")
        seen = cluster.fetch([fetched, links[3], herds.KeyRange("block", range(64))])
        cluster.delete(("in", 0, 0))
        kill(cluster)
        again = cluster.fetch([fetched, links[3], herds.KeyRange("block", range(64))])
        assert all(map(np.array_equal, seen, again))
        assert cluster.fetch(orphan)[0] == 6
        assert cluster.status()[0].gpu.kernels == 0
        assert cluster.fetch(links[2])[0] == 2  # This was only on the device.
        assert cluster.status()[0].gpu.kernels == 2

        # Without their files, results are computed again, and must be what they were.
        steady = on_gpu(cluster, ("steady", 0, 0), lambda: herds.context().xp.ones(50_000))
        cluster.fetch(steady)
        for file in (tmp_path / "rank-0" / "values").glob("?" * 32):
            file.unlink()
        kill(cluster)
        assert cluster.fetch(steady).sum() == 50_000
        with pytest.raises(herds.Diverged):
            cluster.fetch(on_gpu(cluster, ("reader", 0, 0), len, fetched))


def test_a_journal_is_compacted_around_values_that_are_only_on_the_device(start):
    with start() as cluster:
        with cluster.comm_region():
            links = chain(cluster, "x", cluster.put(("x", 0, 0), np.zeros(4)), 2)
        for i in range(20):
            cluster.put(("junk", i, 0), os.urandom(100_000))
        cluster.drop("junk")
        eventually(lambda: cluster.status()[0].journal_bytes < 100_000)
        kill(cluster)
        assert cluster.fetch(links[2])[0] == 2


def wild(x):
    result = x + 1
    ruin_the_context()
    return result


def check_that_a_fault_is_charged_to_its_key(cluster):
    links = chain(cluster, "x", cluster.put(("x", 0, 0), np.zeros(4)), 2)
    last = culprit = on_gpu(cluster, ("culprit", 0, 0), wild, links[-1])
    for step in range(5):
        last = on_gpu(cluster, ("after", 0, step), np.negative, last)
    with pytest.raises(herds.TransformError, match=r"(?i)'culprit'.*made its device fail.*illegal"):
        cluster.fetch(last)
    assert cluster.status()[0].epoch == 3
    on_gpu(cluster, culprit, np.square, links[-1])
    assert cluster.fetch(last)[0] == -4
    assert cluster.status()[0].gpu.waits == 0


def test_a_fault_restarts_a_local_node_and_is_charged_to_its_key(start):
    with start() as cluster:
        check_that_a_fault_is_charged_to_its_key(cluster)


def test_a_fault_restarts_a_plain_node_and_is_charged_to_its_key(tmp_path):
    with Nodes(tmp_path, 1, options=[f"--device={DEVICE}"], env=environment()) as nodes:
        with nodes.start().connect() as cluster:
            check_that_a_fault_is_charged_to_its_key(cluster)
        assert nodes.log(0).count("has failed") == 2


def test_a_fault_that_does_not_recur_fails_nothing(start, tmp_path):
    runs = Tally(tmp_path / "runs")

    def unlucky(x):
        runs.add()
        return wild(x) if runs.count == 1 else x + 1

    with start() as cluster:
        with cluster.comm_region():  # Its exit must notice, though it wants no value.
            _, made = chain(cluster, "x", cluster.put(("x", 0, 0), np.zeros(4)), 1, unlucky)
        assert (runs.count, cluster.status()[0].epoch) == (2, 2)
        assert cluster.fetch(made)[0] == 1
