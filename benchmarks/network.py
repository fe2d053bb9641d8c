"""HERDS over mutual TLS beside mpi4py over TCP, between network namespaces, with and without delay.

It needs Linux, iproute2, iptables and Open MPI, and either root or user namespaces.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import herds
from benchmarks import hosts, launch, report
from benchmarks.harness import Stopwatch
from benchmarks.rows import MPI, NPES, ROWS, SYSTEMS
from herds_proto.credentials import Credentials

BULK = ("scatter_add", "gather", "scatter_add-wide", "gather-wide", "randperm")
SCALAR = "independent"
PORT = 7400
SHARE_KEPT_MIN = 0.8

_START_S = 60


def parse_options() -> argparse.Namespace:
    names = [*BULK, SCALAR]
    parser = argparse.ArgumentParser("python -m benchmarks.network", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="ROW", help=", ".join(names))
    add("--systems", nargs="+", choices=("herds", "mpi"), default=["herds", "mpi"])
    add("--delay-ms", type=float, default=1, help="added in each direction (default 1)")
    add("--repeats", type=int, default=5, help="samples per row, after one warm-up (default 5)")
    add("--scale", type=float, default=1, help="multiply every size, as for a quick try")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.repeats < 1 or not options.scale > 0 or not options.delay_ms >= 0:
        parser.error("--repeats and --scale must be positive, and --delay-ms not negative")
    return options


@contextlib.contextmanager
def herds_nodes(addresses: list[str], scratch: Path):
    """Yields the client's peers file. Each process has a directory of its own, as on real hosts."""
    original = scratch / "client"
    Credentials.load(original / ".herds")
    peers = {"peers": [f"{address}:{PORT}" for address in addresses], "share_files": False}
    (original / "peers.yaml").write_text(json.dumps(peers))
    with contextlib.ExitStack() as running:
        for rank, address in enumerate(addresses):
            own = shutil.copytree(original, scratch / address) / "peers.yaml"
            command = [sys.executable, "-m", "herds_cli.node", f"--rank={rank}", f"--peers={own}"]
            node = running.enter_context(subprocess.Popen([*hosts.on(address), *command]))
            running.callback(node.kill)
        with herds.connect(original / "peers.yaml") as cluster:
            cluster.wait_until_ready(_START_S)
        yield original / "peers.yaml"


def measure_herds(addresses, scratch, rows, options) -> launch.Outcome:
    with herds_nodes(addresses, scratch) as peers_file:
        command = ["env", f"HERDS_PEERS={peers_file}", *_module("with_herds_remote")]
        return launch.measure("herds", rows, options.repeats, options.scale, start=command)


def measure_mpi(addresses, scratch, rows, options) -> launch.Outcome:
    mpirun = hosts.open_mpi("mpiexec", scratch)
    bulk = ["--host", ",".join(addresses), *_module("with_mpi")]
    # With a client as well, ranks that spin while they wait would take each other's cores.
    tasks = ["--mca", "mpi_yield_when_idle", "1", "--host", ",".join(["localhost", *addresses])]
    tasks += _module("with_mpi_tasks")
    whole = launch.Outcome()
    for names, command in (rows - {SCALAR}, bulk), (rows & {SCALAR}, tasks):
        if names:
            start = mpirun + command
            part = launch.measure("mpi", names, options.repeats, options.scale, start=start)
            samples, crashed = whole.samples | part.samples, whole.crashed or part.crashed
            whole = launch.Outcome(samples, part.missing, crashed)
    return whole


def _module(name: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.systems.{name}"]


def round_trip_ms(address: str) -> float:
    """How long a closed port takes to refuse."""
    samples = []
    for _ in range(21):
        with socket.socket() as probe, Stopwatch() as clock:
            probe.connect_ex((address, PORT))
        samples.append(clock.seconds * 1e3)
    return statistics.median(samples)


def compare(addresses, rows, options) -> report.Outcomes:
    outcomes, measures = {}, {"herds": measure_herds, "mpi": measure_mpi}
    round_trip = round_trip_ms(addresses[0])
    for system in options.systems:
        print(f"Measuring {SYSTEMS[system]} ...", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            names = {row.name for row in rows}
            outcomes[system] = measures[system](addresses, Path(scratch), names, options)
    print(f"\nRound trip {round_trip:.2f} ms\n\n{report.table(rows, outcomes)}\n", flush=True)
    return outcomes


def shares_kept(rows, direct: report.Outcomes, delayed: report.Outcomes):
    for row in rows:
        for system in direct:
            before, after = (report.median(row, system, each) for each in (direct, delayed))
            if before and after:
                kept = after / before if row.unit.more_is_better else before / after
                missed = system == "herds" and row.name in BULK and kept < SHARE_KEPT_MIN
                yield f"{row.name:18}{SYSTEMS[system]:8}{kept:5.0%}" + "  MISSED" * missed


def main() -> int:
    options = parse_options()
    if not options.isolated:
        os.execvp("unshare", [*hosts.UNSHARE, sys.executable, *sys.orig_argv[1:], "--isolated"])
    rows = [
        dataclasses.replace(row, rivals=MPI, must_reach=1, goal=1.5)
        for row in ROWS
        if row.name in options.only
    ]
    addresses = hosts.make_hosts(NPES)
    print(
        f"{NPES} hosts and a client on {os.cpu_count()} cores, median of {options.repeats}, "
        f"at {options.scale:g} of the stated sizes"
    )
    direct = compare(addresses, rows, options)
    with hosts.delayed(options.delay_ms / 1e3):
        delayed = compare(addresses, rows, options)
    print(f"Throughput kept with {options.delay_ms:g} ms more in each direction\n")
    print(*shares_kept(rows, direct, delayed), sep="\n")
    return int(any(outcome.failed for each in (direct, delayed) for outcome in each.values()))


if __name__ == "__main__":
    sys.exit(main())
