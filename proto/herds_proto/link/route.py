"""The way to one rank, which a replacement node may take to another address."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import os
from pathlib import Path

import grpc

from herds_proto.address import TcpAddress
from herds_proto.errors import ConfigError
from herds_proto.link.channels import open_channel
from herds_proto.peers import Peers

_LOOK_UP_PAUSE_S = 0.5
_FORMER_CHANNELS_MAX = 16


class Route:
    def __init__(self, peers: Peers, rank: int) -> None:
        self.peers, self.rank = peers, rank
        self.channel = open_channel(peers, rank)
        self._former: list[grpc.aio.Channel] = []  # Closing one would cancel its calls' tasks.

    @property
    def address(self) -> str:
        return self.peers.addresses[self.rank]

    @property
    def is_named(self) -> bool:
        address = self.peers.address(self.rank)
        return isinstance(address, TcpAddress) and address.ip is None

    async def look_up_again(self) -> None:
        """After reaching another rank, which may have got this one's last IP address.

        Containers trade addresses as they restart, and gRPC keeps to a connection that works.
        """
        await asyncio.sleep(_LOOK_UP_PAUSE_S)
        await self.reopen()

    async def reopen(self) -> None:
        """Take a new channel, which connects at once and remembers nothing."""
        self._former.append(self.channel)
        self.channel = open_channel(self.peers, self.rank)
        if len(self._former) > _FORMER_CHANNELS_MAX:
            await self._former.pop(0).close()

    def follow(self) -> bool:
        """After a failed attempt: go where the peers file now says. True if that is elsewhere."""
        try:
            with self.peers.path.open("rb") as file:  # On NFS, `stat` alone may be a minute old.
                status = os.fstat(file.fileno())
            addresses = _addresses(self.peers.path, (status.st_mtime_ns, status.st_size))
            if len(addresses) != len(self.peers.addresses) or addresses[self.rank] == self.address:
                return False
            peers = dataclasses.replace(self.peers, addresses=addresses)
            channel = open_channel(peers, self.rank)
        except (OSError, ConfigError):  # Somebody may be editing it.
            return False
        self._former.append(self.channel)
        self.peers, self.channel = peers, channel
        return True

    async def close(self) -> None:
        for channel in (*self._former, self.channel):
            await channel.close()


@functools.lru_cache(8)
def _addresses(path: Path, edition: tuple[int, int]) -> tuple[str, ...]:
    return Peers.load(path).addresses
