"""Tests on a real Docker engine and a real Kubernetes API server, skipped where those are lacking.

With HERDS_TEST_CONTAINERS=required, as in CI, whatever is lacking is a failure.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import docker
import pytest

from tests.containers import kubernetes
from tests.containers.project import BASE, BUILDER, Project


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(400))  # The first may have to build the image.


def lacking(what):
    required = os.environ.get("HERDS_TEST_CONTAINERS") == "required"
    (pytest.fail if required else pytest.skip)(f"the container tests need {what}")


@pytest.fixture(scope="package")
def engine():
    try:
        client = docker.from_env()
    except docker.errors.DockerException:
        lacking("a running Docker engine")
    with contextlib.closing(client):
        if not all(client.images.list(name) for name in (BASE, BUILDER)):
            lacking("base images: run tests/containers/make-images")
        if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
            lacking("the `docker compose` plugin")
        yield client


@pytest.fixture(scope="package")
def project(engine, tmp_path_factory):
    """Four nodes, after `docker compose up --wait` in a fresh clone."""
    with contextlib.closing(Project(engine, tmp_path_factory.mktemp("clone"))) as project:
        project.compose("up", "--wait")
        yield project


@pytest.fixture(scope="package")
def applied(tmp_path_factory):
    """The objects, by kind, that a control plane holds once the kustomize base is applied."""
    if missing := [name for name in kubernetes.PROGRAMS if not shutil.which(name)]:
        lacking(f"{', '.join(missing)} on PATH")
    directory = tmp_path_factory.mktemp("kubernetes")
    with kubernetes.control_plane(directory) as kubectl:
        return kubernetes.apply_base(kubectl, directory)
