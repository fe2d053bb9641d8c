"""How a node is started."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from herds_proto.peers import Peers


@dataclass(frozen=True)
class NodeConfig:
    rank: int
    peers: Peers
    data_dir: Path  # This rank's own.
    bind: str | None = None
    memory_limit: int | None = None  # In bytes; by default, this node's share of the host.
    scratch: bool = False  # The data need not outlive the machine, so nothing is synced.
    quiet: bool = False  # Only warnings go to standard error.
    nodes_on_host: int = 1
    command: tuple[str, ...] = ()  # How it restarts itself. Empty if a supervisor does that.
    device: str = "auto"
    has_own_gpus: bool = False  # A launcher hides them from the other nodes on this host.
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None

    @property
    def npes(self) -> int:
        return len(self.peers.addresses)
