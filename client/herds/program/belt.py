"""The moving part of every conveyor: a channel that all ranks open, send on, and see drained."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from herds.program import collectives
from herds.program.columns import Array, Columns, by_pe, row_bytes
from herds.program.traffic import Channel, Traffic
from herds_proto.errors import ProgramError


class Belt:
    def __init__(self, traffic: Traffic, channel: Channel, shared: list[Any]) -> None:
        self.shared = shared  # What each rank brought to the opening.
        self._traffic = traffic
        self._channel = channel

    def send(self, lane: int, pe: int, columns: Columns) -> None:
        """Send rows to one PE as a single batch; see `Traffic.send`."""
        self._traffic.send(self._channel, lane, pe, columns)

    def route(self, lane: int, pes: Array, columns: Columns) -> None:
        """Send each row to its PE, a round of batches at a time, without taking the arrays."""
        pe, npes = self._traffic.pe, self._traffic.npes
        step = self.round_rows(columns)
        for start in range(0, len(columns[0]), step):
            chunk = [column[start : start + step] for column in columns]
            if not pes.ndim:
                self._send_split(lane, int(pes), chunk)
                continue
            shares = by_pe(pes[start : start + step], chunk, npes)
            # Each rank starts with its successor, so that they do not all queue at one PE.
            for target, share in sorted(shares, key=lambda item: (item[0] - pe - 1) % npes):
                self._send_split(lane, target, share)

    def round_rows(self, columns: Columns) -> int:
        """How many such rows make a batch for every PE."""
        # Routing needs a position per row, so narrow rows count as 4 bytes.
        return max(1, self._traffic.batch_bytes * self._traffic.npes // max(4, row_bytes(columns)))

    def _send_split(self, lane: int, pe: int, columns: Columns) -> None:
        rows = len(columns[0])
        batches = round(rows * row_bytes(columns) / self._traffic.batch_bytes)
        if batches <= 1:
            self.send(lane, pe, columns)
            return
        step = -(-rows // batches)
        for start in range(0, rows, step):
            self.send(lane, pe, [column[start : start + step] for column in columns])


@contextlib.contextmanager
def belt(
    traffic: Traffic,
    call: str,
    handle: Callable[[int, Columns], object],
    *,
    flush: Callable[[], bool] = lambda: False,
    share: Any = None,
    awaited: bool = False,
) -> Iterator[Belt]:
    """Collectively open a belt; on exit, wait until every batch on it has been handled.

    If `awaited`, some rank waits inside the block for each batch or for its answer. Then one
    barrier proves as much as several waves of counting, and each of those is a trip.
    """
    with traffic.collective(call):
        traffic.publish()
        with traffic.paused():
            shared = collectives.allgather(traffic, call, share)
        channel = traffic.open(handle, flush)
        yield Belt(traffic, channel, shared)
        traffic.check()
        if awaited:
            collectives.barrier(traffic, f"the end of {call}")
        else:
            _drain(traffic, f"the end of {call}", channel)
        del traffic.channels[channel.id]
        del channel.handle, channel.flush  # They refer back to the belt, and to large arrays.


def _drain(traffic: Traffic, call: str, channel: Channel) -> None:
    """Sum the counts in waves, each rank reporting while it is idle, until nothing is in flight.

    A single balanced wave proves nothing in general: a batch sent after its sender's report can
    stand in for one that is still under way. But only handlers send so late. It is enough that no
    handler has sent, or that all that is sent by now was already handled a wave ago. The counts
    cover every open channel, because the handler of one may push to another.
    """
    handled_before = None
    while True:
        traffic.settle()
        traffic.publish()
        reported = channel.sent
        counts = [(each.sent, each.handled, each.relayed) for each in traffic.channels.values()]
        reports = collectives.allgather(traffic, call, counts)
        sent, handled, relayed = (
            sum(counts[field] for report in reports for counts in report) for field in range(3)
        )
        if sent == handled_before or (sent == handled and not relayed):
            break
        handled_before = handled
    traffic.settle()
    if channel.sent != reported:
        raise ProgramError(f"a handler on rank {traffic.pe} pushed to a conveyor that had ended")
