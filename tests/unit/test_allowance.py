import os

import pytest

from herds_proto.errors import ConfigError
from herds_proto.peers import Peers
from herds_server import allowance


def confine(root, membership, limits):
    texts = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in {**texts, "proc/self/cgroup": membership}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 4096}),
        ("0::/job/step", {"job/memory.max": 4096, "job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 4096}),
    ],
)
def test_memory_is_a_share_of_the_cgroup(tmp_path, membership, limits):
    assert allowance.memory_bytes(2, root=tmp_path) > 1 << 20
    confine(tmp_path, membership, limits)
    assert allowance.memory_bytes(2, root=tmp_path) == 2048
    assert allowance.memory_bytes(2, contained=True, root=tmp_path) == 4096


@pytest.mark.parametrize(
    ("membership", "limits", "shared", "contained"),
    [
        ("0::/", {"cpu.max": "550000 100000"}, 3, 6),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 1),
        ("0::/", {"cpu.max": "max 100000"}, 32, 32),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100}, 2, 4),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 32, 32),
    ],
)
def test_cores_are_a_share_of_the_quota(
    tmp_path, monkeypatch, membership, limits, shared, contained
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    confine(tmp_path, membership, limits)
    assert allowance.cores(2, root=tmp_path) == shared
    assert allowance.cores(2, contained=True, root=tmp_path) == contained


def test_nodes_with_names_of_their_own_may_share_a_host(tmp_path):
    path = tmp_path / "peers.yaml"
    path.write_text("peers: ['a:1', 'b:1', 'c:1']\none_host: true")
    peers = Peers.load(path)
    assert (peers.nodes_on_host(2), peers.local_rank(2)) == (3, 2)
    path.write_text("peers: ['a:1']\none_host: yes")
    with pytest.raises(ConfigError, match="line 2: one_host must be true or false"):
        Peers.load(path)
