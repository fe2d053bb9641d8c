"""A fresh clone of this repository, and the Compose cluster that runs from it."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import yaml

import herds

REPOSITORY = Path(__file__).parents[2]
BASE, BUILDER = "herds-test-base", "herds-test-builder"
# Names that no container has are looked up nowhere else.
NO_OUTSIDE_DNS = ["127.0.0.1"]

_PATIENCE_S = 60
_PORTS = range(21_000, 32_000)  # Below those that the system hands out.


class Project:
    npes = 4

    def __init__(self, engine, directory):
        self.engine, self.directory = engine, directory
        self.name = f"herds-test-{secrets.token_hex(4)}"
        self.image = f"{self.name}-node"
        self.peers_file = directory / "peers.yaml"
        self.owner = os.getuid() or 1234  # Not root, whoever runs the tests.
        self._images_before = set(engine.api.images(quiet=True))
        _clone(directory)
        herdsctl(directory, "init", "--compose=4", f"--port={_free_ports(self.npes)}", "--force")
        nodes = {f"node{rank}": {"dns": list(NO_OUTSIDE_DNS)} for rank in range(self.npes)}
        (directory / "docker-compose.override.yml").write_text(yaml.dump({"services": nodes}))
        os.chown(directory, self.owner, -1)

    def compose(self, *words, **settings):
        settings = {"HERDS_BASE": BASE, "HERDS_BUILDER": BUILDER, **settings}
        command = ["docker", "compose", f"--project-name={self.name}", *words]
        return run(command, cwd=self.directory, env=os.environ | settings)

    def node(self, rank):
        return self.engine.containers.get(f"{self.name}-node{rank}-1")

    def volume(self, rank):
        return self.engine.volumes.get(f"{self.name}_data{rank}")

    @property
    def network(self):
        return self.engine.networks.get(f"{self.name}_default")

    def address(self, rank):
        return self.node(rank).attrs["NetworkSettings"]["Networks"][self.network.name]["IPAddress"]

    def connect(self, **options):
        return herds.connect(self.peers_file, **options)

    def ranks(self):
        with self.connect(node_timeout=0.001) as cluster:
            return herds.inspection.status(cluster)

    def wait_until_ready(self):
        """Until every rank serves and has a current second copy."""
        deadline = time.monotonic() + _PATIENCE_S
        while troubles := [rank.trouble for rank in self.ranks() if rank.trouble]:
            assert time.monotonic() < deadline, f"{troubles}\n{self.compose('logs', '--tail=20')}"
            time.sleep(0.1)

    def close(self):
        self.compose("down", "--volumes", "--timeout=0")
        base = self.engine.images.get(BASE).attrs["RootFS"]["Layers"]
        # The image, and any stage of it that was not cached.
        for image in self.engine.images.list(self.image) + self._untagged_images():
            if image.id not in self._images_before and image.attrs["RootFS"]["Layers"][:1] == base:
                self.engine.images.remove(image.id)
            elif image.tags:
                self.engine.images.remove(self.image)

    def _untagged_images(self):
        return self.engine.images.list(filters={"dangling": True})


def run(command, **options):
    """Its standard output. A failure shows all that it printed."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def herdsctl(directory, *words):
    return run([sys.executable, "-m", "herds_cli.ctl", *words], cwd=directory)


def _clone(directory):
    """With the changes that have yet to be committed."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in run(listing, cwd=REPOSITORY).split("\0"):
        if (REPOSITORY / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, directory / name)


def _free_ports(count):
    """The first of so many in a row."""
    for first in _PORTS[::count]:
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise OSError("no ports are free")
