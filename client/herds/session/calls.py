"""The open requests of one blocking operation. Leaving it early withdraws them."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable
from queue import Empty
from typing import TYPE_CHECKING, Any, Self

from herds.session.line import Inbox
from herds_proto import ops
from herds_proto.errors import Timeout
from herds_proto.keys import Address, describe
from herds_proto.monitoring import Output

if TYPE_CHECKING:
    from herds.session.session import Session

_ADDRESSES_PER_CALL = 4096
_TIMEOUT_S_MAX = 1e9  # Locks refuse a much longer one, and it is as good as none.

_ids = itertools.count()


class Calls:
    def __init__(self, session: Session, timeout: float | None = None) -> None:
        if timeout is not None:
            if not isinstance(timeout, numbers.Real):
                raise TypeError(f"timeout must be a number of seconds, not {timeout!r:.80}")
            if not timeout >= 0:
                raise ValueError(f"timeout must be zero or more seconds, not {timeout}")
            timeout = float(timeout) if timeout <= _TIMEOUT_S_MAX else None
        self.session = session
        self.open: dict[int, tuple[int, Any]] = {}  # Each call's PE and request.
        self.answers: dict[int, list[Any]] = {}
        self.inbox = Inbox()
        self.on_progress: Callable[[ops.Spawned | ops.Unsettled], None] = lambda reply: None
        self._timeout = timeout
        self._deadline = math.inf if timeout is None else session.network.now() + timeout
        self._held: list[tuple[int, int]] = []
        self._dropped_lines = 0  # Told once, at the end.

    def __enter__(self) -> Self:
        self.session.inboxes.add(self.inbox)
        if self.session.halt:
            self.session.inboxes.discard(self.inbox)
            self.session.check()
        return self

    def __exit__(self, *_: object) -> None:
        self.session.inboxes.discard(self.inbox)
        if self.open or self._held or self.inbox.files:
            self._withdraw()
        if self._dropped_lines:
            self.show_dropped()

    def start_over(self) -> None:
        """Withdraw all calls, and forget their replies. The deadline stays."""
        self.__exit__()
        self.open, self._held, self.inbox = {}, [], Inbox()
        self.__enter__()

    def _withdraw(self) -> None:
        session = self.session
        with session.lock:
            for call, pe in [*((c, pe) for c, (pe, _) in self.open.items()), *self._held]:
                session.lines[pe].withdraw(call)
            for pe, file in self.inbox.files:
                session.lines[pe].window.ask(ops.Returned([file.digest]))

    @property
    def seconds_left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(self._deadline - self.session.network.now(), 0)

    def ask(self, pe: int, kind: Callable[..., Any], *fields: Any, hold: bool = False) -> int:
        """Send a request after all that was defined before it; `hold` keeps it past its answer."""
        request = kind(next(_ids), *fields)
        line = self.session.line(pe)
        self.open[request.id] = (pe, request)
        if hold:
            self._held.append((request.id, pe))
        with self.session.lock:
            self.session.seal(pe)
            line.call(request, self.inbox)
        return int(request.id)

    def hint(self, pe: int, kind: Callable[..., Any], addresses: list[Address]) -> None:
        """Send requests that have no answer, and stand until the others are withdrawn."""
        for part in _parts(addresses):
            request = kind(next(_ids), part)
            self._held.append((request.id, pe))
            self.session.tell(pe, request)

    def ask_about(
        self, pe: int, kind: Callable[..., Any], addresses: list[Address], *fields: Any
    ) -> list[int]:
        """Ask about any number of addresses, in calls of a good size."""
        if 0 < len(addresses) <= _ADDRESSES_PER_CALL:
            return [self.ask(pe, kind, addresses[:], *fields)]
        return [self.ask(pe, kind, part, *fields) for part in _parts(addresses)]

    def joined(self, calls: list[int]) -> list[Any]:
        return list(itertools.chain.from_iterable(map(self.answers.pop, calls)))

    def finish(self, patience: float = math.inf) -> bool:
        """Wait for every open call, and raise the first failure. False after `patience` seconds."""
        network = self.session.network
        until = min(network.now() + patience, self._deadline)
        while self.open:
            wait = None if until == math.inf else max(until - network.now(), 0)
            try:
                reply = network.get(self.inbox.replies, wait)
            except Empty:
                if until < self._deadline:
                    return False
                raise self.timed_out() from None
            if type(reply) is ops.Answer:
                del self.open[reply.id]
                self.answers[reply.id] = reply.items
            elif type(reply) is ops.Failure:
                del self.open[reply.id]
                raise reply.fault.error()
            elif isinstance(reply, ops.Spawned | ops.Unsettled):
                self.on_progress(reply)
            elif isinstance(reply, ops.Printed):
                self.show(reply.output)
            elif isinstance(reply, BaseException):
                raise reply
        return True

    def show(self, output: Output) -> None:
        self._dropped_lines += output.dropped
        if output.lines:
            self.session.on_output(Output(output.lines))

    def show_dropped(self) -> None:
        dropped, self._dropped_lines = self._dropped_lines, 0
        if dropped:
            self.session.on_output(Output([], dropped))

    def timed_out(self) -> Timeout:
        if any(isinstance(request, ops.Run) for _, request in self.open.values()):
            return Timeout(
                f"the program was stopped after {self._timeout:g} s. The keys that it defined "
                "remain; run it again with a longer timeout."
            )
        subject = "a value"
        for pe, request in self.open.values():
            addresses = getattr(request, "addresses", None)
            subject = describe(addresses[0]) if addresses else f"PE {pe}"
            break
        return Timeout(
            f"gave up after {self._timeout:g} s of waiting for {subject}. The work is withdrawn; "
            "ask again, with a longer timeout, to resume it."
        )


def _parts(addresses: list[Address]) -> list[list[Address]]:
    firsts = range(0, len(addresses), _ADDRESSES_PER_CALL)
    return [addresses[first : first + _ADDRESSES_PER_CALL] for first in firsts]
