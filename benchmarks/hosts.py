"""Hosts on one machine: network namespaces, each with a veth to the caller's, and no route out.

The caller must have been started under `UNSHARE`, and all of this goes when it ends.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

HUB = "10.77.0.1"
SUBNET = "10.77.0.0/24"
UNSHARE = ["unshare", "--net", "--mount", *["--map-root-user"] * bool(os.geteuid())]

# What mpirun calls in place of ssh. With a name each, the hosts do not look like one to it.
_REMOTE_SHELL = """#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname host-${host##*.} && $*"
"""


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


def open_mpi(program: str, scratch: Path) -> list[str]:
    """The start of a command that reaches the hosts, with TCP between ranks and no core binding."""
    (shell := scratch / "remote-shell").write_text(_REMOTE_SHELL)
    shell.chmod(0o700)
    settings = {
        "pml": "ob1",
        "btl": "tcp,self",
        "btl_tcp_if_include": SUBNET,
        "oob_tcp_if_include": SUBNET,
        "plm_rsh_agent": str(shell),
        "plm_rsh_no_tree_spawn": "1",
    }
    options = [word for setting in settings.items() for word in ("--mca", *setting)]
    return [program, "--bind-to", "none", *options]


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
