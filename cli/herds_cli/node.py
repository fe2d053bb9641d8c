"""`herds-node`: prepare the process, then serve one rank until told to stop."""

from __future__ import annotations

import contextlib
import os
import resource
import secrets
import sys
from pathlib import Path

import click

from herds_cli import launchers
from herds_cli.meeting import Meeting, public_host
from herds_proto.errors import ConfigError, HerdsError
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
@click.option(
    "--rank",
    type=int,
    help="This node's position in the peers file.  [default: what srun or mpirun says]",
)
@click.option(
    "--peers",
    "peers_file",
    type=Path,
    metavar="FILE",
    envvar="HERDS_PEERS",
    show_envvar=True,
    help="The cluster's peers.yaml.",
)
@click.option(
    "--shared-dir",
    type=Path,
    metavar="DIR",
    help="Under srun or mpirun: meet the other ranks in DIR, and write DIR/peers.yaml.",
)
@click.option(
    "--interface",
    metavar="NAME",
    help="With --shared-dir: be reached on this network, such as ib0.  [default: by host name]",
)
@click.option(
    "--join-timeout",
    type=click.FloatRange(0, min_open=True),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="With --shared-dir: how long to wait for the other ranks.",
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
# For `herds.local`: the data need not outlive the cluster; the terminal is its owner's; where to
# say why a start failed.
@click.option("--scratch", is_flag=True, hidden=True)
@click.option("--quiet", is_flag=True, hidden=True)
@click.option("--failure-file", type=Path, hidden=True)
# For `herdsctl launch`: how it tells this job's roster from an earlier one.
@click.option("--ticket", default=lambda: secrets.token_hex(16), hidden=True)
def main(
    rank: int | None,
    peers_file: Path | None,
    shared_dir: Path | None,
    interface: str | None,
    join_timeout: float,
    ticket: str,
    data_dir: Path | None,
    memory_limit: int | None,
    device: str,
    bind: str | None,
    metrics_port: int | None,
    metrics_host: str,
    scratch: bool,
    quiet: bool,
    failure_file: Path | None,
) -> None:
    """Run one node of a HERDS cluster, until SIGTERM or SIGINT."""
    task = None
    try:
        if rank is None:
            task = launchers.this_task()
            rank = task.rank
        roster = None
        if shared_dir:
            meeting = Meeting(shared_dir.absolute())
            if task:  # Else this is a restart, at the address that the rank already has.
                meeting.attend(task, public_host(interface), data_dir, ticket, join_timeout)
            peers_file, roster = meeting.peers_file, meeting.roster()
        if peers_file is None:
            raise ConfigError("give --peers or set HERDS_PEERS; or, under a launcher, --shared-dir")
        peers = Peers.load(peers_file)
        if task and task.size != (npes := len(peers.addresses)):
            raise ConfigError(f"{peers.path} lists {npes} nodes, but this job has {task.size}")
        nodes_on_host = peers.nodes_on_host(rank)
        cap_threads(
            roster.sharing_cores(rank) if roster else nodes_on_host, contained=peers.one_host
        )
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
                has_own_gpus=bool(roster and roster.has_own_gpus(rank)),
                scratch=scratch,
                quiet=quiet,
                nodes_on_host=nodes_on_host,
                metrics_host=metrics_host,
                metrics_port=metrics_port,
                command=() if failure_file else _same_command(rank),
            )
        )
    except HerdsError as error:
        click.echo(f"herds-node: {error}", err=True)
        if failure_file:
            failure_file.write_bytes(os.fsencode(str(error)))
        sys.exit(EXIT_CANNOT_START)
    finally:  # Only after a failure: `serve` never returns.
        if task or shared_dir:
            launchers.abort_job(EXIT_CANNOT_START)


def _same_command(rank: int) -> tuple[str, ...]:
    return (sys.executable, *sys.orig_argv[1:], f"--rank={rank}")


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
