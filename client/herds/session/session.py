"""Batches a caller's definitions for each PE, and keeps them in order with its requests."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Container, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from herds.session.calls import Calls
from herds.session.line import Inbox, Line
from herds_proto import ops
from herds_proto.errors import Fault, HerdsError
from herds_proto.link.window import PACKET_BYTES
from herds_proto.meter import meter
from herds_proto.monitoring import Output
from herds_proto.values import Codec, FileStore, Large
from herds_proto.values.store import DeferredStore

T = TypeVar("T")

BATCH_DEFINITIONS = 2048
_FIRST_CONTACT_S = 1.0


class Network(Protocol):
    """Streams and time: real ones, or the simulator's. Every method is thread-safe."""

    files: FileStore

    def connect(self, line: Line) -> None: ...

    def wake(self, pe: int) -> None:
        """The line to `pe` has something to send."""

    def soon(self, callback: Callable[[], None]) -> None:
        """Call back after a moment, long enough for a loop of definitions to fill a batch."""

    def now(self) -> float: ...

    def get(self, queue: SimpleQueue[T], timeout: float | None) -> T:
        """As `queue.get`."""

    def staging(self, pe: int) -> FileStore | None:
        """Where to freeze a value that is bound for `pe`, once the node has said so."""

    def upload(self, pe: int, files: Sequence[Large]) -> None:
        """Send files ahead of their batch, so that the stream need not stop for them."""

    def download(self, pe: int, file: Large, timeout: float | None) -> bool:
        """Make a node's file present here. False if it is worth asking the node afresh."""


class Session:
    """Thread-safe. Adding a definition takes no lock: a list's `append` is atomic."""

    def __init__(self, npes: int, network: Network) -> None:
        self.npes = npes
        self.network = network
        self.lock = threading.Lock()
        self.lines: dict[int, Line] = {}
        self.inboxes: set[Inbox] = set()
        self.tenants: set[Callable[[HerdsError], None]] = set()  # How to end each lease's work.
        self.on_break: Callable[[Fault], None] = lambda fault: None
        self.on_output: Callable[[Output], object] = lambda output: None  # On the waiting thread.
        self.halt: Callable[[], BaseException] | None = None
        self.uploaded: list[Container[int]] = [()] * npes  # The code that each PE has from us.
        self._codec = Codec(network.files)
        self._queues: list[list[ops.Definition]] = [[] for _ in range(npes)]
        self._queued_bytes = [0] * npes
        self._sweep_is_due = False
        self._deferred: dict[int, FileStore] = {}

    # Definitions

    def emit(self, pe: int, definition: ops.Definition) -> None:
        if not self._sweep_is_due:
            self._start_sweeping()
        queue = self._queues[pe]
        queue.append(definition)
        if len(queue) >= BATCH_DEFINITIONS:
            self._send(pe)
        elif not self._sweep_is_due:  # A sweep has just missed it.
            self._start_sweeping()

    def emit_heavy(
        self, pe: int, definition: ops.Definition, nbytes: int, files: Sequence[Large]
    ) -> None:
        if files:
            self.check()
            self.line(pe)
            self.network.upload(pe, files)
        self.emit(pe, definition)
        self._queued_bytes[pe] += nbytes
        if files or self._queued_bytes[pe] >= PACKET_BYTES // 2:
            self._send(pe)

    def staging(self, pe: int) -> FileStore:
        """Where to freeze a value for `pe`, so that a large one is copied only once."""
        if files := self.network.staging(pe) or self._deferred.get(pe):
            return files
        return self._deferred.setdefault(pe, DeferredStore(partial(self._find_staging, pe)))

    def _find_staging(self, pe: int) -> FileStore:
        if not self.line(pe).is_lost and self.network.staging(pe) is None:
            self._deferred[pe] = self.network.files  # A node that is away is awaited only once.
            with contextlib.suppress(HerdsError), Calls(self, _FIRST_CONTACT_S) as calls:
                calls.ask(pe, ops.Ping)
                calls.finish()
        return self.network.staging(pe) or self.network.files

    def upload(self, pe: int, upload: ops.Upload) -> None:
        line = self.line(pe)
        with self.lock:
            if line.window.uploads_are_many:
                self.seal(pe)
                line.window.forget_uploads()
            line.window.upload(upload)

    def seal(self, pe: int) -> None:
        """With the lock held: make a batch of what is queued for `pe`, whose line exists."""
        queue = self._queues[pe]
        if definitions := queue[:]:
            self._queued_bytes[pe] = 0
            self.lines[pe].window.define(definitions)
            del queue[: len(definitions)]  # Last, so that Ctrl-C can repeat one but not lose one.

    def _send(self, pe: int) -> None:
        window = self.line(pe).window
        with self.lock:
            self.seal(pe)
        while not window.has_credit:
            with meter.waiting_for_credit(), Calls(self) as calls:
                calls.ask(pe, ops.Ping if window.applied < window.sequence else ops.Sync)
                calls.finish()

    def _start_sweeping(self) -> None:
        self.check()
        self.network.soon(self._sweep)
        self._sweep_is_due = True

    def _sweep(self) -> None:
        """Send what waits on an idle link. On a busy one it can gather company."""
        self._sweep_is_due, more = False, False
        for pe in [pe for pe, queue in enumerate(self._queues) if queue]:
            window = self.line(pe).window
            with self.lock:
                if window.applied == window.sequence:
                    self.seal(pe)
            more = True
        if more and not self._sweep_is_due:
            self._sweep_is_due = self.halt is None
            self.network.soon(self._sweep)

    # Requests

    def line(self, pe: int) -> Line:
        if (line := self.lines.get(pe)) is None:
            with self.lock:
                if (line := self.lines.get(pe)) is None:
                    line = Line(pe, self._codec, self.lock, self.network.wake, self._broke)
                    self.network.connect(line)
                    self.lines[pe], self.uploaded[pe] = line, line.window.uploaded
        return line

    def tell(self, pe: int, request: ops.Request, *, in_order: bool = False) -> None:
        """Send a request that has no answer; `in_order`, after all that was defined before it."""
        line = self.line(pe)
        with self.lock:
            if in_order:
                self.seal(pe)
            line.window.ask(request)

    def ask(self, pe: int, request: Callable[..., Any], *fields: Any) -> list[Any]:
        """Make one call and wait for its answer."""
        with Calls(self) as calls:
            call = calls.ask(pe, request, *fields)
            calls.finish()
            return calls.answers[call]

    def ask_all(
        self, request: Callable[..., Any], *fields: Any, timeout: float | None = None
    ) -> list[list[Any]]:
        with Calls(self, timeout) as calls:
            asked = [calls.ask(pe, request, *fields) for pe in range(self.npes)]
            calls.finish()
            return [calls.answers[call] for call in asked]

    def unapplied(self) -> list[int]:
        """The PEs that have yet to confirm one of our definitions."""
        return [
            pe
            for pe, queue in enumerate(self._queues)
            if queue
            or ((line := self.lines.get(pe)) and line.window.applied < line.window.sequence)
        ]

    def publish(self, timeout: float | None = None) -> None:
        """Wait until our definitions so far are visible to everybody."""
        if pes := self.unapplied():
            with Calls(self, timeout) as calls:
                for pe in pes:
                    calls.ask(pe, ops.Ping)
                calls.finish()

    def setbacks(self) -> int:
        """Grows whenever a node may have lost definitions that it had confirmed."""
        return sum([line.window.setbacks for line in list(self.lines.values())])

    def reconfirm(self, timeout: float | None = None) -> int:
        """Wait until each node in reach holds our definitions, and return `setbacks` as of then.

        A key that we have defined anew may still show its old failure to another PE, if its node
        has yet to hear from us or has lost power since. It cannot, between two equal answers.
        """
        while True:
            setbacks = self.setbacks()
            with Calls(self, timeout) as calls:
                for pe in self._undurable():
                    if not self.line(pe).is_lost:
                        calls.ask(pe, ops.Ping)
                calls.finish()
            if setbacks == self.setbacks():
                return setbacks

    def _undurable(self) -> list[int]:
        return [
            pe
            for pe, queue in enumerate(self._queues)
            if queue
            or ((line := self.lines.get(pe)) and line.window.durable < line.window.sequence)
        ]

    def sync(self, timeout: float | None = None) -> None:
        """Wait until our definitions so far, and what our regions computed, are durable."""
        lines = [line for line in list(self.lines.values()) if line.has_unsynced_results]
        with Calls(self, timeout) as calls:
            for pe in sorted({*self._undurable(), *(line.pe for line in lines)}):
                calls.ask(pe, ops.Sync)
            calls.finish()
        for line in lines:
            line.has_unsynced_results = False

    def raise_refusal(self) -> None:
        """Raise, once, the first definition that was refused."""
        first = None
        for line in list(self.lines.values()):
            if line.refusals:
                with self.lock:
                    refusals, line.refusals = line.refusals, []
                first = first or next(iter(refusals), None)
        if first:
            raise first.error()

    # The end

    def check(self) -> None:
        if self.halt:
            raise self.halt()

    def stop(self, halt: Callable[[], BaseException]) -> None:
        """Make every wait and every later call raise, until `halt` is cleared."""
        self.halt, self._sweep_is_due = halt, False
        for inbox in list(self.inboxes):
            inbox.replies.put(halt())

    def say_goodbye(self, timeout: float) -> None:
        """Let the nodes forget us. It is only a courtesy, so nothing here raises."""
        try:
            for pe, line in list(self.lines.items()):
                if line.window.durable == line.window.sequence > 0:
                    self.emit(pe, ops.Goodbye())
            self.publish(timeout)
        except HerdsError:
            pass

    def _broke(self, fault: Fault) -> None:
        self.on_break(fault)
