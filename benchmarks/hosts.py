"""Hosts on one machine: network namespaces, each with a veth to the caller's, and no route out.

The caller must be in network and mount namespaces of its own, and all of this goes when they do.
"""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import sys
from pathlib import Path

HUB = "10.77.0.1"
SUBNET = "10.77.0.0/24"


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(shlex.split(command), check=True)


def make_hosts(count: int) -> list[str]:
    """Their addresses, which also name their namespaces."""
    _run("mount -t tmpfs tmpfs /run", "ip link set lo up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    hosts = [f"10.77.0.{2 + number}" for number in range(count)]
    for number, host in enumerate(hosts):
        _run(
            f"ip netns add {host}",
            f"ip link add name veth{number} type veth peer name eth0 netns {host}",
            f"ip address add {HUB}/24 dev veth{number} noprefixroute",
            f"ip link set veth{number} up",
            f"ip route add {host} dev veth{number}",
            f"ip -n {host} address add {host}/24 dev eth0 noprefixroute",
            f"ip -n {host} link set lo up",
            f"ip -n {host} link set eth0 up",
            f"ip -n {host} route add {HUB} dev eth0",
            f"ip -n {host} route add {SUBNET} via {HUB}",
        )
    return hosts


def on(host: str) -> list[str]:
    return ["ip", "netns", "exec", host]


@contextlib.contextmanager
def delayed(seconds: float):
    """Hold each packet between any two hosts, the caller's too, for so long in each direction."""
    command = [sys.executable, "-m", "benchmarks.delay_line", str(seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as line:
        try:
            if not line.stdout.readline():
                raise SystemExit("the delay needs a kernel with NFQUEUE")
            rules = "FORWARD", "INPUT ! -i lo", "OUTPUT ! -o lo"
            _run(*(f"iptables -A {rule} -j NFQUEUE" for rule in rules))
            yield
        finally:
            _run("iptables -F")
            line.kill()
