"""The node's end of one stream: its open calls, and the replies that wait to be sent."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from herds_proto import ops
from herds_proto.errors import Fault
from herds_proto.keys import Address
from herds_proto.link.window import PACKET_BYTES, Receipt
from herds_proto.monitoring import Line, Output
from herds_proto.values import Codec, Large
from herds_server.core.gate import Gate
from herds_server.core.graph import Demand
from herds_server.core.paging import pages, weight
from herds_server.core.senders import Sender
from herds_server.core.shard import Shard

_REPLY_BYTES = 64
_PUSHES_REMEMBERED = 256


class Connection:
    def __init__(
        self, sender: Sender, shard: Shard, gate: Gate, codec: Codec, wake: Callable[[], None]
    ) -> None:
        self.sender = sender
        self.wake = wake
        self.closed = False
        self.has_eager_work = False  # Started for a region that has yet to ask for it.
        self.rejection: Fault | None = None
        self.calls: dict[int, Callable[[], None]] = {}  # How to withdraw each open call.
        self.demands: dict[int, Demand] = {}
        self.pull_demand: Demand | None = None  # Set if the caller is a peer that holds copies.
        self.lent: dict[str, Large] = {}  # Files that the caller has yet to read.
        # No call waits for a push, so what its kernels print goes to a later one.
        self.pushed: deque[Address] = deque(maxlen=_PUSHES_REMEMBERED)
        self._shard, self._gate, self._codec = shard, gate, codec
        self._ready: deque[tuple[ops.Reply, int]] = deque()
        self._told: tuple[int, int] | None = None

    def reply(self, reply: ops.Reply, nbytes: int = 0) -> None:
        self._gate.once_committed.append(partial(self._release, reply, nbytes + _REPLY_BYTES))

    def answer(self, call: int, items: Sequence[Any] = ()) -> None:
        self._end(call)
        if len(items) <= 1:
            self.reply(ops.Answer(call, 0, len(items), list(items)), sum(map(weight, items)))
            return
        for page, nbytes in pages(items):
            self.reply(ops.Answer(call, page.start, len(items), list(items[page])), nbytes)

    def fail(self, call: int, fault: Fault) -> None:
        self._end(call)
        self.reply(ops.Failure(call, fault), len(fault.message) + len(fault.cause))

    def print(self, call: int, output: Output, address: Address = b"") -> None:
        for page, nbytes in pages(output.lines, _weight):
            dropped = output.dropped if page.stop == len(output.lines) else 0
            self.reply(ops.Printed(call, Output(output.lines[page], dropped), address), nbytes)

    def withdraw(self, call: int) -> None:
        withdraw = self.calls.get(call)
        self._end(call)
        if withdraw:
            withdraw()

    @property
    def expects_reply(self) -> bool:
        """Whether no reply is ready, but one is due that a bare receipt could ride on."""
        return bool(self.calls) and not self._ready

    def take(self) -> Receipt | None:
        """The next packet, if there is anything new to say. Values are only encoded now."""
        sender = self.sender
        position = (sender.committed, sender.durable)
        if position == self._told and not self._ready:
            return None
        told, self._told = self._told[0] if self._told else 0, position
        replies: list[ops.Reply] = [r for r in sender.refusals if told < r.sequence <= position[0]]
        room = PACKET_BYTES
        while self._ready and (room == PACKET_BYTES or self._ready[0][1] <= room):
            reply, nbytes = self._ready.popleft()
            replies.append(reply)
            room -= nbytes
        encoded, files = self._codec.encode(replies) if replies else (b"", [])
        for file in files:
            self.lent[file.digest] = file
        return Receipt(*position, encoded, self._shard.pulls_answered)

    def _end(self, call: int) -> None:
        self.calls.pop(call, None)
        self.demands.pop(call, None)

    def _release(self, reply: ops.Reply, nbytes: int) -> None:
        self._ready.append((reply, nbytes))
        self.wake()


def _weight(line: Line) -> int:
    return _REPLY_BYTES + len(line.text) + len(line.origin)
