"""The node's end of the Link service, and the shortcut that its own programs take."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from msgspec.structs import asdict

from herds.session.line import Line
from herds_proto.errors import ConfigError, Fault, HerdsError, VersionMismatch
from herds_proto.link.handover import Reception
from herds_proto.link.stream import PYTHON, RECOVERING
from herds_proto.link.window import PROTOCOL
from herds_proto.meter import meter
from herds_proto.v1 import link_pb2, link_pb2_grpc
from herds_proto.values import FileStore
from herds_server.core.connection import Connection
from herds_server.core.core import Core, FileMissing

_RECEIPT_DELAY_S = 0.002
_RECOVERY_PATIENCE_S = 1.0

_contents = attrgetter("sequence", "operations")


class LinkService(link_pb2_grpc.LinkServicer):
    def __init__(
        self,
        rank: int,
        npes: int,
        files: FileStore,
        core: Awaitable[Core],
        turn: Callable[[], None],
    ) -> None:
        """`core` is ready once the node has recovered; until then callers count it as away."""
        self._rank, self._npes, self._core, self._turn = rank, npes, core, turn
        self._files = files

    async def Open(self, requests: Any, context: Any) -> None:  # type: ignore[override]
        first = await context.read()
        if first is grpc.aio.EOF:
            return
        fault = self._check(first.greeting) or await self._serve(first.greeting, context)
        if fault:
            rejection = link_pb2.Rejection(kind=fault.kind, message=fault.message)
            await context.write(link_pb2.OpenResponse(rejection=rejection))

    def _check(self, greeting: link_pb2.Greeting) -> Fault | None:
        error: HerdsError | None = None
        if greeting.protocol != PROTOCOL:
            error = VersionMismatch(
                f"PE {self._rank} speaks protocol {PROTOCOL} and its caller {greeting.protocol}; "
                "install the same release of HERDS on both"
            )
        elif greeting.python != PYTHON:
            error = VersionMismatch(
                f"PE {self._rank} runs Python {PYTHON} and its caller {greeting.python:.20}, and "
                f"code cannot travel between them; run the caller with python{PYTHON}"
                + _other_remedy(greeting.python)
            )
        elif (greeting.rank, greeting.npes) != (self._rank, self._npes):
            error = ConfigError(
                f"the address of PE {greeting.rank} of {greeting.npes} leads to PE {self._rank} of "
                f"{self._npes}; the peers files of the caller and the node differ"
            )
        return Fault.of(error) if error else None

    async def _serve(self, greeting: link_pb2.Greeting, context: Any) -> Fault | None:
        try:
            core = await asyncio.wait_for(asyncio.shield(self._core), _RECOVERY_PATIENCE_S)
        except TimeoutError:
            await context.abort(grpc.StatusCode.UNAVAILABLE, RECOVERING)
        work = asyncio.Event()
        connection = core.open(greeting.sender, work.set)
        reception = Reception(self._files, greeting.inbox)
        reader = asyncio.create_task(self._read(core, connection, reception, context))
        try:
            while not connection.closed:
                work.clear()
                if receipt := connection.take():
                    meter.sent_bytes += len(receipt.replies)
                    await context.write(link_pb2.OpenResponse(**asdict(receipt)))
                    continue
                await work.wait()
                if connection.expects_reply:
                    work.clear()
                    timer = asyncio.get_running_loop().call_later(_RECEIPT_DELAY_S, work.set)
                    await work.wait()
                    timer.cancel()
        finally:
            reader.cancel()
            reception.close()
            core.close(connection)
            self._turn()
        return connection.rejection

    async def _read(
        self, core: Core, connection: Connection, reception: Reception, context: Any
    ) -> None:
        try:
            with contextlib.suppress(FileMissing):
                while (request := await context.read()) is not grpc.aio.EOF:
                    batches = list(map(_contents, request.batches[:]))
                    for _, operations in batches:
                        meter.received_bytes += len(operations)
                    if linked := request.linked:
                        reception.accept(linked)
                    core.receive(connection, batches, request.heard)
                    self._turn()
                    await asyncio.sleep(0)  # An answer leaves before the next read is set up.
        except HerdsError as error:
            connection.rejection = Fault.of(error)
        except DecodeError:
            message = f"PE {self._rank} got a malformed message, which is no OpenRequest"
            connection.rejection = Fault.of(HerdsError(message))
        except Exception as error:
            where = f"PE {self._rank}, reading a message,"
            connection.rejection = Fault.raised(HerdsError, where, error)
        finally:
            core.close(connection)


def _other_remedy(python: str) -> str:
    """Only whoever deployed the nodes knows how to give them another Python."""
    if command := os.environ.get("HERDS_REBUILD"):
        return f", or rebuild the nodes: {command.replace('{python}', python[:20])}"
    return ""


class Shortcut:
    """Carries a line to the core of the same process."""

    def __init__(self, line: Line, sender: bytes, core: Core, turn: Callable[[], None]) -> None:
        self._line, self._sender, self._core, self._turn = line, sender, core, turn
        self._loop = asyncio.get_running_loop()
        self._delivery_is_due = False
        self._connection = core.open(sender, self._deliver_soon)

    def wake(self) -> None:
        if self._connection.closed:
            self._connection = self._core.open(self._sender, self._deliver_soon)
        batches, heard = self._line.take()
        if not batches:
            return
        try:
            self._core.receive(
                self._connection, [(b.sequence, b.operations) for b in batches], heard
            )
        except Exception as error:  # No stream breaks here to tell those who wait for it.
            self._line.lost(
                Fault.raised(HerdsError, f"PE {self._line.pe}, reading a batch,", error)
            )
        else:
            self._loop.call_soon(self.wake)
        self._turn()

    async def close(self) -> None:
        self._core.close(self._connection)

    def _deliver_soon(self) -> None:
        if not self._delivery_is_due:
            self._delivery_is_due = True
            self._loop.call_soon(self._deliver)

    def _deliver(self) -> None:
        self._delivery_is_due = False
        while receipt := self._connection.take():
            self._line.receive(receipt)
        if self._connection.rejection:
            self._line.lost(self._connection.rejection)
