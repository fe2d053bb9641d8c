"""One rank's mailbox. A letter goes by express if it can, and else over the session's link."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any, cast

import msgspec

from herds.program.mailbox import Letter
from herds.session.session import Session
from herds_proto import ops
from herds_proto.meter import meter
from herds_server.net.express import DATAGRAM_BYTES_MAX, Express
from herds_server.net.peers import InsideNetwork
from herds_server.worker import Interrupted

_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(ops.Mail).decode


class RankMailbox:
    def __init__(self, run: int, pe: int, session: Session) -> None:
        self.pe, self.npes = pe, session.npes
        self._run, self._session = run, session
        self._network = cast(InsideNetwork, session.network)
        self._delivered: SimpleQueue[ops.Mail | None] = SimpleQueue()
        self._express: Express | None = None
        self._is_aborted = False
        self._sent, self._sorted = Counter[int](), Counter[int]()  # By PE.
        self._early: dict[tuple[int, int], ops.Mail] = {}  # By source and serial.
        self._due: deque[Letter] = deque()

    # The event loop

    def deliver(self, mail: ops.Mail | None) -> None:
        self._delivered.put(mail)
        if self._express:
            self._express.ring()

    def abort(self) -> None:
        self._is_aborted = True
        self.deliver(None)

    def close(self) -> None:
        if self._express:
            self._express.close()

    # The program's thread

    def open(self) -> None:
        if self.npes > 1 and (home := self._network.home(self.pe)):
            with contextlib.suppress(OSError):
                self._express = Express(home, self._run)

    def send(self, pe: int, header: Any, buffers: Sequence[memoryview] = ()) -> None:
        self._check()
        mail = ops.Mail(self._run, self.pe, self._sent[pe], header, list(buffers))
        if not self._send_express(pe, mail):
            self._session.tell(pe, mail)
        self._sent[pe] += 1

    def receive(self, *, block: bool) -> Letter | None:
        self._check()
        while not self._due and self._collect(block):
            self._check()
        return self._due.popleft() if self._due else None

    def publish(self) -> None:
        self._check()
        self._session.publish()

    def _check(self) -> None:
        if self._is_aborted:
            raise Interrupted

    def _send_express(self, pe: int, mail: ops.Mail) -> bool:
        express, home = self._express, self._network.home(pe)
        if not (express and home and sum(map(len, mail.buffers)) < DATAGRAM_BYTES_MAX):
            return False
        if is_sent := express.send(home, datagram := _encode(mail)):
            meter.sent_bytes += len(datagram)
        return is_sent

    def _collect(self, block: bool) -> bool:
        """Take in what comes next, by either way. False if nothing does."""
        if self._express and self._delivered.empty():
            if datagram := self._express.receive(block=block):
                meter.received_bytes += len(datagram)
                self._sort(_decode(datagram))
            return datagram is not None
        try:
            if mail := self._delivered.get(block):
                self._sort(mail)
        except Empty:
            return False
        return True

    def _sort(self, mail: ops.Mail) -> None:
        """Hold a letter back if it has overtaken others."""
        source = mail.source
        self._early[source, mail.serial] = mail
        while due := self._early.pop((source, self._sorted[source]), None):
            self._sorted[source] += 1
            self._due.append(Letter(source, due.header, due.buffers))
