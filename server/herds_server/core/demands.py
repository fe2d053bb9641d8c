"""What to tell a caller as the keys that it asked for become ready, or fail."""

from __future__ import annotations

from functools import partial
from typing import Any

from herds_proto import ops
from herds_proto.errors import Fault
from herds_proto.keys import Address, missing
from herds_proto.monitoring import Output, Transfer
from herds_proto.values import Large, Stored
from herds_server.core.connection import Connection
from herds_server.core.graph import Demand, Graph
from herds_server.core.inspection import nbytes as size_of
from herds_server.core.paging import pages
from herds_server.core.shard import Shard


class _CallDemand(Demand):
    audience = "caller"
    errand: ops.Builtin | None = ops.Builtin.DOWNLOAD

    def __init__(self, shard: Shard, graph: Graph, connection: Connection, call: int) -> None:
        super().__init__()
        self._shard, self._graph, self._connection, self._call = shard, graph, connection, call
        connection.calls[call] = partial(graph.release, self)
        connection.demands[call] = self
        if connection.pushed:
            graph.relay.claim(self, connection.pushed)

    def printed(self, outputs: dict[Address, Output]) -> None:
        lines = [line for output in outputs.values() for line in output.lines]
        dropped = sum(output.dropped for output in outputs.values())
        self._connection.print(self._call, Output(lines, dropped))

    @property
    def _is_open(self) -> bool:
        return self._connection.demands.get(self._call) is self


class FetchDemand(_CallDemand):
    """Answers with all of the values, or fails with the first error."""

    def start(self, fetch: ops.Fetch) -> None:
        self._addresses = fetch.addresses
        self._values: dict[Address, Stored] = {}
        self._graph.want(self, fetch.addresses)
        if not fetch.wait and (absent := self._graph.undefined.keys() & self.pending):
            self.failed([], Fault.of(missing(min(absent))))

    def ready(self, addresses: list[Address]) -> None:
        fetched = _hand_out(self._shard, addresses, "fetched")
        self._values.update(zip(addresses, fetched, strict=True))
        if not self.pending and self._is_open:
            values = list(map(self._values.__getitem__, self._addresses))
            self._connection.answer(self._call, values)

    def failed(self, addresses: list[Address], fault: Fault) -> None:
        if self._is_open:
            self._connection.fail(self._call, fault)
            self._graph.release(self)


class SettleDemand(_CallDemand):
    """Reports children and failures as they come, and answers when no key is pending."""

    def start(self, settle: ops.Settle) -> None:
        self.errand = ops.Builtin.DOWNLOAD if settle.on_host else ops.Builtin.FINISH
        self._graph.want(self, settle.addresses)
        self._drop_undefined()

    def deleted(self, addresses: list[Address]) -> None:
        self._drop_undefined()

    def _drop_undefined(self) -> None:
        """The caller's definitions came first, so a key without one was refused or deleted."""
        if gone := self._graph.undefined.keys() & self.pending:
            self._graph.release(self, gone)
            self.ready([])

    def ready(self, addresses: list[Address]) -> None:
        if families := self._shard.children:
            children = [child for address in addresses for child in families.get(address, ())]
            for page, nbytes in pages(children) if children else ():
                self._connection.reply(ops.Spawned(self._call, children[page]), nbytes)
        if not self.pending and self._is_open:
            self._connection.answer(self._call)

    def failed(self, addresses: list[Address], fault: Fault) -> None:
        for page, nbytes in pages(addresses):
            self._connection.reply(ops.Unsettled(self._call, addresses[page], fault), nbytes)
        self.ready([])


class CollectDemand(SettleDemand):
    """Reports values, or their sizes, and failures as they come."""

    def collect(self, collect: ops.Collect) -> None:
        self._sizes = collect.sizes
        self.errand = ops.Builtin.FINISH if collect.sizes else ops.Builtin.DOWNLOAD
        self._graph.want(self, collect.addresses)
        self._drop_undefined()

    def _drop_undefined(self) -> None:
        if gone := sorted(self._graph.undefined.keys() & self.pending):
            self._graph.release(self, gone)
            self.failed(gone, Fault.of(missing(gone[0])))

    def give_back(self, addresses: list[Address]) -> None:
        self._graph.release(self, addresses)
        self.ready([])

    def ready(self, addresses: list[Address]) -> None:
        values: list[Any]
        if self._sizes:
            values = [size_of(self._shard.values[address]) for address in addresses]
        else:
            values = _hand_out(self._shard, addresses, "fetched")
        for page, nbytes in pages(values) if values else ():
            reply = ops.Collected(self._call, addresses[page], values[page])
            self._connection.reply(reply, nbytes + sum(map(len, reply.addresses)))
        super().ready([])


class ExpectDemand(_CallDemand):
    """Keys that another demand will come to need. It tells the caller nothing."""

    audience, errand = "", None

    def deleted(self, addresses: list[Address]) -> None:
        if not self.pending.isdisjoint(addresses):
            self._graph.release(self)  # The graph is no longer the one that was read.


class PullDemand(Demand):
    """All of one peer's pulls. Each value goes at once, since another may depend on it."""

    audience = "peer"
    errand = ops.Builtin.DOWNLOAD

    def __init__(self, shard: Shard, connection: Connection) -> None:
        super().__init__()
        self._shard, self._connection = shard, connection

    def ready(self, addresses: list[Address]) -> None:
        self._shard.pulls_answered += 1
        values = _hand_out(self._shard, addresses, "sent")
        for page, nbytes in pages(values) if values else ():
            names = addresses[page]
            self._connection.reply(ops.Pulled(names, values[page]), nbytes + sum(map(len, names)))

    def failed(self, addresses: list[Address], fault: Fault) -> None:
        self._shard.pulls_answered += 1
        for page, nbytes in pages(addresses):
            self._connection.reply(ops.PullFailed(addresses[page], fault), nbytes)

    def printed(self, outputs: dict[Address, Output]) -> None:
        for address, output in outputs.items():
            self._connection.print(0, output, address)


def _hand_out(shard: Shard, addresses: list[Address], how: Transfer) -> list[Stored]:
    if shard.on_transfer:
        shard.on_transfer(how, addresses)
    values = list(map(shard.values.__getitem__, addresses))
    if shard.transient or Large in map(type, values):
        shard.witness(addresses)
    return values
