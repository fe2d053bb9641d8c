"""Carries out a `Recovery`: downloads the copy if need be, and checks and fetches the files."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial

from herds_proto.values import FileStore, Large
from herds_server.net.copies import Claim
from herds_server.storage.journal import Journal
from herds_server.storage.recovery import Recovery


class Restoration:
    """Until the records have been replayed, it alone keeps their files from being collected."""

    def __init__(self, files: FileStore, threads: Executor) -> None:
        self._files, self._threads = files, threads
        self._pinned: list[Large] = []
        self._replayed = False

    def pin(self, journal: Journal) -> None:
        files = journal.log.files if journal.log else {}
        self._pinned = [self._files.intern(digest, nbytes) for digest, nbytes in files.items()]

    def intern_checked(self, digest: str, nbytes: int) -> Large:
        large = self._files.intern(digest, nbytes)
        # Until the node has swept its store, what a power cut left half written may lie there.
        if not self._replayed and large.present:
            large.verify()
        return large

    async def restore(self, journal: Journal, claim: Claim | None) -> None:
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        recovery = Recovery(journal, claim.holding if claim else None)
        if claim is not None and recovery.downloading:
            async for chunk in claim.download():
                recovery.receive(chunk)
        await in_thread(lambda: recovery.settle(secrets.token_bytes(16)))
        self.pin(journal)
        absent = await in_thread(self._absent)
        if claim is not None:
            for large in absent:
                with contextlib.suppress(FileNotFoundError, ValueError):
                    await claim.remote.receive(large)
        if absent:
            await in_thread(lambda: recovery.cut_incomplete(self._files.intern))
            self.pin(journal)
        journal.needs_sync(list(self._pinned))
        await in_thread(recovery.open_epoch)

    def replay(self, payloads: Iterator[bytes]) -> Iterator[bytes]:
        yield from payloads
        self._pinned, self._replayed = [], True

    def _absent(self) -> list[Large]:
        return [large for large in self._pinned if not (large.present and large.verify())]
