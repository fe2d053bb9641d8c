"""The network benchmark runs, at a size that measures nothing, and its delay is real."""

import re
import sys

from tests.launchers.site import ROOT, require


def test_both_networks_carry_a_workload(site):
    require("iptables")
    options = "--systems=herds", "--only=independent", "--scale=0.001", "--repeats=1"
    command = sys.executable, "-m", "benchmarks.network", *options, "--delay-ms=3"
    output, _ = site.run(*command, env={"PYTHONPATH": str(ROOT)})
    _, delayed_ms = map(float, re.findall(r"Round trip (\S+) ms", output))
    assert delayed_ms >= 6
    assert re.search(r"independent +HERDS +\d+%", output)
