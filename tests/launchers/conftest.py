import os
import subprocess

import pytest

from tests.launchers.site import Site, lacking, require


@pytest.fixture(scope="module")
def isolated():
    """What to put before a command to run it in a network that has nothing but loopback."""
    require("unshare", "nsenter", "ip")
    prepare = "ip link set lo up && echo ready && exec cat"
    unprivileged = bool(os.geteuid())
    command = ["unshare", "--net", *["--map-root-user"] * unprivileged, "sh", "-c", prepare]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            lacking("this user cannot make a network namespace")
        as_root = ["--user", "--preserve-credentials"] * unprivileged
        yield ["nsenter", f"--target={holder.pid}", "--net", *as_root]


@pytest.fixture
def site(isolated, tmp_path):
    site = Site(tmp_path, isolated)
    yield site
    site.close()
