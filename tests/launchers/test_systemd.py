"""The unit for plain hosts."""

import shlex
import subprocess
import sys
from pathlib import Path

from herds_cli import node
from tests.launchers.site import ROOT, require

UNIT = (ROOT / "deploy" / "systemd" / "herds-node@.service").read_text()


def test_systemd_has_no_complaint(tmp_path):
    require("systemd-analyze")
    installed = tmp_path / "herds-node@3.service"
    installed.write_text(UNIT.replace("/opt/herds/bin", str(Path(sys.executable).parent)))
    verdict = subprocess.run(["systemd-analyze", "verify", installed], capture_output=True)
    assert (verdict.returncode, verdict.stderr) == (0, b"")  # A misspelt key is only a warning.


def test_the_node_understands_its_command_and_exit_status():
    settings = dict(line.partition("=")[::2] for line in UNIT.splitlines())
    _, *arguments = shlex.split(settings["ExecStart"].replace("%i", "3"))
    assert node.main.make_context("herds-node", arguments).params["rank"] == 3
    assert int(settings["RestartPreventExitStatus"]) == node.EXIT_CANNOT_START
