"""Hands large values to a node on this host as hard links, at no cost in messages.

The caller links each file into a directory of its stream's own, among the node's files, and names
it in its next request. Whichever end outlives the stream removes what is left there.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from herds_proto.v1.link_pb2 import Linked
from herds_proto.values import FileStore, Large
from herds_proto.values.disk import link
from herds_proto.values.store import INBOX_SUFFIX


def _inbox(values: Path, token: bytes) -> str:
    return f"{values}/{token[:16].hex()}{INBOX_SUFFIX}"


class Handover:
    """The caller's end, for one stream. Any thread may `link`."""

    def __init__(self) -> None:
        self.token = secrets.token_bytes(16)
        self.ahead: list[str] = []  # The digests that the node has, or gets, before their batches.
        self._inbox: str | None = None
        self._linked: list[Linked] = []
        self._serials = itertools.count()

    def open(self, values: Path | None) -> None:
        """`values` is the node's directory, if we share it."""
        self._inbox = _inbox(values, self.token) if values else None

    def link(self, large: Large) -> bool:
        """False if the file has to be uploaded."""
        if (inbox := self._inbox) is None or (source := large.path) is None:
            return False
        serial = next(self._serials)
        try:
            if not os.path.isdir(inbox):
                Path(inbox).mkdir(exist_ok=True)
            link(source, f"{inbox}/{serial}")
        except OSError:  # Another file system, or a file that has lost its last name.
            return False
        self._linked.append(Linked(serial=serial, digest=large.digest, nbytes=large.nbytes))
        return True

    def take(self) -> list[Linked]:
        linked = self._linked[:]
        del self._linked[: len(linked)]
        return linked

    def close(self) -> None:
        inbox, self._inbox = self._inbox, None
        if inbox:
            shutil.rmtree(inbox, ignore_errors=True)


class Reception:
    """The node's end."""

    def __init__(self, files: FileStore, token: bytes) -> None:
        assert files.directory is not None
        self._files, self._inbox = files, _inbox(files.directory, token)

    def accept(self, linked: Iterable[Linked]) -> None:
        for file in linked:
            large = self._files.intern(file.digest, file.nbytes)
            with contextlib.suppress(FileNotFoundError):  # Then its batch ends the stream.
                self._files.take_in(large, f"{self._inbox}/{file.serial}")
                self._files.lease(large)

    def close(self) -> None:
        shutil.rmtree(self._inbox, ignore_errors=True)
