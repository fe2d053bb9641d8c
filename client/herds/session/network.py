"""A session's real network: gRPC streams on an event loop that another thread runs."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import secrets
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import grpc
import uvloop

from herds.session.line import Line
from herds_proto.errors import Fault, HerdsError
from herds_proto.link.stream import Stream
from herds_proto.peers import Peers
from herds_proto.values import FileStore, Large

T = TypeVar("T")

_LINGER_S = 0.002


class Pump(Protocol):
    def wake(self) -> None: ...

    async def close(self) -> None: ...


class GrpcNetwork:
    def __init__(self, peers: Peers, loop: asyncio.AbstractEventLoop, files: FileStore) -> None:
        self.files = files
        self.sender = secrets.token_bytes(16)
        self._peers, self._loop = peers, loop
        self._pumps: dict[int, Pump] = {}
        self._closed = False

    now = staticmethod(time.monotonic)

    def connect(self, line: Line) -> None:
        self._loop.call_soon_threadsafe(self._connect, line)

    def open_pump(self, line: Line) -> Pump:
        return Stream(self._peers, line.pe, self.sender, line, self.files)

    def wake(self, pe: int) -> None:
        self._loop.call_soon_threadsafe(self._wake, pe)

    def soon(self, callback: Callable[[], None]) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._loop.call_later, _LINGER_S, callback)

    def get(self, queue: SimpleQueue[T], timeout: float | None) -> T:
        return queue.get(timeout=timeout)

    def staging(self, pe: int) -> FileStore | None:
        if (pump := self._pumps.get(pe)) is None:
            return None
        return pump.staging if type(pump) is Stream else self.files

    def upload(self, pe: int, files: Sequence[Large]) -> None:
        if (pump := self._pumps.get(pe)) is not None:
            files = [file for file in files if type(pump) is Stream and not pump.link_ahead(file)]
        if files:
            # If this fails, the stream sends the files itself once the node is back.
            with contextlib.suppress(grpc.aio.AioRpcError):
                self._wait(self._upload(pe, files), None)

    def download(self, pe: int, file: Large, timeout: float | None) -> bool:
        try:
            if type(pump := self._pumps[pe]) is Stream and not pump.files.share(file):
                self._wait(pump.files.receive(file), timeout)
        except (grpc.aio.AioRpcError, FileNotFoundError, ValueError):
            return False
        return True

    def close(self) -> None:
        self._wait(self.aclose(), None)

    async def aclose(self) -> None:
        self._closed = True
        await asyncio.gather(*(pump.close() for pump in self._pumps.values()))

    def _connect(self, line: Line) -> None:
        try:
            if self._closed:
                raise HerdsError("this cluster has been closed")
            self._pumps[line.pe] = self.open_pump(line)
        except HerdsError as error:
            self._pumps[line.pe] = _Unusable(line, Fault.of(error))
            self._wake(line.pe)

    def _wake(self, pe: int) -> None:
        self._pumps[pe].wake()

    async def _upload(self, pe: int, files: Sequence[Large]) -> None:
        if type(pump := self._pumps[pe]) is Stream:
            for file in files:
                await pump.send_ahead(file)

    def _wait(self, work: Coroutine[Any, Any, None], timeout: float | None) -> None:
        future: concurrent.futures.Future[None] = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            future.result(timeout)
        finally:
            future.cancel()


class _Unusable:
    """Stands for a stream that cannot even be set up, and fails every call with the reason."""

    def __init__(self, line: Line, fault: Fault) -> None:
        self._line, self._fault = line, fault

    def wake(self) -> None:
        if self._line.wanted:
            self._line.lost(self._fault)

    async def close(self) -> None:
        pass


class _Helpers(concurrent.futures.ThreadPoolExecutor):
    """Python stops every pool as a script ends, which is before its last tasks and its flush."""

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        with contextlib.suppress(RuntimeError):
            return super().submit(fn, *args, **kwargs)
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_result(fn(*args, **kwargs))
        return future


def client_loop() -> asyncio.AbstractEventLoop:
    """The one loop for all of this process's clusters: gRPC's poller serves several badly."""
    with _loop_lock:
        return _start_loop(os.getpid())


_loop_lock = threading.Lock()


@functools.cache
def _start_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    loop.set_default_executor(_Helpers())
    threading.Thread(target=loop.run_forever, name="herds-network", daemon=True).start()
    return loop
