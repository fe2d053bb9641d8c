"""Where the tests of launchers run their commands."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.leftovers import eventually

ROOT = Path(__file__).parents[2]

# Defines a key, says so, and waits to be interrupted.
WAITING = """
import time, herds
with herds.connect() as cluster:
    try:
        cluster.put(("before", 1, 0), 1)
        cluster.flush()
        print("waiting", flush=True)
        time.sleep(600)
    finally:
        print("nodes at the end:", len(cluster.status()), flush=True)
"""


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        lacking(f"{', '.join(missing)} is not installed")


def lacking(reason):
    (pytest.fail if os.environ.get("HERDS_TEST_LAUNCHERS") == "required" else pytest.skip)(reason)


class Site:
    """A user's shell, in a directory of its own."""

    def __init__(self, directory, prefix):
        self.directory, self._prefix, self._started = directory, prefix, []
        foreign = ("SLURM_", "OMPI_", "PMI_", "OMP_", "HERDS_")
        self.env = {name: v for name, v in os.environ.items() if not name.startswith(foreign)} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
        }

    def write(self, name, text):
        (self.directory / name).write_text(text)

    def start(self, *command, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*self._prefix, *map(str, command)],
            cwd=self.directory,
            env=self.env | (env or {}),
            text=True,
            **pipes | options,
        )
        self._started.append(process)
        return process

    def run(self, *command, status=0, **options):
        return finish(self.start(*command, **options), status)

    def nodes(self):
        """The live nodes, and their launchers, that were started in this directory."""
        return [
            process
            for process in psutil.process_iter(["cmdline", "cwd"])
            if process.info["cwd"] == str(self.directory)
            and any("herds_cli.node" in word for word in process.info["cmdline"] or ())
        ]

    def assert_clean(self):
        eventually(lambda: not self.nodes())
        assert not list(self.directory.glob("herds-job-*"))

    def close(self):
        for process in reversed(self._started):
            with process:
                process.terminate()


def finish(process, status):
    """Its output and its errors, once it has ended with this status."""
    output, errors = process.communicate(timeout=60)
    assert process.returncode == status, errors
    return output, errors
