"""What `docker compose up --wait` leaves a user with."""

import json
import os
import stat

import docker
import networkx as nx
import numpy as np
import pytest

import herds
from herds import apps, sparse
from tests.containers.project import herdsctl


def test_the_nodes_are_healthy_unprivileged_and_published_on_loopback_only(project):
    for rank in range(project.npes):
        node = project.node(rank).attrs
        assert node["State"]["Health"]["Status"] == "healthy"
        (published,) = node["NetworkSettings"]["Ports"]["7400/tcp"]
        assert published["HostIp"] == "127.0.0.1"
    with project.connect() as cluster:
        assert cluster.run(lambda ctx: os.getuid()) == [7400] * 4


def test_herdsctl_needs_no_options_in_the_clone(project):
    ranks = json.loads(herdsctl(project.directory, "status", "--json"))["ranks"]
    assert [rank["second_copy"] for rank in ranks] == ["current"] * 4
    assert len({rank["host"] for rank in ranks}) == 4


def test_the_clones_owner_gets_in_and_nobody_else(project):
    credentials = (project.directory / ".herds/credentials.pem").stat()
    assert (credentials.st_uid, stat.S_IMODE(credentials.st_mode)) == (project.owner, 0o600)

    def status_as(user):  # The tests' own Python may be out of that user's reach.
        return project.engine.containers.run(
            project.image,
            ["herdsctl", "status", "--peers=/clone/peers.yaml"],
            user=f"{user}:{user}",
            volumes=[f"{project.directory}:/clone:ro"],
            network_mode="host",
            remove=True,
        )

    project.directory.chmod(0o755)
    assert status_as(project.owner).count(b"current") == 4
    with pytest.raises(docker.errors.ContainerError, match=r"credentials\.pem: Permission denied"):
        status_as(project.owner + 1)


def test_the_image_holds_no_credentials_and_nothing_of_its_builder(project):
    look = "find /etc/herds /var/lib/herds -mindepth 1; ls -d /wheels /source; env | grep PIP; true"
    run = project.engine.containers.run
    assert run(project.image, ["sh", "-c", look], network_mode="none", remove=True) == b""


def test_another_python_is_told_how_to_rebuild_the_nodes(project, monkeypatch):
    monkeypatch.setattr("herds_proto.link.stream.PYTHON", "3.99")
    remedy = "rebuild the nodes: HERDS_PYTHON=3.99 docker compose up --build --wait$"
    with pytest.raises(herds.VersionMismatch, match=remedy), project.connect() as cluster:
        cluster.contains(("any", 0, 0))


def test_the_remedy_changes_the_base_image(project):
    config = project.compose(
        "config", "--format=json", HERDS_PYTHON="3.13", HERDS_BASE="", HERDS_BUILDER=""
    )
    arguments = json.loads(config)["services"]["setup"]["build"]["args"]
    assert arguments["BASE"] == arguments["BUILDER"] == "python:3.13-slim"


def test_the_nodes_share_out_the_host(project):
    host = project.engine.info()
    with project.connect() as cluster:
        threads = cluster.run(lambda ctx: os.environ["NUMBA_NUM_THREADS"])
    assert threads == [str(max(1, host["NCPU"] // 4))] * 4
    assert {rank.facts.memory_limit_bytes for rank in project.ranks()} == {host["MemTotal"] // 4}


def test_the_gpu_override_gives_every_node_the_gpus_and_an_image_with_cupy(project):
    files = ["-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"]
    services = json.loads(project.compose(*files, "config", "--format=json"))["services"]
    setup = services.pop("setup")
    assert setup["build"]["args"]["EXTRAS"].split() == ["cuda12"]
    assert len(services) == 4
    for node in services.values():
        assert node["image"] == setup["image"] != project.image
        assert node["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_randperm(project):
    with project.connect() as cluster:
        permutation = apps.randperm(cluster, 1_000_000, seed=1)
    assert np.array_equal(np.sort(permutation), np.arange(1_000_000))
    assert np.count_nonzero(permutation == np.arange(1_000_000)) < 20


def test_triangles_of_a_file_that_only_the_host_has(project, tmp_path, ns):
    graph = nx.gnm_random_graph(2000, 40_000, seed=1)
    nx.write_edgelist(graph, tmp_path / "edges.txt", data=False)
    with project.connect() as cluster:
        count = apps.triangles(sparse.read(cluster, ns, tmp_path / "edges.txt"))
        cluster.drop(ns)
    assert count == sum(nx.triangles(graph).values()) // 3
