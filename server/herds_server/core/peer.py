"""This node as a caller of another: it pulls inputs and delivers what its kernels define."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from herds_proto import ops
from herds_proto.errors import Fault, HerdsError
from herds_proto.keys import Address, damaged, owner
from herds_proto.link.window import Batch, Receipt, Window
from herds_proto.values import Codec, Large, Stored
from herds_server.core.catalog import Catalog, Selected
from herds_server.core.graph import Graph
from herds_server.core.paging import larges_in, pages
from herds_server.core.shard import Shard
from herds_server.core.snapshot import codes_of
from herds_server.core.trials import Trials

_SYNC_CALL = -1  # Pings count up from zero.
_UNPULLED_MAX = 1 << 16
_UNPULLS_BETWEEN_WAITS = 512


class Transport(Protocol):
    """The stream to a peer."""

    def wake(self) -> None: ...

    def download(self, files: list[Large], done: Callable[[Exception | None], None]) -> None:
        """Make the peer's files present here, then call `done` as an event of the core."""


@dataclass
class _Delivery:
    sequences: range
    parent: Address
    done: Callable[[Fault | None], None]
    refusal: Fault | None = None


class Peer:
    """Copies of the peer's values are only valid while the stream that brings deletions is up."""

    transport: Transport

    def __init__(self, rank: int, shard: Shard, graph: Graph, trials: Trials, codec: Codec) -> None:
        self.rank = rank
        self._shard, self._graph, self._trials = shard, graph, trials
        self._window = Window(codec, lambda: self.transport.wake())
        self._copies = Catalog()
        self._downloads: dict[Address, Stored] = {}
        self._deliveries: deque[_Delivery] = deque()
        self._pings: dict[int, Callable[[], None]] = {}
        self._ping_ids = itertools.count()
        self._asked: set[Address] = set()
        self._unwanted: set[Address] = set()
        self._unpulled: set[Address] = set()  # Since the last tick that brought no new one.
        self._unpulled_at_tick, self._unpulls = 0, itertools.count(1)
        # Replies to a withdrawn pull may be on their way, and are too old to answer a later one.
        self._withdrawn: Counter[Address] = Counter()
        self._syncing = False
        self._delivered = self._applied = 0  # Sequences: the last one sent, and the peer's.

    # Requests

    def pull(self, addresses: list[Address]) -> None:
        if self._unwanted:
            self._withdraw([address for address in addresses if address in self._unwanted])
        addresses = [address for address in addresses if address not in self._asked]
        self._asked.update(addresses)
        for page, _ in pages(addresses) if addresses else ():
            trials = self._trials_among(addresses[page])
            self._upload_code([trial.recipe for trial in trials])
            self._window.ask(*trials, ops.Pull(addresses[page]))

    def unpull(self, addresses: list[Address]) -> None:
        """Some take until the next tick, or one could chase its pull round a cycle for ever.

        Repeats do, which ends a short chase at once, and one in every so many, for a long one.
        """
        self._unwanted.update(addresses)
        if next(self._unpulls) % _UNPULLS_BETWEEN_WAITS and len(self._unpulled) < _UNPULLED_MAX:
            fresh = [address for address in addresses if address not in self._unpulled]
            self._unpulled.update(fresh)
            self._withdraw(fresh)

    def tick(self) -> None:
        if len(self._unpulled) == self._unpulled_at_tick:
            self._unpulled.clear()
        self._unpulled_at_tick = len(self._unpulled)
        self._withdraw(sorted(self._unwanted))

    def _withdraw(self, addresses: list[Address]) -> None:
        self._unwanted.difference_update(addresses)
        addresses = [address for address in addresses if address in self._asked]
        if not addresses:
            return
        self._asked.difference_update(addresses)
        for address in addresses if self._downloads else ():
            self._downloads.pop(address, None)
        for page, _ in pages(addresses):
            self._window.ask(ops.Unpull(addresses[page]))
        self._withdrawn.update(addresses)
        self._ping(partial(self._confirm_withdrawal, addresses))

    def deliver(
        self,
        parent: Address,
        definitions: Sequence[ops.Definition],
        done: Callable[[Fault | None], None],
    ) -> None:
        """Send a kernel's definitions; `done` gets the first refusal once they are durable."""
        self._upload_code(definitions)
        first = self._window.sequence + 1
        self._window.define(definitions)
        self._deliveries.append(_Delivery(range(first, self._window.sequence + 1), parent, done))

    def may_have_copies(self, selection: ops.Selection) -> bool:
        return bool(self._asked or self._downloads or self._copies.select(selection, hidden=True))

    def refresh(self, done: Callable[[], None]) -> None:
        """Call `done` once every deletion that the peer has made so far is known here."""
        if self._copies or self._downloads or self._asked:
            self._ping(done)
        else:
            done()

    def _ping(self, done: Callable[[], None]) -> None:
        ping = next(self._ping_ids)
        self._pings[ping] = done
        self._window.ask(ops.Ping(ping))

    def _confirm_withdrawal(self, addresses: list[Address]) -> None:
        self._withdrawn.subtract(addresses)
        for address in addresses:
            if not self._withdrawn[address]:
                del self._withdrawn[address]

    def _trials_among(self, addresses: list[Address]) -> list[ops.Trial]:
        return list(filter(None, map(self._trials.get, addresses))) if self._trials.recipes else []

    def _upload_code(self, definitions: Sequence[object]) -> None:
        if self._window.uploads_are_many:
            self._window.forget_uploads()
        for code in sorted(codes_of(definitions) - self._window.uploaded):
            if (upload := self._shard.codes.get(code)) and upload.payload is not None:
                self._window.upload(upload)

    # The stream's side

    @property
    def wanted(self) -> bool:
        return self._window.busy or bool(self._asked or self._pings)

    def take(self) -> tuple[list[Batch], int]:
        """A busy peer gets one large packet later. Each small one would set off more small ones."""
        if self._applied < self._delivered:
            return [], self._window.durable
        if self._deliveries and not self._syncing:
            self._syncing = True
            self._window.ask(ops.Sync(_SYNC_CALL))
        batches = self._window.take()
        if self._deliveries:
            self._delivered = max([batch.sequence for batch in batches], default=0)
        return batches, self._window.durable

    def receive(self, receipt: Receipt) -> None:
        replies, files = self._window.receive(receipt)
        was_held, self._applied = self._applied < self._delivered, receipt.applied
        if was_held:
            self.transport.wake()
        for reply in replies:
            match reply:
                case ops.Pulled() if files or self._withdrawn:
                    for address, value in zip(reply.addresses, reply.values, strict=True):
                        self._download(address, value)
                case ops.Pulled():
                    self._store(dict(zip(reply.addresses, reply.values, strict=True)))
                case ops.PullFailed():
                    self._fail(
                        [a for a in reply.addresses if a not in self._withdrawn], reply.fault
                    )
                case ops.Answer() | ops.Failure() if reply.id == _SYNC_CALL:
                    self._syncing = False
                    self.transport.wake()
                    if isinstance(reply, ops.Failure):
                        self._fail_deliveries(reply.fault)
                case ops.Printed():
                    self._graph.relay.add({reply.address: reply.output}, from_peer=True)
                case ops.Deleted():
                    self._drop_copies(reply.selection)
                case ops.Answer() if reply.id in self._pings:
                    self._pings.pop(reply.id)()
                case ops.Refused():
                    for delivery in self._deliveries:
                        if reply.sequence in delivery.sequences:
                            delivery.refusal = delivery.refusal or reply.fault
        while self._deliveries and self._deliveries[0].sequences[-1] <= self._window.durable:
            delivery = self._deliveries.popleft()
            delivery.done(delivery.refusal)

    def broken(self) -> None:
        self._rewind()
        for address in self._copies.members(hidden=True):
            self._shard.values.pop(address, None)
        self._copies = Catalog()
        self._downloads.clear()
        self._ask_again(sorted(self._asked))

    def lost(self, fault: Fault) -> None:
        addresses = [address for address in self._graph.pulling if owner(address) == self.rank]
        self._fail(sorted(addresses), fault)
        self._asked.clear()
        self._rewind()
        self._fail_deliveries(fault)

    def _fail_deliveries(self, fault: Fault) -> None:
        """End the wait for their parents. The deliveries themselves go on."""
        self._graph.fail([delivery.parent for delivery in self._deliveries], fault)

    def _rewind(self) -> None:
        self._window.rewind()
        self._syncing, self._delivered = False, 0
        pings, self._pings = self._pings, {}
        for done in pings.values():
            done()

    # Values

    def _store(self, values: dict[Address, Stored]) -> None:
        self._asked.difference_update(values)
        pulling = self._graph.pulling
        addresses = [address for address in values if address in pulling]
        pulling.difference_update(addresses)
        self._shard.values.update((address, values[address]) for address in addresses)
        transient = self._shard.transient
        self._copies.fresh += [a for a in addresses if a not in transient]
        if self._shard.on_transfer:
            self._shard.on_transfer("pulled", addresses)
        self._graph.arrived(addresses)

    def _fail(self, addresses: list[Address], fault: Fault) -> None:
        self._asked.difference_update(addresses)
        self._graph.fail([a for a in addresses if a in self._graph.pulling], fault)

    def _ask_again(self, addresses: list[Address]) -> None:
        self._asked.difference_update(addresses)
        self._graph.pull_changes.update((a, True) for a in addresses if a in self._graph.pulling)

    def _download(self, address: Address, value: Stored) -> None:
        files = list(larges_in([value]))
        if address in self._withdrawn:
            if files:
                self._window.ask(ops.Returned([file.digest for file in files]))
            return
        if not files:
            self._store({address: value})
            return

        def done(error: Exception | None) -> None:
            self._window.ask(ops.Returned([file.digest for file in files]))
            if self._downloads.get(address) is not value:
                return
            del self._downloads[address]
            if error is None:
                self._store({address: value})
            elif isinstance(error, HerdsError):
                self._fail([address], Fault.of(error))
            elif isinstance(error, FileNotFoundError):
                self._fail([address], Fault.of(damaged(address)))
            else:
                self._ask_again([address])

        self._downloads[address] = value
        self.transport.download(files, done)

    def _drop_copies(self, selection: ops.Selection) -> None:
        for address in self._copies.select(selection, hidden=True):
            self._copies.discard(address)
            self._shard.values.pop(address, None)
        if self._downloads:
            stale = list(filter(Selected(selection).touches, self._downloads))
            for address in stale:
                del self._downloads[address]
            self._ask_again(stale)
