"""Which device a node takes, and what happens without one."""

import sys

import numpy as np
import pytest

import herds
from herds_proto.peers import Peers
from herds_server.devices.interface import Seat
from herds_server.devices.readers import only_reads
from herds_server.devices.slot import choose


def array_module():
    return herds.context().xp.__name__


def test_auto_takes_what_the_pe_has_and_gpu_never_falls_back(gpus, ns):
    autos = [gpus.transform((ns, pe, 0), array_module, device="auto") for pe in range(3)]
    plain = gpus.transform((ns, 0, 1), array_module)
    assert [name == "numpy" for name in gpus.fetch([*autos, plain])] == [False, False, True, True]

    key = gpus.transform((ns, 2, 1), array_module, device="gpu", retries=2)
    with pytest.raises(herds.DeviceUnavailable, match=r"PE 2 has no GPU \(.*--device cpu"):
        gpus.fetch(key)
    assert gpus.fetch(gpus.transform(key, array_module)) == "numpy"


def test_status_names_each_device(gpus):
    names = [rank.facts.device for rank in herds.inspection.status(gpus)]
    assert [name == "cpu" for name in names] == [False, False, True]
    assert [node.gpu.capacity_bytes for node in gpus.status()] == [1 << 30, 1 << 30, 0]


def test_a_node_loads_nothing_for_a_device_until_it_is_asked_to(cluster, ns):
    loaded = cluster.transform((ns, 0, 0), lambda: [*sys.modules])
    assert {"cupy", "herds_server.devices.memory"}.isdisjoint(cluster.fetch(loaded))


@pytest.mark.parametrize(
    ("device", "complaint"),
    [
        ("gpu", "a device is auto, cpu, cuda:N or package.module:Class, not 'gpu'"),
        ("cuda:99", "cannot use the device cuda:99: "),
        ("nowhere:Chip", "No module named 'nowhere'"),
    ],
)
def test_a_node_does_not_start_without_the_device_that_was_named(device, complaint):
    with pytest.raises(herds.ConfigError, match=complaint):
        herds.local(1, devices=device)


def test_devices_are_dealt_by_local_rank(tmp_path):
    (tmp_path / "peers.yaml").write_text("peers: [a:1, b:1, a:2, b:2, a:3]")
    peers = Peers.load(tmp_path / "peers.yaml")
    assert [peers.local_rank(rank) for rank in range(5)] == [0, 0, 1, 1, 2]
    assert choose("cuda:2, cpu", Seat(1, 2)) == "cpu"
    assert choose("cuda:2", Seat(1, 2)) == "cuda:2"
    with pytest.raises(herds.ConfigError, match="2 devices are named"):
        choose("cpu,cpu", Seat(0, 3))
    with pytest.raises(ValueError, match="must be 2 names"):
        herds.local(2, devices=[0, 1])


def scale(i, x, out):
    out[i] = np.float32(2) * abs(x[i]) / x.shape[0]


def wipe(i, x, out):
    x.flat[i] = 0


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (np.negative, True),
        (lambda x: -x[1:] * 2 + (x[:-1] > 0), True),
        (lambda x, by=2.0: x @ x * by, True),
        (herds.indexed(scale, len, float), True),
        (herds.indexed(wipe, len, float), False),
        (herds.indexed(scale, lambda x: x.sort() or 1, float), False),
        (lambda x: x.sort(), False),
        (lambda x: x * sys, False),
        (np.sort, False),
        (np.frompyfunc(abs, 1, 1), False),
    ],
)
def test_which_kernels_are_trusted_with_the_values_themselves(function, expected):
    class Host:
        xp = np

    assert only_reads(function, [np.ones(2)], Host) is expected
