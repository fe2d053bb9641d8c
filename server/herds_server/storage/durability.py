"""What a node asks of its journal. The decisions are made elsewhere; this adds time and threads."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpc

from herds_proto.errors import HerdsError
from herds_proto.peers import Peers
from herds_proto.v1.copies_pb2_grpc import add_CopiesServicer_to_server
from herds_proto.values import FileStore, Large
from herds_server.net.copies import CopiesService, HolderLink, Unavailable
from herds_server.storage.directory import take_directory
from herds_server.storage.disk import OsDisk
from herds_server.storage.feed import Feed
from herds_server.storage.holder import Holder
from herds_server.storage.journal import Journal, Sync
from herds_server.storage.owner import Owner
from herds_server.storage.recovery import hello
from herds_server.storage.restoration import Restoration

_TICK_S = 0.25
_COURTESY_S = 1.0  # How long starting and stopping wait for the second copy to be current.

_logger = logging.getLogger(__name__)
_T = TypeVar("_T")


class Durability:
    """A node's journal, and its copy of the previous rank's. Use it from one event loop.

    All but `add_service`, `recover`, `close` and the properties need `recover` to have returned.
    """

    _owner: Owner

    def __init__(
        self,
        directory: Path,
        *,
        rank: int,
        peers: Peers,
        scratch: bool,
        files: FileStore,
        on_progress: Callable[[], None],
        on_fatal: Callable[[HerdsError], None],
    ) -> None:
        self._rank, self._npes, self._peers = rank, len(peers.addresses), peers
        self._scratch, self._files = scratch, files
        self._on_progress, self._on_fatal = on_progress, on_fatal
        self._disk, self._copy_disk = OsDisk(directory), OsDisk(directory / "copy")
        self._lock: int | None = take_directory(
            self._disk, self._copy_disk, rank, peers, scratch=scratch
        )

        self._process = secrets.token_bytes(16)
        self._threads = ThreadPoolExecutor(2, "herds-journal")
        self._restoration = Restoration(files, self._threads)
        self._service = CopiesService(
            self._holder_if_any, files, on_message=self._changed, on_disk_error=self._fail
        )
        self._loading: asyncio.Future[Journal] | None = None
        self._holder: Holder | None = None
        self._link: HolderLink | None = None
        self._roles: list[Owner | Holder] = []
        self._syncing: dict[Owner | Holder, asyncio.Future[None]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._running = False
        self._stopped = False
        self._failure: HerdsError | None = None
        self._compacting = False
        self._down_since: float | None = None
        self._reported: tuple[int, int, bool, str] | None = None
        self._change = asyncio.Event()
        self.epoch = 0

    @property
    def written(self) -> int:
        return self._owner.written if self._running else 0

    @property
    def committed(self) -> int:
        """Written here, and by the holder unless that is down or catching up."""
        return self._owner.committed if self._running else 0

    @property
    def durable(self) -> int:
        """Synced here and by the holder, with the attached files."""
        return self._owner.durable if self._running else 0

    @property
    def full(self) -> bool:
        return self._running and self._owner.full

    @property
    def journal_bytes(self) -> int:
        return self._owner.log.size if self._running else 0

    @property
    def copy_state(self) -> str:
        """One of "none", "current", "catching up", "unreachable" and "full"."""
        if self._peers.copies == 1:
            return "none"
        return self._owner.feed.state if self._running and self._owner.feed else "unreachable"

    @property
    def copy_down_s(self) -> float:
        """For how long the second copy has been making no progress."""
        if self._down_since is None:
            return 0.0
        return max(asyncio.get_running_loop().time() - self._down_since, 1e-3)

    def add_service(self, server: grpc.aio.Server) -> None:
        """The server needs the service for large values too, from the start."""
        add_CopiesServicer_to_server(self._service, server)

    async def recover(self) -> Iterator[bytes]:
        """Settle on a journal, take a new epoch, and return the payloads in order."""
        journal = await self._loaded()
        feed = None
        try:
            if self._peers.copies == 1:
                await self._restoration.restore(journal, None)
            else:
                self._link = HolderLink(self._peers, (self._rank + 1) % self._npes, self._files)
                await self._rejoin(journal, self._link)
                feed = Feed(journal, self._process)
        except OSError as error:
            raise self._disk_error(error) from error
        self._owner = Owner(journal, feed)
        self._roles.append(self._owner)
        self._running, self.epoch = True, journal.promised
        if self._link is not None and feed is not None:
            self._spawn(self._link.run(feed, self._changed))
            await self._wait(lambda: feed.state != "catching up", _COURTESY_S)
        if self._failure is not None:
            raise self._failure
        return self._restoration.replay(self._owner.log.payloads(self._owner.log.size))

    def append(self, payload: bytes, attached: Sequence[Large] = ()) -> int:
        """Write one atomic record, and return its position."""
        try:
            self._owner.append(payload, attached)
        except OSError as error:
            self._fail(error)
        return self._appended()

    def release(self, digests: Iterable[str]) -> int:
        """Record that these attached files are no longer needed."""
        try:
            self._owner.release(digests)
        except OSError as error:
            self._fail(error)
        return self._appended()

    def sync(self) -> None:
        """Have all that is written become durable soon."""
        if not (self._scratch or self._stopped):
            self._owner.request_sync()
            self._guarded(self._start_sync, self._owner)
            if self._link is not None:
                self._link.wake()

    def compact(self, snapshot: Iterator[tuple[bytes, Sequence[Large]]]) -> Awaitable[None]:
        """Replace all records so far with `snapshot`. Await one call before making the next."""
        if self._compacting:
            raise RuntimeError("a compaction is already under way")
        self._compacting = True
        return self._compact(self._owner.compact(snapshot))

    async def close(self) -> None:
        if self._lock is None:
            return
        lock, self._lock = self._lock, None
        try:
            if self._running and not self._stopped:
                self._guarded(self._tick, 0.0)
                await self._wait(
                    lambda: self.durable == self.written or self._down_since is not None,
                    _COURTESY_S,
                )
            await self._wait(lambda: not self._syncing, _COURTESY_S)
        finally:
            self._stop()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._link is not None:
                await self._link.close()
            await asyncio.to_thread(self._threads.shutdown)
            os.close(lock)

    async def _loaded(self) -> Journal:
        if self._loading is None:
            self._loading = self._in_thread(self._load)
            self._spawn(self._keep_time())
        journal = await asyncio.shield(self._loading)
        if self._holder is not None and self._holder not in self._roles:
            self._roles.append(self._holder)
        return journal

    def _load(self) -> Journal:
        try:
            journal = Journal(self._disk, self._rank, self._npes, scratch=self._scratch)
            self._restoration.pin(journal)
            if self._copy_disk.path.exists():
                previous = (self._rank - 1) % self._npes
                copy = Journal(self._copy_disk, previous, self._npes, scratch=self._scratch)
                self._holder = Holder(copy, self._restoration.intern_checked)
                if self._peers.copies == 1:
                    _logger.warning("with `copies: 1`, %s is stale; remove it", copy.disk.path)
                elif copy.damage:
                    _logger.warning("%s; rank %d will replace it", copy.damage, previous)
        except OSError as error:
            raise self._disk_error(error) from error
        return journal

    async def _holder_if_any(self) -> Holder | None:
        await self._loaded()
        return self._holder if self._peers.copies > 1 else None

    async def _rejoin(self, journal: Journal, link: HolderLink) -> None:
        while not self._stopped:
            try:
                async with link.claim(hello(journal, self._process, starting=True)) as claim:
                    return await self._restoration.restore(journal, claim)
            except Unavailable as why:
                await link.back_off(why, "waiting for the journal's second copy")
        raise self._failure or HerdsError(f"rank {self._rank} was stopped while it was starting")

    def _appended(self) -> int:
        if self._link is not None:
            self._link.wake()
        return self._owner.written

    async def _compact(self, steps: Iterator[None]) -> None:
        journal = self._owner.journal
        try:
            while not self._stopped and self._guarded(next, steps, True) is None:
                await asyncio.sleep(0)
            self._changed()
            await self._wait(lambda: journal.draft is None)
            if not self._stopped:
                self._guarded(self._tick, 0.0)  # There may be room for the ballast again.
        finally:
            self._compacting = False

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            # Not the clock's time: if we were the ones who stalled, the peer is not to blame.
            self._tick(_TICK_S)

    def _tick(self, elapsed_s: float) -> None:
        for role in self._roles:
            role.tick(elapsed_s)
        self._changed()
        if self._link is not None:
            self._link.wake()

    def _changed(self) -> None:
        """Act on whatever the state machines have just been told."""
        if self._stopped:
            return
        for role in self._roles:
            self._guarded(self._start_sync, role)
        self._service.wake()
        self._change.set()
        if not self._running:
            return
        owner = self._owner
        owner.advance()
        if owner.feed is None or owner.feed.available:
            self._down_since = None
        elif self._down_since is None:
            self._down_since = asyncio.get_running_loop().time()
        now = (owner.committed, owner.durable, owner.full, self.copy_state)
        if now != self._reported:
            self._reported = now
            self._on_progress()

    def _start_sync(self, role: Owner | Holder) -> None:
        if role not in self._syncing and role.wants_sync:
            sync = role.begin_sync()
            running = self._syncing[role] = self._in_thread(sync.run)
            running.add_done_callback(lambda _: self._guarded(self._end_sync, role, sync))

    def _end_sync(self, role: Owner | Holder, sync: Sync) -> None:
        running = self._syncing.pop(role)
        if (error := running.exception()) is not None:
            self._fail(error)  # After a failed fsync, a second one proves nothing.
        elif not self._stopped:
            role.end_sync(sync)
            self._changed()
            if self._link is not None:
                self._link.wake()

    async def _wait(self, done: Callable[[], bool], timeout_s: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not (self._stopped or done()):
                    self._change.clear()
                    await self._change.wait()

    def _in_thread(self, work: Callable[[], _T]) -> asyncio.Future[_T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) is not None:
                self._fail(error)

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(ended)

    def _guarded(self, work: Callable[..., _T], *args: object) -> _T | None:
        try:
            return work(*args)
        except OSError as error:
            self._fail(error)
            return None

    def _disk_error(self, error: BaseException) -> HerdsError:
        failure = HerdsError(
            f"the journal in {self._disk.path} has failed: {error!r}; "
            f"check the disk, and start rank {self._rank} again"
        )
        failure.__cause__ = error
        return failure

    def _fail(self, error: BaseException) -> None:
        if not self._stopped:
            self._failure = error if isinstance(error, HerdsError) else self._disk_error(error)
            self._stop()
            self._on_fatal(self._failure)

    def _stop(self) -> None:
        self._stopped = True
        if self._running:
            self._owner.halted = True
        self._service.close()
        self._change.set()
        for task in self._tasks:
            task.cancel()
