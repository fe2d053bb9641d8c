"""`herds-node`: prepare the process, then serve one rank until told to stop."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from pathlib import Path

import click

from herds_proto.errors import HerdsError
from herds_proto.peers import Peers
from herds_proto.sizes import parse_bytes
from herds_server import allowance

EXIT_CANNOT_START = 2  # As for a usage error: starting again would not help.

_OPENMP_AND_BLAS_THREADS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_OPEN_FILES_MAX = 1 << 20


@click.command("herds-node")
@click.option("--rank", type=int, required=True, help="This node's position in the peers file.")
@click.option(
    "--peers",
    "peers_file",
    type=Path,
    metavar="FILE",
    required=True,
    envvar="HERDS_PEERS",
    show_envvar=True,
    help="The cluster's peers.yaml.",
)
@click.option(
    "--data-dir",
    type=Path,
    metavar="DIR",
    help="Keep the data in DIR/rank-N.  [default: .herds beside the peers file]",
)
@click.option(
    "--memory-limit",
    type=parse_bytes,
    metavar="SIZE",
    help="Memory for values, such as 8GiB.  [default: this node's share of the host]",
)
@click.option(
    "--device",
    default="auto",
    show_default=True,
    metavar="DEVICE",
    envvar="HERDS_DEVICE",
    show_envvar=True,
    help="auto, cpu, cuda:N or package.module:Class; or one for each local rank, with commas.",
)
@click.option(
    "--bind", metavar="ADDR", help="Listen on this HOST or HOST:PORT, not the peers file's."
)
@click.option(
    "--metrics-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Serve Prometheus metrics on this port, without credentials.",
)
@click.option(
    "--metrics-host",
    default="127.0.0.1",
    show_default=True,
    metavar="HOST",
    help="Listen for Prometheus on this address.",
)
# For `herds.local`: the data need not outlive the cluster; where to say why a start failed.
@click.option("--scratch", is_flag=True, hidden=True)
@click.option("--failure-file", type=Path, hidden=True)
def main(
    rank: int,
    peers_file: Path,
    data_dir: Path | None,
    memory_limit: int | None,
    device: str,
    bind: str | None,
    metrics_port: int | None,
    metrics_host: str,
    scratch: bool,
    failure_file: Path | None,
) -> None:
    """Run one node of a HERDS cluster, until SIGTERM or SIGINT."""
    try:
        peers = Peers.load(peers_file)
        nodes_on_host = peers.nodes_on_host(rank)
        cap_threads(nodes_on_host, contained=peers.one_host)
        raise_open_files_limit()

        # Only now: NumPy sizes its thread pool as it is imported.
        from herds_server.config import NodeConfig
        from herds_server.node import serve

        serve(
            NodeConfig(
                rank=rank,
                peers=peers,
                data_dir=(data_dir or peers.state_dir).absolute() / f"rank-{rank}",
                bind=bind,
                memory_limit=memory_limit,
                device=device,
                scratch=scratch,
                nodes_on_host=nodes_on_host,
                metrics_host=metrics_host,
                metrics_port=metrics_port,
                command=() if failure_file else (sys.executable, *sys.orig_argv[1:]),
            )
        )
    except HerdsError as error:
        click.echo(f"herds-node: {error}", err=True)
        if failure_file:
            failure_file.write_bytes(os.fsencode(str(error)))
        sys.exit(EXIT_CANNOT_START)


def cap_threads(nodes_on_host: int, *, contained: bool = False) -> None:
    """Give numeric libraries this node's share of the cores, unless the user has chosen."""
    share = str(allowance.cores(nodes_on_host, contained=contained))
    os.environ.setdefault("NUMBA_NUM_THREADS", share)
    if "OMP_NUM_THREADS" not in os.environ:  # BLAS follows it, and its own variable would win.
        for name in _OPENMP_AND_BLAS_THREADS:
            os.environ.setdefault(name, share)


def raise_open_files_limit() -> None:
    """Each peer, client and mapped value takes a descriptor; the usual 1024 are soon gone."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES_MAX if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError):  # macOS refuses less than its hard limit promises.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


if __name__ == "__main__":
    main()
