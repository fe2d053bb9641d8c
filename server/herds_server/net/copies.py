"""Carries the messages between a journal's owner and the holder of its second copy."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, NoReturn

import grpc

from herds_proto.errors import HerdsError, OutOfSpace
from herds_proto.link.channels import diagnose_refusal
from herds_proto.link.files import RemoteFiles
from herds_proto.link.route import Route
from herds_proto.peers import Peers
from herds_proto.v1 import copies_pb2 as pb
from herds_proto.v1.copies_pb2_grpc import CopiesServicer, CopiesStub
from herds_proto.values import FileStore
from herds_server.storage.feed import Feed, raise_if_final
from herds_server.storage.holder import Holder, Session

_RETRY_S = 0.05
_SILENT_RETRIES_S = 1.0  # Nodes start and stop together, which is not worth a warning.
_RETRY_REFUSED_S = 0.5  # Each attempt may send the whole journal again.

_logger = logging.getLogger(__name__)

_Call = grpc.aio.StreamStreamCall[pb.FromOwner, pb.FromHolder]


class Unavailable(Exception):
    """The session has ended, for the reason given; another may succeed."""

    def __init__(self, reason: str, retry_s: float = _RETRY_S) -> None:
        super().__init__(reason)
        self.retry_s = retry_s


class CopiesService(CopiesServicer):
    """The holder's end. Call `wake` whenever the holder may have something to say."""

    def __init__(
        self,
        holder: Callable[[], Awaitable[Holder | None]],
        files: FileStore,
        *,
        on_message: Callable[[], None],
        on_disk_error: Callable[[OSError], None],
    ) -> None:
        self._holder = holder
        self._files = files
        self._on_message = on_message
        self._on_disk_error = on_disk_error
        self._sessions: dict[Session, asyncio.Event] = {}
        self._closed = False

    def wake(self) -> None:
        for event in self._sessions.values():
            event.set()

    def close(self) -> None:
        self._closed = True
        self.wake()

    async def Hold(  # type: ignore[override]
        self,
        request_iterator: AsyncIterator[pb.FromOwner],
        context: grpc.aio.ServicerContext[pb.FromOwner, pb.FromHolder],
    ) -> None:
        try:
            holder = None if self._closed else await self._holder()
        except HerdsError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        if holder is None:
            why = "it is stopping" if self._closed else "its peers file says `copies: 1`"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, why)
        session = Session()
        woken = self._sessions[session] = asyncio.Event()

        async def read() -> None:
            async for message in request_iterator:
                if self._closed:
                    return
                holder.receive(session, message)
                for digest, nbytes in message.supplied.sent.items():
                    self._files.get(digest, nbytes)  # Ends the upload's lease.
                self._on_message()

        async def write() -> None:
            while not self._closed:
                woken.clear()
                if (message := holder.next_message(session)) is not None:
                    await context.write(message)
                elif session.closed:
                    return
                else:
                    await woken.wait()

        try:
            try:
                await _race(read(), write())
            finally:
                del self._sessions[session]
                if not self._closed:
                    holder.disconnect(session)
        except OSError as error:
            self._on_disk_error(error)
        except (grpc.aio.BaseError, grpc.aio.InternalError):
            pass  # The owner went away under a write.


class Claim:
    """A starting owner's session with its holder."""

    def __init__(self, call: _Call, holding: pb.Holding, remote: RemoteFiles) -> None:
        self._call = call
        self.holding = holding
        self.remote = remote

    async def download(self) -> AsyncIterator[bytes]:
        await _write(self._call, pb.FromOwner(download=pb.Download()))
        remaining = self.holding.size
        while remaining > 0:
            chunk = _accepted(await _read(self._call)).chunk
            remaining -= len(chunk)
            yield chunk


class HolderLink:
    """The owner's end. Call `wake` whenever the feed may have something to say."""

    def __init__(self, peers: Peers, holder_rank: int, files: FileStore) -> None:
        self._rank = holder_rank
        self._files = files
        self._route = Route(peers, holder_rank)
        self._bind()
        self._woken = asyncio.Event()
        self.wake = self._woken.set
        self._retried_s = 0.0
        self._complaint = ""

    async def close(self) -> None:
        await self._route.close()

    def _bind(self) -> None:
        self._stub = CopiesStub(self._route.channel)
        self._remote = RemoteFiles(self._route.channel, self._files)

    @contextlib.asynccontextmanager
    async def claim(self, hello: pb.FromOwner) -> AsyncIterator[Claim]:
        """Raises Unavailable if it is worth trying again, else a HerdsError."""
        async with self._session(hello) as call:
            yield Claim(call, _accepted(await self._hear(call)).holding, self._remote)
        self._retried_s, self._complaint = 0.0, ""

    async def back_off(self, why: Unavailable, consequence: str) -> None:
        self._retried_s += why.retry_s
        if self._retried_s >= _SILENT_RETRIES_S and str(why) != self._complaint:
            self._complaint = str(why)
            address = self._route.address
            _logger.warning("%s: rank %d at %s: %s", consequence, self._rank, address, why)
        await asyncio.sleep(why.retry_s)
        if self._route.follow():
            self._bind()

    async def run(self, feed: Feed, on_change: Callable[[], None]) -> NoReturn:
        """Keep the copy current. Raises once this process has been replaced."""
        while True:
            try:
                async with self._session(feed.connect()) as call:
                    wanted = asyncio.Event()
                    await _race(
                        self._listen(call, feed, wanted, on_change),
                        self._talk(call, feed, on_change),
                        self._supply(feed, wanted),
                    )
            except Unavailable as why:
                feed.disconnect()
                on_change()
                await self.back_off(why, "the journal has no second copy")

    @contextlib.asynccontextmanager
    async def _session(self, hello: pb.FromOwner) -> AsyncIterator[_Call]:
        call = self._stub.Hold()
        try:
            await _write(call, hello)
            yield call
        except grpc.aio.AioRpcError as error:
            reason = str(error.details())
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                reason = "it cannot be reached"
                if hello.hello.starting:
                    refusal = await diagnose_refusal(self._route.peers, self._rank, error)
                    reason = str(refusal or reason)
            raise Unavailable(reason) from None
        finally:
            call.cancel()

    async def _hear(self, call: _Call) -> pb.FromHolder:
        message = await _read(call)
        if message.refusal.reason == pb.Refusal.REASON_MISCONFIGURED and self._route.is_named:
            await self._route.look_up_again()
            self._bind()
            raise Unavailable(message.refusal.message, _RETRY_REFUSED_S)
        return message

    async def _listen(
        self, call: _Call, feed: Feed, wanted: asyncio.Event, on_change: Callable[[], None]
    ) -> None:
        while True:
            message = await self._hear(call)
            feed.receive(message)
            on_change()
            if message.HasField("refusal"):
                raise Unavailable(message.refusal.message, _RETRY_REFUSED_S)
            if message.HasField("want"):
                wanted.set()
            if not message.HasField("ack"):
                self.wake()
            elif self._retried_s and feed.state == "current":
                if self._complaint:
                    _logger.info("the journal's second copy, on rank %d, is current", self._rank)
                self._retried_s, self._complaint = 0.0, ""

    async def _talk(self, call: _Call, feed: Feed, on_change: Callable[[], None]) -> None:
        while True:
            self._woken.clear()
            if (message := feed.next_message()) is None:
                await self._woken.wait()
                continue
            if message.HasField("begin"):
                on_change()
            await _write(call, message)

    async def _supply(self, feed: Feed, wanted: asyncio.Event) -> None:
        while await wanted.wait():
            wanted.clear()
            sent, gone = {}, []
            for digest, nbytes in feed.wanted.items():
                try:
                    await self._remote.send(self._files.intern(digest, nbytes))
                    sent[digest] = nbytes
                except FileNotFoundError:
                    gone.append(digest)
                except OutOfSpace:
                    pass  # The holder asks again.
            feed.supplied(sent, gone)
            self.wake()


async def _write(call: _Call, message: pb.FromOwner) -> None:
    # Writing to a call that has ended raises; the next read says why it ended.
    with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
        await call.write(message)
        return
    await asyncio.sleep(_RETRY_S)


async def _read(call: _Call) -> pb.FromHolder:
    message = await call.read()
    if not isinstance(message, pb.FromHolder):
        raise Unavailable("it ended the session")
    return message


def _accepted(message: pb.FromHolder) -> pb.FromHolder:
    if message.HasField("refusal"):
        raise_if_final(message.refusal)
        raise Unavailable(message.refusal.message)
    return message


async def _race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run them all until one ends, and raise what it raised."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
