"""Datagrams from one program's thread straight to another's, where their nodes share files.

A letter through gRPC passes five more threads, and an iterative program waits for one in every
step. The socket lies among its node's values, where only that user can reach it, for one run.
"""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

from herds_proto.values.store import SOCKET_SUFFIX

DATAGRAM_BYTES_MAX = 640 << 10  # A batch fits.
_BUFFER_BYTES = 4 << 20  # Linux grants what `net.core.wmem_max` allows.


class Express:
    """Any thread may `ring`; the rest is for one thread."""

    def __init__(self, home: Path, run: int) -> None:
        """Raises OSError if the file system will not have a socket."""
        self._name = f"{run:x}{SOCKET_SUFFIX}"
        self._addresses: dict[Path, str] = {}
        with contextlib.ExitStack() as self._cleanup:
            self._socket, self._bell = self._new_socket(), self._new_socket()
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            self._socket.bind(self._address(home))
            self._bell.connect(self._address(home))  # So it rings even if the name is removed.
            self._cleanup.callback((home / self._name).unlink, missing_ok=True)
            self._cleanup = self._cleanup.pop_all()

    def send(self, home: Path, datagram: bytes) -> bool:
        """False if that node has no socket for this run, or no room in it. It never waits."""
        if len(datagram) > DATAGRAM_BYTES_MAX:
            return False
        try:
            self._socket.sendto(datagram, socket.MSG_DONTWAIT, self._address(home))
        except OSError:
            return False
        return True

    def receive(self, *, block: bool) -> bytes | None:
        """An empty one is a ring."""
        try:
            return self._socket.recv(DATAGRAM_BYTES_MAX, 0 if block else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None

    def ring(self) -> None:
        """End a wait in `receive`, now or when it next begins."""
        with contextlib.suppress(BlockingIOError):  # It has enough to read, and will not wait.
            self._bell.send(b"", socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._cleanup.close()

    def _new_socket(self) -> socket.socket:
        made = self._cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        made.setblocking(True)  # Whatever default timeout a program has set.
        return made

    def _address(self, home: Path) -> str:
        """By way of a descriptor, since an address has at most 107 bytes."""
        if home not in self._addresses:
            directory = os.open(home, os.O_PATH)
            self._cleanup.callback(os.close, directory)
            self._addresses[home] = f"/proc/self/fd/{directory}/{self._name}"
        return self._addresses[home]
