"""A session's link to one node: its window, and the calls that await a reply on it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeAlias

from msgspec import Struct

from herds_proto import ops
from herds_proto.errors import Fault, NodeLost
from herds_proto.link.window import Batch, Receipt, Window
from herds_proto.values import Codec, Large

CallReply: TypeAlias = (
    ops.Answer | ops.Failure | ops.Spawned | ops.Unsettled | ops.Collected | ops.Printed
)


class Inbox:
    """Where the replies to one waiting thread's calls go."""

    def __init__(self) -> None:
        self.replies: SimpleQueue[CallReply | BaseException] = SimpleQueue()
        self.files: list[tuple[int, Large]] = []  # What the nodes keep until we have read it.


class _OpenCall(Struct):
    request: ops.Request
    inbox: Inbox
    items: list[Any]


class Line:
    """Its stream's methods take `lock`; the session holds it for all the others."""

    def __init__(
        self,
        pe: int,
        codec: Codec,
        lock: threading.Lock,
        wake: Callable[[int], None],
        on_break: Callable[[Fault], None],
    ) -> None:
        self.pe = pe
        self.window = Window(codec, self._wake_once)
        self.refusals: list[Fault] = []
        self.is_lost = False
        self.has_unsynced_results = False
        self._lock, self._wake, self._on_break = lock, wake, on_break
        self._calls: dict[int, _OpenCall] = {}
        self._awake = False

    def call(self, request: Any, inbox: Inbox) -> None:
        self._calls[request.id] = _OpenCall(request, inbox, [])
        self.window.ask(request)

    def withdraw(self, call: int) -> None:
        self._calls.pop(call, None)
        self.window.ask(ops.Withdraw(call))

    def _wake_once(self) -> None:
        if not self._awake:
            self._wake(self.pe)
            self._awake = True

    # The stream's side

    @property
    def wanted(self) -> bool:
        with self._lock:
            self._awake = False
            return self.window.busy or bool(self._calls)

    def take(self) -> tuple[list[Batch], int]:
        with self._lock:
            self._awake = False
            return self.window.take(), self.window.durable

    def receive(self, receipt: Receipt) -> None:
        with self._lock:
            self.is_lost = False
            replies, files = self.window.receive(receipt)
            unclaimed = set(files)
            for reply in replies:
                if isinstance(reply, ops.Refused):
                    self.refusals.append(reply.fault)
                elif isinstance(reply, CallReply) and (call := self._calls.get(reply.id)):
                    if files and isinstance(reply, ops.Answer):
                        mentioned = [item for item in reply.items if type(item) is Large]
                        call.inbox.files += [(self.pe, file) for file in mentioned]
                        unclaimed.difference_update(mentioned)
                    self._deliver(call, reply)
            if unclaimed:
                self.window.ask(ops.Returned([file.digest for file in unclaimed]))

    def _deliver(self, call: _OpenCall, reply: CallReply) -> None:
        if type(reply) is ops.Answer and len(reply.items) < reply.total:
            call.items[reply.offset :] = reply.items
            if len(call.items) < reply.total:
                return
            reply.items = call.items
        if type(reply) is ops.Answer or type(reply) is ops.Failure:
            del self._calls[reply.id]
        call.inbox.replies.put(reply)

    def broken(self) -> None:
        fault = Fault.of(
            NodeLost(
                f"PE {self.pe} was lost while a program was running. The keys defined so far "
                "remain; run the program again when the node is back."
            )
        )
        with self._lock:
            self.window.rewind()
            for call_id, call in list(self._calls.items()):
                if isinstance(call.request, ops.Run):  # A program is never repeated.
                    self._deliver(call, ops.Failure(call_id, fault))
                else:
                    self.window.ask(call.request)
        self._on_break(fault)

    def lost(self, fault: Fault) -> None:
        with self._lock:
            self.is_lost = True
            self.window.rewind()
            for call_id, call in list(self._calls.items()):
                self._deliver(call, ops.Failure(call_id, fault))
        self._on_break(fault)
