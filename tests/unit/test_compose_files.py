"""The Compose files and their first container's work, as far as those need no engine."""

import shlex
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from herds_cli import compose_setup
from herds_proto.peers import Peers
from tests.cluster.ctl import Ctl

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def ctl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Ctl("peers.yaml")


def services():
    return yaml.safe_load(Path("docker-compose.yml").read_text())["services"]


def set_up():
    """Run the command of the `setup` service, with ./volume for its volume."""
    Path("volume").mkdir(exist_ok=True)
    options = [word for word in shlex.split(services()["setup"]["command"]) if word[:2] == "--"]
    directories = [str(Path.cwd()), "volume"]
    return CliRunner().invoke(compose_setup.main, options + directories, catch_exceptions=False)


def credentials():
    return {Path(side, ".herds/credentials.pem").read_bytes() for side in (".", "volume")}


def test_the_committed_files_are_those_for_four_nodes(ctl):
    assert "HERDS_SOURCE" in ctl("init", "--compose", 4)
    for name in ("docker-compose.yml", "docker-compose.gpu.yml"):
        assert Path(name).read_text() == (REPOSITORY / name).read_text()
    assert "--force" in ctl.error("init", "--compose", 2)


@pytest.mark.parametrize("count", [1, 11])
def test_each_rank_is_published_where_the_host_looks_for_it(ctl, count):
    ctl("init", "--compose", count, "--port", 9000)
    assert set_up().exit_code == 0
    outside, inside = Peers.load("peers.yaml"), Peers.load("volume/peers.yaml")
    assert (len(services()), inside.copies) == (count + 1, min(count, 2))
    assert inside.nodes_on_host(0) == count and not inside.share_files
    for rank in range(count):
        node = services()[inside.address(rank).host]
        assert f"--rank={rank}" in node["command"].split()
        assert node["ports"] == [f"{outside.address(rank)}:{inside.address(rank).port}"]


@pytest.mark.parametrize(
    ("options", "complaint", "code"),
    [
        ("--compose 1 --copies 2", "two nodes", 1),
        ("--compose 2 --port 65535", "not 2 ports", 1),
        ("--compose 2 --hosts a,b", "neither", 2),
    ],
)
def test_nothing_invalid_is_written(ctl, tmp_path, options, complaint, code):
    assert complaint in ctl.error("init", *options.split(), code=code)
    assert not list(tmp_path.iterdir())


def test_the_hosts_credentials_and_edits_outlast_the_next_start(ctl):
    ctl("init", "--compose", 2)
    set_up()
    (first,) = credentials()
    with open("peers.yaml", "a") as file:
        file.write("node_timeout: 5\n")
    set_up()
    assert credentials() == {first} and Peers.load("peers.yaml").node_timeout == 5

    Path(".herds/credentials.pem").unlink()
    ctl("init", "--compose", 3, "--force")
    set_up()
    (second,) = credentials()
    assert second != first and len(Peers.load("peers.yaml").addresses) == 3
    assert Path("volume/.herds/credentials.pem").stat().st_mode & 0o777 == 0o600


def test_another_clusters_peers_file_is_left_alone(ctl):
    ctl("init", "--hosts", "a,b")
    ctl("init", "--compose", 2)
    assert "./peers.yaml describes another cluster" in set_up().stderr
    assert Peers.load("peers.yaml").addresses == ("a:7400", "b:7400")
