"""`herdsctl up`, `down` and `restart`: start and stop nodes."""

from __future__ import annotations

import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

import herds
from herds_cli.ctl.options import SECONDS, connect_to_look, peers_file, peers_option, ranks_argument
from herds_proto.address import Address, TcpAddress
from herds_proto.errors import ConfigError, Timeout
from herds_proto.notation import printable
from herds_proto.sizes import parse_bytes

if TYPE_CHECKING:
    from herds.inspection import Rank
    from herds_cli.background import Keeper
    from herds_proto.peers import Peers

_START_CHECK_S = 0.05

_timeout_option = click.option(
    "--timeout", type=SECONDS, default=60, show_default=True, help="How long to wait."
)


@click.command()
@ranks_argument
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep rank N's data in DIRECTORY/rank-N.  [default: .herds beside the peers file]",
)
@click.option("--memory-limit", type=parse_bytes, metavar="SIZE", help="For each node, as 8GiB.")
@click.option("--bind", metavar="HOST", help="Listen there, not on the peers file's host.")
@click.option(
    "--device",
    metavar="DEVICE",
    help="auto, cpu or cuda:N; or one for each of this host's ranks, with commas.  [default: auto]",
)
@click.option(
    "--metrics-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Serve rank N's Prometheus metrics on PORT + N, without credentials.",
)
@click.option(
    "--metrics-host", metavar="HOST", help="Listen for Prometheus there.  [default: 127.0.0.1]"
)
@_timeout_option
@peers_option
def up(
    ranks: tuple[int, ...],
    timeout: float,
    data_dir: Path | None,
    metrics_port: int | None,
    **node: object,
) -> None:
    """Start this host's nodes in the background.

    A node that dies is started again. Its output goes to node.log in its data directory.

    \b
    Examples:
      herdsctl up
      herdsctl up 2 3 --data-dir /scratch/herds --memory-limit 8GiB
      herdsctl up --device cuda:0,cuda:1 --metrics-port 9400
    """
    from herds_cli.background import LOG_NAME, Keeper

    peers = _peers(ranks)
    ranks = ranks or tuple(r for r in range(len(peers.addresses)) if _is_here(peers.address(r)))
    if not ranks:
        raise ConfigError(f"{peers.path} lists no address of this host; name the ranks to start")
    if metrics_port and metrics_port + max(ranks) > 65535:
        raise ConfigError(
            f"there is no port {metrics_port + max(ranks)} for the last rank's metrics"
        )
    data_dir = (data_dir or peers.state_dir).absolute()
    options = [f"--peers={peers.path}", f"--data-dir={data_dir}"]
    options += [f"--{name.replace('_', '-')}={value}" for name, value in node.items() if value]
    with connect_to_look() as cluster:
        started: dict[int, Keeper] = {}
        for found in herds.inspection.status(cluster, set(ranks)):
            keeper = Keeper(peers.state_dir, found.rank)
            if found.state == "down" and not keeper.pid:
                own = [f"--metrics-port={metrics_port + found.rank}"] if metrics_port else []
                keeper.start(data_dir / f"rank-{found.rank}" / LOG_NAME, options + own)
                started[found.rank] = keeper
        deadline = time.monotonic() + timeout
        while late := _late(everyone := herds.inspection.status(cluster), ranks, peers):
            for rank, keeper in started.items():
                if failure := keeper.failure():
                    keeper.stop()
                    keeper.wait()
                    log = data_dir / f"rank-{rank}" / LOG_NAME
                    raise ConfigError(f"rank {rank} could not start: {failure}\nSee {log}")
            if time.monotonic() > deadline:
                raise Timeout(f"rank {late.rank} is not ready after {timeout:g} s: {late.trouble}")
            time.sleep(_START_CHECK_S)
    for rank in sorted(set(ranks)):
        how = "is up" if rank in started else "was up already"
        if everyone[rank].state != "up":
            how = f"waits for rank {(rank + 1) % len(everyone)}, which holds its second copy"
        click.echo(printable(f"Rank {rank} at {peers.addresses[rank]} {how}."))


@click.command()
@ranks_argument
@peers_option
def down(ranks: tuple[int, ...]) -> None:
    """Stop the nodes that `up` started on this host. Their data stays.

    \b
    Examples:
      herdsctl down
      herdsctl down 2
    """
    from herds_cli.background import Keeper

    peers = _peers(ranks)
    keepers = {rank: Keeper(peers.state_dir, rank) for rank in ranks or range(len(peers.addresses))}
    stopping = [rank for rank, keeper in keepers.items() if keeper.stop()]
    for rank in stopping:
        keepers[rank].wait()
        click.echo(f"Rank {rank} has stopped.")
    if others := [
        r for r in keepers if r not in stopping and (ranks or _is_here(peers.address(r)))
    ]:
        with connect_to_look() as cluster:
            running = [
                r.rank for r in herds.inspection.status(cluster, others) if r.state != "down"
            ]
        if running:
            raise ConfigError(
                f"rank {running[0]} is still running, since `herdsctl up` on this host did not "
                "start it; stop it the way it was started"
            )
    if not stopping:
        click.echo("Nothing was running here.")


@click.command()
@click.argument("ranks", nargs=-1, required=True, type=int, metavar="RANK...")
@_timeout_option
@peers_option
def restart(ranks: tuple[int, ...], timeout: float) -> None:
    """Restart nodes on any host, one after another.

    Each resumes from its journal, and is healthy before the next stops. Callers wait meanwhile; a
    program that is running fails.

    \b
    Examples:
      herdsctl restart 1
      herdsctl restart 0 1 2 3
    """
    _peers(ranks)
    with connect_to_look() as cluster:
        for rank in ranks:
            herds.inspection.restart(cluster, rank, timeout=timeout)
            click.echo(f"Rank {rank} has restarted.")


def _peers(ranks: tuple[int, ...]) -> Peers:
    """The peers file, which must list these ranks."""
    from herds_proto.peers import Peers

    peers = Peers.load(peers_file())
    for rank in ranks:
        peers.address(rank)
    return peers


def _is_here(address: Address) -> bool:
    if not isinstance(address, TcpAddress):
        return True
    try:
        family, kind, _, _, place = socket.getaddrinfo(address.host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(place)  # Only an address of this host can be bound.
    except OSError:
        return False
    return True


def _late(everyone: list[Rank], ours: tuple[int, ...], peers: Peers) -> Rank | None:
    """One of our ranks that is not healthy, unless for want of a rank that is not ours to start."""
    for rank in ours:
        holder = everyone[(rank + 1) % len(everyone)]
        excused = peers.copies > 1 and holder.state == "down" and holder.rank not in ours
        if everyone[rank].state == "down" or (everyone[rank].trouble and not excused):
            return everyone[rank]
    return None
