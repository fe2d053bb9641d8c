"""This node's streams to the others: one set for its core, and one for each of its sessions."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from pathlib import Path

from herds.session.line import Line
from herds.session.network import GrpcNetwork, Pump
from herds_proto.errors import Fault
from herds_proto.link.stream import Stream
from herds_proto.link.window import Batch, Receipt
from herds_proto.values import FileStore, Large
from herds_server.config import NodeConfig
from herds_server.core.core import Core
from herds_server.core.peer import Peer
from herds_server.net.link import Shortcut


class PeerStream:
    """Serves a `Peer`, and gives the core a turn after each event."""

    def __init__(
        self, peer: Peer, config: NodeConfig, files: FileStore, turn: Callable[[], None]
    ) -> None:
        self._peer, self._turn = peer, turn
        self._stream = Stream(config.peers, peer.rank, secrets.token_bytes(16), self, files)
        self._downloads: set[asyncio.Task[None]] = set()
        self.wake = self._stream.wake

    def download(self, files: list[Large], done: Callable[[Exception | None], None]) -> None:
        task = asyncio.create_task(self._download(files, done))
        self._downloads.add(task)
        task.add_done_callback(self._downloads.discard)

    async def _download(self, files: list[Large], done: Callable[[Exception | None], None]) -> None:
        try:
            for file in files:
                await self._stream.files.receive(file)
        except Exception as error:
            done(error)
        else:
            done(None)
        self._turn()

    async def close(self) -> None:
        for task in self._downloads:
            task.cancel()
        await self._stream.close()

    @property
    def wanted(self) -> bool:
        return self._peer.wanted

    def take(self) -> tuple[list[Batch], int]:
        return self._peer.take()

    def receive(self, receipt: Receipt) -> None:
        self._peer.receive(receipt)
        self._turn()

    def broken(self) -> None:
        self._peer.broken()
        self._turn()

    def lost(self, fault: Fault) -> None:
        self._peer.lost(fault)
        self._turn()


class InsideNetwork(GrpcNetwork):
    """The network of a session that lives in a node, and needs no stream to reach it."""

    def __init__(
        self, config: NodeConfig, files: FileStore, core: Core, turn: Callable[[], None]
    ) -> None:
        super().__init__(config.peers, asyncio.get_running_loop(), files)
        self._rank, self._core, self._turn = config.rank, core, turn

    def home(self, pe: int) -> Path | None:
        """A node's directory of values, once it is known that we share it."""
        if pe == self._rank:
            return self.files.directory if self._peers.share_files else None
        pump = self._pumps.get(pe)
        return pump.files.directory if type(pump) is Stream else None

    def open_pump(self, line: Line) -> Pump:
        if line.pe == self._rank:
            return Shortcut(line, self.sender, self._core, self._turn)
        return super().open_pump(line)
