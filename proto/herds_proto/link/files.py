"""Sending and receiving large values in checked chunks, and reading them in place on one host."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from herds_proto.errors import OutOfSpace
from herds_proto.meter import meter
from herds_proto.v1 import files_pb2 as pb
from herds_proto.v1.files_pb2_grpc import FilesStub
from herds_proto.values import FileStore, Large
from herds_proto.values.store import is_own_token

T = TypeVar("T")

CHUNK_BYTES = 1 << 20
_TRANSFERS_MAX = 8  # At once, per node: each takes a thread and a few chunks of memory.


class RemoteFiles:
    """One node's file store, as seen from a process whose own store is `local`.

    With `share_host`, files are shared through the node's directory, if this user of this
    host owns it.
    A failed call raises `grpc.aio.AioRpcError` and can simply be repeated.
    """

    def __init__(
        self, channel: grpc.aio.Channel, local: FileStore, *, share_host: bool = False
    ) -> None:
        self._stub = FilesStub(channel)
        self._local = local
        self._share_host = share_host
        self.directory: Path | None = None  # The node's, once it is known to be shared.
        self._staging: FileStore | None = None
        self._transfers = asyncio.Semaphore(_TRANSFERS_MAX)

    async def staging(self) -> FileStore:
        """The store in which to freeze values for this node, so that sending copies least."""
        if self._staging is None:
            directory = await self._shared_directory()
            if directory and not self._local.directory and os.access(directory, os.W_OK):
                self._staging = FileStore(None, near=directory)
            else:
                self._staging = self._local
        return self._staging

    async def send(self, large: Large) -> None:
        """Return once the node has `large`. Call it once for each message that mentions it.

        Raises OutOfSpace if the node's disk is full, FileNotFoundError if our own copy is gone.
        """
        async with self._transfers:
            call = self._stub.Upload()
            try:
                reply = await self._upload(call, large)
                await call.code()
            finally:
                call.cancel()
        if not reply.stored:
            raise OutOfSpace(reply.out_of_space)

    def share(self, large: Large) -> bool:
        """Make `large` present if that takes no message. Any thread may call this."""
        if self.directory and not large.present:
            with contextlib.suppress(OSError):  # Another file system, say: a download will tell.
                large.store.adopt(large, self.directory / large.digest)
        return large.present

    async def receive(self, large: Large) -> None:
        """Make `large` present. Raises FileNotFoundError if the node no longer has it."""
        await self._shared_directory()
        if self.share(large):
            return
        async with self._transfers:
            call = self._stub.Download(pb.DownloadRequest(file=_name(large)))
            try:
                await write_chunks(large, (reply.chunk async for reply in call))
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.NOT_FOUND:
                    raise FileNotFoundError(error.details()) from None
                raise
            finally:
                call.cancel()

    async def _upload(self, call: Any, large: Large) -> pb.UploadResponse:
        # Writing to a call that has failed raises InvalidStateError; the next read says why.
        with contextlib.suppress(asyncio.InvalidStateError):
            await call.write(pb.UploadRequest(file=_name(large)))
        reply: pb.UploadResponse = await call.read()
        if reply.stored:
            return reply
        verdict: asyncio.Future[pb.UploadResponse] = asyncio.ensure_future(call.read())
        try:
            with contextlib.suppress(asyncio.InvalidStateError):
                async for chunk in read_chunks(large):
                    if verdict.done():
                        break
                    await call.write(pb.UploadRequest(chunk=chunk))
                await call.done_writing()
            return await verdict
        finally:
            verdict.cancel()
            await asyncio.gather(verdict, return_exceptions=True)

    async def _shared_directory(self) -> Path | None:
        if self._share_host and self.directory is None:
            place = await self._stub.Locate(pb.LocateRequest())
            directory = Path(os.fsdecode(place.directory))
            if await asyncio.to_thread(is_own_token, directory / place.token):
                self.directory = directory
            else:
                self._share_host = False
        return self.directory


class DiskWork:
    """Runs one transfer's blocking calls in order, off the event loop.

    `cleanup` runs after the last of them, even if the task is cancelled in the middle of one:
    a file is never closed under a write.
    """

    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1, "herds-disk")

    def run(self, call: Callable[..., T], *args: object) -> asyncio.Future[T]:
        """The call starts now, so the network can go on before its result is awaited."""
        future = asyncio.wrap_future(self._thread.submit(call, *args))
        # If the transfer ends first, this call's error is not worth a log line.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        closed = asyncio.wrap_future(self._thread.submit(self.cleanup.close))
        self._thread.shutdown(wait=False)
        await asyncio.shield(closed)


async def read_chunks(large: Large) -> AsyncIterator[bytes]:
    """The bytes of `large`. Raises FileNotFoundError if it is missing or proves to be damaged."""
    async with DiskWork() as disk:
        pieces = large.pieces(CHUNK_BYTES)
        disk.cleanup.callback(pieces.close)
        try:
            reading = disk.run(next, pieces, b"")
            while chunk := await reading:
                reading = disk.run(next, pieces, b"")
                meter.sent_bytes += len(chunk)
                yield chunk
        except FileNotFoundError:
            await disk.run(large.verify)
            raise


async def write_chunks(large: Large, chunks: AsyncIterable[bytes]) -> None:
    """Make `large` present from its bytes. Raises ValueError if they are the wrong ones."""
    async with DiskWork() as disk:
        draft = await disk.run(disk.cleanup.enter_context, large.store.draft(large.nbytes))
        writing = disk.run(draft.append, b"")
        async for chunk in chunks:
            meter.received_bytes += len(chunk)
            previous, writing = writing, disk.run(draft.append, chunk)
            await previous
        await writing
        await disk.run(large.store.publish, draft, large)


def _name(large: Large) -> pb.FileName:
    return pb.FileName(digest=large.digest, nbytes=large.nbytes)
