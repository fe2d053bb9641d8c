"""`herdsctl` makes, starts, watches and stops a cluster, and works on with part of one."""

import os
import signal
import socket
import subprocess
import sys
import urllib.request

import psutil
import pytest

import herds
from herds_cli.background import LOG_BYTES_MAX
from herds_cli.ctl import COMMANDS
from herds_proto.peers import Peers
from tests.cluster.ctl import Ctl
from tests.cluster.nodes import Nodes
from tests.cluster.signals import eventually


@pytest.fixture
def ctl(tmp_path):
    return Ctl(tmp_path / "peers.yaml")


@pytest.fixture
def nodes(tmp_path, ctl):
    """Two ranks' addresses, with nothing running."""
    with Nodes(tmp_path, 2) as nodes:
        yield nodes
        nodes.kill()
        ctl("down")


def test_init_on_this_machine(ctl):
    ctl("init", "--nodes", 3)
    peers = Peers.load(ctl.peers_file)
    assert (len(peers.addresses), peers.nodes_on_host(0), peers.copies) == (3, 3, 2)
    credentials = peers.state_dir / "credentials.pem"
    secret = credentials.read_bytes()
    assert credentials.stat().st_mode & 0o777 == 0o600
    assert "--force" in ctl.error("init")
    ctl("init", "-n", 1, "--port", 9000, "--force")
    assert Peers.load(ctl.peers_file).addresses == ("127.0.0.1:9000",)
    assert credentials.read_bytes() == secret


def test_init_on_hosts(ctl):
    ctl("init", "--hosts", "a,b:9\r\na", "--hosts", "[::1]", "--copies", 1)
    peers = Peers.load(ctl.peers_file)
    assert (peers.addresses, peers.copies) == (("a:7400", "b:9", "a:7401", "[::1]:7400"), 1)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--hosts", "a,a:7400"], "duplicate address a:7400"),
        (["--hosts", 'a"#'], "neither a host name"),
        (["--nodes", 1, "--copies", 2], "only one node"),
        (["--port", 65535], "65536"),
    ],
)
def test_init_writes_nothing_invalid(ctl, tmp_path, options, complaint):
    assert complaint in ctl.error("init", *options)
    assert not any(tmp_path.iterdir())


def test_a_clusters_life(ctl, nodes):
    assert "Connection refused" in ctl.json("status", code=3)["ranks"][0]["reason"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ctl("up", 1, "--device", "cpu", "--metrics-port", port - 1)
    assert ctl("up").count("is up") == 1
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as metrics:
        assert b"herds_" in metrics.read()
    assert ctl("up").count("already") == 2
    ctl("put", "a,1,0", 5)
    before = ctl.json("status")["ranks"]
    assert [(r["state"], r["keys"], r["second_copy"]) for r in before] == [
        ("up", 0, "current"),
        ("up", 1, "current"),
    ]
    assert ctl.json("health")["healthy"]

    ctl("restart", 1)
    ctl("health")
    os.kill(before[0]["pid"], signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(before[0]["pid"]))
    ctl("health", "--wait", 60)
    after = ctl.json("status")["ranks"]
    assert [rank["epoch"] for rank in after] == [2, 2]
    assert ctl("get", "a,1,0") == "5\n"

    assert ctl("down").count("has stopped") == 2
    assert not any(psutil.pid_exists(rank["pid"]) for rank in after)
    assert (nodes.data_dir(1) / "node.log").read_text().count("serving") == 2
    assert "Nothing was running" in ctl("down")


def test_up_waits_for_no_other_host(ctl, nodes):
    assert "waits for rank 1" in ctl("up", 0)
    log = nodes.data_dir(0) / "node.log"
    with log.open("ab") as output:
        output.write(b"." * LOG_BYTES_MAX + b"the end")
    older = log.with_name("node.log.1")
    eventually(lambda: older.exists() and b"the end" in older.read_bytes())
    assert log.stat().st_size < 1000
    assert [r["state"] for r in ctl.json("status", code=3)["ranks"]] == ["starting", "down"]
    assert "no rank 2" in ctl.error("up", 2)


def test_up_starts_no_other_hosts_nodes(ctl):
    ctl("init", "--hosts", "192.0.2.1")  # Reserved for documentation, so it cannot be bound.
    assert "no address of this host" in ctl.error("up")


def test_up_says_why_a_node_cannot_start(ctl, nodes):
    with socket.create_server(("127.0.0.1", int(nodes.addresses[0].split(":")[1]))):
        assert "already in use" in ctl.error("up", 0)
    assert "tpu" in ctl.error("up", 0, "--device", "tpu")
    assert "Nothing was running" in ctl("down")


def test_nodes_that_were_started_otherwise(ctl, nodes):
    with nodes.start().connect() as cluster:
        cluster.put(("a", 1, 0), 1)
        cluster.transform(("a", 0, 0), abs, [("a", 1, 0)])
    assert "did not start it" in ctl.error("down")
    ctl("restart", 1)
    assert nodes.running(1) and ctl.json("status")["ranks"][1]["epoch"] == 2

    nodes.kill(1)
    status = ctl.result("status", code=3)
    assert [line.split()[2] for line in status.stdout.splitlines()] == ["STATE", "up", "down"]
    assert "Rank 1 is down" in status.stderr
    eventually(lambda: "unreachable" in ctl("status", code=3))
    assert "second copy is unreachable" in ctl("health", 0, code=1)
    listing = ctl.json("keys", code=3)
    assert ([key["key"] for key in listing["keys"]], listing["missing"]) == (["a,0,0"], [1])
    assert ctl.json("why", "a,0,0", code=3)["causes"][0]["kind"] == "unreachable"
    assert "a,1,0 on PE 1  unreachable" in ctl("graph", "a,0,0", code=3)
    assert "a,1,0 on PE 1  unreachable" in ctl("describe", "a,0,0", code=3)
    assert "Rank 1 is missing" in ctl.result("transforms", code=3).stderr
    assert "cannot be told" in ctl.error("restart", 1)


def test_restart_in_a_local_cluster():
    with herds.local(1) as cluster:
        cluster.put(("a", 0, 0), 1)
        assert herds.inspection.restart(cluster, 0).status.epoch == 2
        assert cluster.fetch(("a", 0, 0)) == 1


def test_no_peers_file(ctl):
    assert "cannot read the peers file" in ctl.error("status")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(ctl, command):
    assert f"herdsctl {command}" in ctl(command, "--help").partition("Example")[2]


def test_help_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "herds_cli.ctl", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "click" in imports and not {"numpy", "grpc", "rich"} & set(imports)
