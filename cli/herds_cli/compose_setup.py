"""The first container of a Compose cluster: gives the nodes and the host their files.

Each side gets a peers file with the addresses that it can reach, and the same credentials. Root
runs this, and acts in each directory as its owner, so that nobody else can read what it writes.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import click

from herds_proto.credentials import FILE_NAME, Credentials
from herds_proto.errors import ConfigError
from herds_proto.peers import Peers

_HEADING = "# Written by `docker compose up`.\n"


@click.command()
@click.option("--nodes", type=int, required=True)
@click.option("--port", type=int, required=True, help="Each node's, in its container.")
@click.option("--host-port", type=int, required=True, help="Rank 0's, on the host.")
@click.option("--copies", type=int, required=True)
@click.argument("host_directory", type=Path)
@click.argument("node_directory", type=Path)
def main(
    nodes: int, port: int, host_port: int, copies: int, host_directory: Path, node_directory: Path
) -> None:
    outside = tuple(f"127.0.0.1:{host_port + rank}" for rank in range(nodes))
    inside = tuple(f"node{rank}:{port}" for rank in range(nodes))
    try:
        with _as_owner_of(host_directory):
            credentials = _equip_host(host_directory / "peers.yaml", outside, copies)
        with _as_owner_of(node_directory):
            _equip_nodes(node_directory / "peers.yaml", inside, copies, credentials)
    except (ConfigError, OSError) as error:
        raise click.ClickException(str(error).replace(f"{host_directory}/", "./")) from None


def _equip_host(path: Path, addresses: tuple[str, ...], copies: int) -> Credentials:
    if not path.exists():
        path.write_text(_peers_text(addresses, copies))
    elif Peers.load(path).addresses != addresses:  # Otherwise it will do, with any edits.
        if not path.read_bytes().startswith(_HEADING.encode()):
            raise ConfigError(f"{path} describes another cluster; move it out of the way")
        path.write_text(_peers_text(addresses, copies))
    state_dir = Peers.load(path).state_dir
    credentials = Credentials.load(state_dir)
    (state_dir / ".gitignore").write_text("*\n")
    return credentials


def _equip_nodes(
    path: Path, addresses: tuple[str, ...], copies: int, credentials: Credentials
) -> None:
    _replace(path, f"{_peers_text(addresses, copies)}one_host: true\n".encode())
    state_dir = Peers.load(path).state_dir
    state_dir.mkdir(mode=0o700, exist_ok=True)
    _replace(state_dir / FILE_NAME, credentials.key + credentials.certificate)


def _peers_text(addresses: tuple[str, ...], copies: int) -> str:
    entries = "".join(f"  - {address}\n" for address in addresses)
    return f"{_HEADING}peers:\n{entries}copies: {copies}\nshare_files: false\n"


def _replace(path: Path, content: bytes) -> None:
    """Privately and at one stroke, since the nodes may be running."""
    draft = path.with_suffix(".draft")
    draft.touch(mode=0o600)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@contextlib.contextmanager
def _as_owner_of(directory: Path) -> Iterator[None]:
    status = directory.stat()
    os.setegid(status.st_gid)
    os.seteuid(status.st_uid)
    try:
        yield
    finally:
        os.seteuid(os.getuid())
        os.setegid(os.getgid())


if __name__ == "__main__":
    main()
