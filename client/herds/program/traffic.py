"""All that one rank sends and receives: notes for collectives, and batches under byte credits.

A batch travels in the lane of its depth: the program sends in lane 0, and what the handler of a
batch sends goes one lane deeper. Each lane has its own credit, which is returned when a batch
is handled. A batch waits while the backlog of the deeper lanes is high, so a slow PE holds back
the programs whose rows reach it, even through other PEs. The last lane never waits and each
other lane waits only for deeper ones, so there is no deadlock.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from herds.program.columns import Columns, decode, encode, private
from herds.program.mailbox import Mailbox
from herds.program.post import Post
from herds_proto.errors import ProgramError
from herds_proto.meter import meter

LANES = 4
_BATCH_BYTES_MAX = 512 << 10
_WINDOW_BATCHES_MAX = 8
_ROUND_BYTES_MAX = 4 << 20  # One batch for every PE.
_WINDOWS_BYTES_MAX = 8 << 20  # The credit of one lane, over all PEs.
_BACKLOG_BYTES_MAX = 4 << 20
_BATCH_OVERHEAD_BYTES = 512  # Charged on top, so that tiny batches are bounded too.

_NOTE, _BATCH, _CREDIT = range(3)


@dataclass(slots=True, eq=False)
class Channel:
    """The batches of one conveyor. The counts are of batches between different PEs."""

    id: int
    handle: Callable[[int, Columns], object]  # Takes the sender, and columns that are lent.
    flush: Callable[[], bool]  # Sends the handlers' partial batches; false if there were none.
    sent: int = 0
    handled: int = 0
    relayed: int = 0  # Those of both counts that came from a handler.


class _Batch(NamedTuple):
    channel: int
    lane: int
    peer: int
    columns: Columns
    cost: int  # The credit that it holds.


class Traffic:
    def __init__(self, mailbox: Mailbox) -> None:
        self.pe = mailbox.pe
        self.npes = mailbox.npes
        self.publish = mailbox.publish
        self.batch_bytes = min(_BATCH_BYTES_MAX, _ROUND_BYTES_MAX // self.npes)
        self.lane = 0  # That of what is sent now: 0 unless a handler is running.
        self.channels: dict[int, Channel] = {}  # Those whose handlers may run.
        self._post = Post(mailbox)
        self._failure: str | None = None
        self._channels_opened = 0
        self._notes = defaultdict[int, deque[tuple[str, Sequence[memoryview]]]](deque)

        self._inbox = [deque[_Batch]() for _ in range(LANES)]
        self._early: list[_Batch] = []  # For the channel that this rank is about to open.
        self._parked: list[_Batch] = []  # For paused channels.

        window = min(_WINDOW_BATCHES_MAX * self.batch_bytes, _WINDOWS_BYTES_MAX // self.npes)
        self._repay_bytes = window // 2
        self._credit = [[window] * LANES for _ in range(self.npes)]
        self._owed = [[0] * LANES for _ in range(self.npes)]
        self._backlog = defaultdict[tuple[int, int], deque[_Batch]](deque)  # By PE and lane.
        self._backlog_bytes = [0] * LANES

    def check(self) -> None:
        if self._failure:
            raise ProgramError(f"rank {self.pe} cannot go on, since {self._failure}")

    @contextlib.contextmanager
    def collective(self, call: str) -> Iterator[None]:
        """An exception leaves the ranks out of step, so it fails every later call too."""
        self.check()
        if self.lane:
            raise ProgramError(f"rank {self.pe} reached {call} in a handler, which may only push")
        try:
            yield
        except BaseException as error:
            self._fail(call, error)
            raise

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the open channels' handlers from running, without holding up their senders."""
        channels, self.channels = self.channels, {}
        try:
            yield
        finally:
            self.channels = channels
            while self._parked:
                batch = self._parked.pop()
                self._inbox[batch.lane].appendleft(batch)

    def tell(self, pe: int, call: str, buffers: Sequence[memoryview]) -> None:
        self._post.send(pe, (_NOTE, call), buffers)

    def hear(self, pe: int, call: str) -> Sequence[memoryview]:
        """What `pe` tells this rank next, which must be from the same call."""
        notes = self._notes[pe]
        self.serve_until(lambda: notes)
        their_call, buffers = notes.popleft()
        if their_call != call:
            raise ProgramError(
                f"rank {self.pe} reached {call} while rank {pe} reached {their_call}; "
                "all ranks must make the same collective calls in the same order"
            )
        return buffers

    def open(self, handle: Callable[[int, Columns], object], flush: Callable[[], bool]) -> Channel:
        channel = self.channels[self._channels_opened] = Channel(
            self._channels_opened, handle, flush
        )
        self._channels_opened += 1
        for batch in self._early:
            self._inbox[batch.lane].append(batch)
        self._early.clear()
        return channel

    def send(self, channel: Channel, lane: int, pe: int, columns: Columns) -> None:
        """Send one batch. Lane 0 waits for credit and runs handlers; the others do neither.

        A column that owns its memory is given away; a view is free again on return.
        """
        if pe == self.pe:
            if lane:
                self._inbox[lane].append(_Batch(channel.id, lane, pe, _keep(columns), 0))
            else:
                self.serve_until(lambda: self._has_room(0))
                self._handle(channel, 0, pe, columns)
        else:
            channel.sent += 1
            channel.relayed += lane > 0
            cost = _cost(columns)
            credit = self._credit[pe]
            if not lane and credit[0] <= 0:
                with meter.waiting_for_credit():
                    self.serve_until(lambda: credit[0] > 0)
            if credit[lane] > 0:
                self._transmit(_Batch(channel.id, lane, pe, columns, cost))
            else:
                self._backlog[pe, lane].append(_Batch(channel.id, lane, pe, _keep(columns), cost))
                self._backlog_bytes[lane] += cost
        if not lane:
            self._serve_ready()

    def settle(self) -> None:
        """Return once this rank has nothing left to handle or to send."""
        self._serve_ready()
        while self._flush() or any(self._backlog_bytes):
            self.serve_until(lambda: not any(self._backlog_bytes))
            self._serve_ready()

    def _serve_ready(self) -> None:
        while self._receive(block=False) or self._handle_next():
            pass

    def serve_until(self, done: Callable[[], object]) -> None:
        while not done():
            if not (self._receive(block=False) or self._handle_next() or self._flush()):
                self._receive(block=True)

    def _flush(self) -> bool:
        """Send some of the handlers' partial batches, if there are any."""
        return any(channel.flush() for channel in self.channels.values())

    def _receive(self, *, block: bool) -> bool:
        letter = self._post.receive(block=block)
        if letter is None:
            return False
        source, (kind, *fields), buffers = letter
        if kind == _NOTE:
            self._notes[source].append((fields[0], buffers))
            return True
        self._take_credit(source, fields[0])
        if kind == _BATCH:
            _, channel, lane, layout, rows = fields
            columns = decode(layout, rows, buffers)
            queue = self._inbox[lane] if channel < self._channels_opened else self._early
            queue.append(_Batch(channel, lane, source, columns, _cost(columns)))
        return True

    def _has_room(self, lane: int) -> bool:
        return sum(self._backlog_bytes[lane + 1 :]) < _BACKLOG_BYTES_MAX

    def _handle_next(self) -> bool:
        for lane in reversed(range(LANES)):
            if self._inbox[lane] and self._has_room(lane):
                break
        else:
            return False
        batch = self._inbox[lane].popleft()
        if channel := self.channels.get(batch.channel):
            self._handle(channel, lane, batch.peer, batch.columns)
        else:
            self._parked.append(batch._replace(cost=0))
        owed = self._owed[batch.peer]
        owed[lane] += batch.cost
        if owed[lane] >= self._repay_bytes:
            self._post.send(batch.peer, (_CREDIT, self._repay(batch.peer)))
        return True

    def _handle(self, channel: Channel, lane: int, source: int, columns: Columns) -> None:
        self.lane = min(lane + 1, LANES - 1)
        try:
            channel.handle(source, columns)
        except BaseException as error:
            self._fail("a handler", error)
            raise
        finally:
            self.lane = 0
        if source != self.pe:
            channel.handled += 1
            channel.relayed += lane > 0

    def _transmit(self, batch: _Batch) -> None:
        channel, lane, pe, columns, cost = batch
        self._credit[pe][lane] -= cost
        layout, buffers = encode(columns)
        header = _BATCH, self._repay(pe), channel, lane, layout, len(columns[0])
        self._post.send(pe, header, buffers)

    def _repay(self, pe: int) -> list[int]:
        owed, self._owed[pe] = self._owed[pe], [0] * LANES
        return owed

    def _take_credit(self, pe: int, repaid: list[int]) -> None:
        credit = self._credit[pe]
        for lane, amount in enumerate(repaid):
            credit[lane] += amount
            while credit[lane] > 0 and (backlog := self._backlog.get((pe, lane))):
                batch = backlog.popleft()
                self._backlog_bytes[lane] -= batch.cost
                self._transmit(batch)

    def _fail(self, where: str, error: BaseException) -> None:
        self._failure = self._failure or f"it left {where} with {error!r}"


def _cost(columns: Columns) -> int:
    return _BATCH_OVERHEAD_BYTES + sum([column.nbytes for column in columns])


def _keep(columns: Columns) -> Columns:
    return [private(column) for column in columns]
