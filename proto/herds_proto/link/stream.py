"""Carries a caller's window to a node over one gRPC stream, and reconnects when it breaks."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections.abc import Awaitable
from typing import TypeAlias

import grpc

from herds_proto.errors import ConfigError, Fault, HerdsError, NodeLost
from herds_proto.link.channels import diagnose_refusal
from herds_proto.link.files import RemoteFiles
from herds_proto.link.handover import Handover
from herds_proto.link.route import Route
from herds_proto.link.window import PROTOCOL, Caller, Receipt
from herds_proto.meter import meter
from herds_proto.peers import Peers
from herds_proto.v1 import link_pb2, link_pb2_grpc
from herds_proto.values import FileStore, Large

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

RECOVERING = "it is still recovering its journal"  # A node's reason for turning a stream away.

_RETRY_S_MIN = 0.01
_RETRY_S_MAX = 0.25
_AT_ONCE_S = 0.25
_RECONNECT_S = 1.0  # Enough for gRPC's backoff and ours to find a node that has just come back.

_Call: TypeAlias = "grpc.aio.StreamStreamCall[link_pb2.OpenRequest, link_pb2.OpenResponse]"
_BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError, EOFError, TimeoutError)


class Stream:
    """Opens on first use, and lives on the event loop that made it."""

    def __init__(self, peers: Peers, rank: int, sender: bytes, caller: Caller, files: FileStore):
        self._rank, self._caller, self._local_files = rank, caller, files
        self._timeout = peers.node_timeout
        self._greeting = link_pb2.Greeting(
            protocol=PROTOCOL, python=PYTHON, rank=rank, npes=len(peers.addresses), sender=sender
        )
        self._route = Route(peers, rank)
        self._bind()
        self._handover = Handover()
        self._work = asyncio.Event()
        self._down_since = 0.0
        self._overdue = False
        self._channel_is_new = True
        self._task = asyncio.create_task(self._run())

    def wake(self) -> None:
        self._work.set()
        if self._overdue:  # The node may be back by now, so a new call must not fail untried.
            self._overdue = False
            self._down_since = time.monotonic() - max(self._timeout - _RECONNECT_S, 0)

    def link_ahead(self, file: Large) -> bool:
        """On any thread: hand a file over, for a batch that is about to be queued, if we can."""
        handover = self._handover
        if is_linked := handover.link(file):
            handover.ahead.append(file.digest)
        return is_linked

    async def send_ahead(self, file: Large) -> None:
        """Upload a file beside the stream, for a batch that is about to be queued."""
        await self.files.send(file)
        self._handover.ahead.append(file.digest)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._route.close()

    def _bind(self) -> None:
        channel, share_host = self._route.channel, self._route.peers.share_files
        self._stub = link_pb2_grpc.LinkStub(channel)
        self.files = RemoteFiles(channel, self._local_files, share_host=share_host)
        self.staging: FileStore | None = None  # Where to write large values bound for this node.

    async def _rebind_after(self, reopening: Awaitable[None]) -> None:
        with contextlib.suppress(ConfigError):  # Somebody may be replacing the credentials.
            await reopening
        self._bind()

    def _has_moved(self) -> bool:
        if moved := self._route.follow():
            self._bind()
        return moved

    async def _run(self) -> None:
        self._down_since = time.monotonic()
        while True:
            began = time.monotonic()
            try:
                await self._serve()
            except _BROKEN as error:
                if not self._has_moved():
                    await self._consider_lost(error, at_once=time.monotonic() - began < _AT_ONCE_S)
            except HerdsError as error:
                if not self._has_moved():  # Another node may have taken the old address.
                    await self._consider_refused(error)
            except Exception as error:  # A dead pump must not leave anybody waiting.
                self._caller.lost(Fault.raised(HerdsError, f"the link to PE {self._rank}", error))
            down_s = time.monotonic() - self._down_since
            await asyncio.sleep(min(max(down_s / 20, _RETRY_S_MIN), _RETRY_S_MAX))
            while not self._caller.wanted:
                self._work.clear()
                await self._work.wait()
                self._down_since = time.monotonic()

    async def _consider_refused(self, error: HerdsError) -> None:
        if not (isinstance(error, ConfigError) and self._route.is_named):
            self._caller.lost(Fault.of(error))
            return
        if self._is_due():
            self._report_overdue(error)
        await self._rebind_after(self._route.look_up_again())

    async def _consider_lost(self, error: Exception, *, at_once: bool) -> None:
        reason = "it does not answer"
        if isinstance(error, grpc.aio.AioRpcError):
            reason = (error.details() or reason).rpartition(": ")[2]  # After gRPC's preambles.
            if refusal := await diagnose_refusal(self._route.peers, self._rank, error):
                self._caller.lost(Fault.of(refusal))
                return
        is_due = self._is_due()
        is_stale = is_due and at_once and not (self._overdue or self._channel_is_new)
        if is_stale:  # While it backs off, gRPC repeats its last failure without trying.
            await self._rebind_after(self._route.reopen())
        elif is_due:
            waited = self._timeout >= _RETRY_S_MIN
            absence = f"has been away for over {self._timeout:g} s" if waited else "is away"
            message = f"PE {self._rank} at {self._route.address} {absence} ({reason})"
            if waited and reason != RECOVERING:
                message += ". Start its node again; it will resume from its journal."
            self._report_overdue(NodeLost(message))
        self._channel_is_new = is_stale

    def _is_due(self) -> bool:
        return time.monotonic() - self._down_since >= self._timeout

    def _report_overdue(self, error: HerdsError) -> None:
        self._caller.lost(Fault.of(error))
        self._overdue = True

    async def _serve(self) -> None:
        call, self._greeting.inbox = self._stub.Open(), self._handover.token
        try:
            # No deadline: a kernel may hold the GIL, and gRPC's pings notice a frozen node.
            await call.write(link_pb2.OpenRequest(greeting=self._greeting))
            welcome = await self._read(call)
            self.staging = await self.files.staging()
            self._handover.open(self.files.directory)
            await self._pump(call, welcome)
        finally:
            call.cancel()

    async def _pump(self, call: _Call, welcome: Receipt) -> None:
        self._overdue = False
        self._caller.receive(welcome)
        tasks = [asyncio.create_task(self._listen(call)), asyncio.create_task(self._write(call))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._down_since = time.monotonic()
            self._handover.close()
            self._handover = Handover()
            self._caller.broken()
            endings = await asyncio.gather(*tasks, return_exceptions=True)
        errors = [ending for ending in endings if isinstance(ending, Exception)]
        raise errors[0] if errors else EOFError

    async def _read(self, call: _Call) -> Receipt:
        response = await call.read()
        if not isinstance(response, link_pb2.OpenResponse):
            raise EOFError
        if response.HasField("rejection"):
            raise Fault(response.rejection.kind, response.rejection.message).error()
        receipt = Receipt(
            response.applied, response.durable, response.replies, response.pulls_answered
        )
        meter.received_bytes += len(receipt.replies)
        return receipt

    async def _listen(self, call: _Call) -> None:
        while True:
            self._caller.receive(await self._read(call))

    async def _write(self, call: _Call) -> None:
        """The only writer, as gRPC demands. What queues up during one write goes in the next."""
        while True:
            self._work.clear()
            if not await self._write_once(call):
                await self._work.wait()

    async def _write_once(self, call: _Call) -> bool:
        """A function of its own, so that no variable holds on to a file while the link is idle."""
        batches, heard = self._caller.take()
        if not batches:
            return False
        request = link_pb2.OpenRequest(heard=heard)
        for batch in batches:
            for file in batch.files:
                await self._send(file)
            meter.sent_bytes += len(batch.operations)
            request.batches.add(sequence=batch.sequence, operations=batch.operations)
        if linked := self._handover.take():
            request.linked.extend(linked)
        await call.write(request)
        return True

    async def _send(self, file: Large) -> None:
        if file.digest in self._handover.ahead:
            self._handover.ahead.remove(file.digest)
        elif not self._handover.link(file):
            await self.files.send(file)
