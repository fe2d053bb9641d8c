"""`herdsctl init`: write the files that describe a new cluster."""

from __future__ import annotations

import json
import socket
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from herds_cli.ctl.compose import compose_files
from herds_cli.ctl.options import named_peers_file, peers_option
from herds_proto.errors import ConfigError
from herds_proto.notation import printable

if TYPE_CHECKING:
    from herds_proto.peers import Peers

FIRST_PORT = 7400

_LOOPBACK = "127.0.0.1"
_LAST_PORT = 65535


@click.command()
@click.option(
    "--nodes",
    "-n",
    type=click.IntRange(min=1),
    metavar="N",
    help="So many nodes on this machine, or on each host.  [default: 2 here, 1 on a host]",
)
@click.option(
    "--hosts",
    multiple=True,
    metavar="LIST",
    help="HOST or HOST:PORT, in order of rank, between commas or spaces.",
)
@click.option(
    "--compose",
    type=click.IntRange(min=1),
    metavar="N",
    help="Instead, write Docker Compose files for N containers, in this directory.",
)
@click.option(
    "--port",
    type=click.IntRange(1, _LAST_PORT),
    metavar="PORT",
    help=f"Each host's first port.  [default: {FIRST_PORT}; here, the next that are free]",
)
@click.option(
    "--copies",
    type=click.IntRange(1, 2),
    metavar="1|2",
    help="How many nodes hold each journal.  [default: 2, given two nodes]",
)
@click.option("--force", is_flag=True, help="Replace the files. Credentials and data stay.")
@peers_option
def init(
    nodes: int | None,
    hosts: tuple[str, ...],
    compose: int | None,
    port: int | None,
    copies: int | None,
    force: bool,
) -> None:
    """Write a peers file and credentials for a new cluster.

    \b
    Examples:
      herdsctl init --nodes 4
      herdsctl init --hosts node0,node1,node2 --peers /shared/peers.yaml
      herdsctl init --hosts "$(scontrol show hostnames)" --nodes 8
      herdsctl init --compose 8 --force
    """
    if compose:
        if nodes or hosts:
            raise click.UsageError("--compose goes with neither --nodes nor --hosts")
        _write_compose_files(compose, copies or min(compose, 2), port or FIRST_PORT, force)
        return
    path = named_peers_file()
    _require_absent(path, force)
    if hosts:
        addresses = _on_hosts(" ".join(hosts).replace(",", " ").split(), nodes or 1, port)
    else:
        addresses = _on_loopback(nodes or 2, port)
    peers = create_cluster(path, addresses, copies)
    click.echo(printable(f"Wrote {path}, with {len(addresses)} ranks."))
    click.echo(printable(f"The credentials are in {peers.state_dir}; keep them private."))
    if hosts:
        click.echo("Give each host both, unless they share this directory.")
    click.echo(f"Start the nodes with `herdsctl up`{' on each host' if hosts else ''}.")


def create_cluster(path: Path, addresses: list[str], copies: int | None) -> Peers:
    """Write the peers file, if it would be valid, and make the credentials unless they exist."""
    from herds_proto.credentials import Credentials
    from herds_proto.peers import Peers

    entries = "".join(f"  - {json.dumps(address)}\n" for address in addresses)  # JSON is YAML.
    text = f"peers:  # Position is rank.\n{entries}copies: {copies or min(len(addresses), 2)}\n"
    with tempfile.NamedTemporaryFile("w") as draft:
        draft.write(text)
        draft.flush()
        try:
            Peers.load(draft.name)
        except ConfigError as error:
            raise ConfigError(str(error).split(": ", 2)[2]) from None  # Less its file and line.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    peers = Peers.load(path)
    Credentials.load(peers.state_dir)
    (peers.state_dir / ".gitignore").write_text("*\n")
    return peers


def _require_absent(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise ConfigError(f"{path} exists already; pass --force to replace it")


def _write_compose_files(nodes: int, copies: int, port: int, force: bool) -> None:
    if copies > nodes:
        raise ConfigError("two copies need two nodes")
    if port + nodes - 1 > _LAST_PORT:
        raise ConfigError(f"there are not {nodes:,} ports from {port} up")
    files = compose_files(nodes, copies, port)
    for name in files:
        _require_absent(Path(name), force)
    for name, text in files.items():
        Path(name).write_text(text)
    click.echo(f"Wrote {' and '.join(files)}, with {nodes} ranks.")
    if not Path("deploy/Dockerfile").exists():
        click.echo("Set HERDS_SOURCE to a clone of HERDS, from which to build the image.")
    click.echo("Start the nodes with `docker compose up --wait`.")


def _on_hosts(hosts: list[str], nodes_each: int, port: int | None) -> list[str]:
    """A host that is listed again, as schedulers list one for each slot, gets the next ports."""
    if not hosts:
        raise click.BadParameter("it names no host", param_hint="--hosts")
    addresses = []
    taken: Counter[str] = Counter()
    for entry in hosts:
        host, colon, digits = entry.rpartition(":")
        has_port = bool(colon) and digits.isdecimal()
        for _ in range(nodes_each):
            number = (int(digits) if has_port else port or FIRST_PORT) + taken[entry]
            addresses.append(f"{host if has_port else entry}:{number}")
            taken[entry] += 1
    return addresses


def _on_loopback(nodes: int, port: int | None) -> list[str]:
    if port:
        return _on_hosts([_LOOPBACK], nodes, port)
    addresses = []
    for number in range(FIRST_PORT, _LAST_PORT + 1):
        try:
            socket.create_server((_LOOPBACK, number)).close()
        except OSError:
            continue
        addresses.append(f"{_LOOPBACK}:{number}")
        if len(addresses) == nodes:
            return addresses
    raise ConfigError(f"this machine does not have {nodes:,} free ports")
