"""Keys in bulk, for listings and walks. An answer is quick however many keys the node holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from typing import Any

from herds_proto import ops
from herds_proto.errors import Fault, NodeLost
from herds_proto.keys import Address, Field, pack
from herds_proto.link.window import PACKET_BYTES
from herds_proto.ops import Builtin, Transform
from herds_proto.reports import CodeInfo, Page, Row, RowState
from herds_server.core.catalog import chunks
from herds_server.core.connection import Connection
from herds_server.core.graph import Graph
from herds_server.core.inspection import nbytes, state_of
from herds_server.core.shard import Shard

_CHUNKS_PER_ANSWER = 64
_SCANS_PER_CONNECTION = 16
_VISIBLE, _HIDDEN = b"\x94", b"\x95"  # How an address starts: an array of four, or of five.


class _Scan:
    """Cuts chunks of matching addresses, of which many may be empty, into pages."""

    def __init__(self, matches: Iterator[list[Address]]) -> None:
        self._chunks = matches
        self._found: list[Address] = []
        self.more = True

    def take(self, limit: int) -> list[Address]:
        for _ in range(_CHUNKS_PER_ANSWER):
            if len(self._found) > limit:
                break
            if (chunk := next(self._chunks, None)) is None:
                self.more = False
                break
            self._found += chunk
        taken, self._found = self._found[:limit], self._found[limit:]
        return taken


class Rows:
    def __init__(self, shard: Shard, graph: Graph, running: Callable[[], Address | None]) -> None:
        self._shard, self._graph, self._running = shard, graph, running
        self._scans: dict[Connection, dict[int, _Scan]] = {}

    def describe(self, connection: Connection, request: ops.Describe) -> None:
        self._answer(connection, request.id, self._rows(request.addresses, request.inputs))

    def scan(self, connection: Connection, request: ops.Scan) -> None:
        scans = self._scans.setdefault(connection, {})
        scan = scans.pop(request.scan, None) if request.resume else self._start(request)
        if scan is None:
            message = f"PE {self._shard.rank} lost its place in a listing; start that again"
            connection.fail(request.id, Fault.of(NodeLost(message)))
            return
        rows = [
            row
            for row in self._rows(scan.take(request.limit), request.inputs)
            if row.state != "undefined" and (not request.states or row.state in request.states)
        ]
        if scan.more:
            scans[request.scan] = scan
            if len(scans) > _SCANS_PER_CONNECTION:
                del scans[next(iter(scans))]
        self._answer(connection, request.id, rows, more=scan.more)

    def forget(self, connection: Connection) -> None:
        self._scans.pop(connection, None)

    def codes(self) -> list[CodeInfo]:
        names: dict[int, list[str]] = {}
        for name in self._shard.names.values():
            names.setdefault(name.code, []).append(name.name)
        return [
            CodeInfo(code, upload.name, nbytes(upload.payload), tuple(names.get(code, ())))
            for code, upload in self._shard.codes.items()
            if upload.payload is not None
        ]

    def _answer(
        self, connection: Connection, call: int, rows: list[Row], *, more: bool = False
    ) -> None:
        running = self._rows(filter(None, [self._running()]), "none")
        # Encoded here in one go: weighing each row for its message would take ten times as long.
        page = pack(Page(rows, more, next(iter(running), None), len(self._graph.queued)))
        starts = range(0, len(page), PACKET_BYTES)
        connection.answer(call, [page[start : start + PACKET_BYTES] for start in starts])

    # Choosing addresses. No step of Python is spent on one that does not match.

    def _start(self, request: ops.Scan) -> _Scan:
        states, values = set(request.states), self._shard.values
        prefix = _VISIBLE + pack(self._shard.rank)
        if request.namespace is not None:
            prefix += pack(request.namespace)

        def sift(chunk: list[Address]) -> list[Address]:
            if states == {"stored"}:
                chunk = list(filter(values.__contains__, chunk))
            elif states and "stored" not in states:
                chunk = list(filterfalse(values.__contains__, chunk))
            return [address for address in chunk if address.startswith(prefix)]

        candidates = self._candidates(request.namespace, prefix, states, request.newest_first)
        return _Scan(map(sift, candidates))

    def _candidates(
        self, namespace: Field | None, prefix: bytes, states: set[str], backwards: bool
    ) -> Iterator[list[Address]]:
        shard, graph = self._shard, self._graph
        # A hidden key's failure is also that of its outputs, which no table lists.
        if states == {"failed"} and max(shard.failures, default=b"") < _HIDDEN:
            tabled = [*shard.failures]
        elif states == {"waiting"}:
            tabled = [*graph.blocked]
        elif states and states <= {"scheduled", "running"}:
            tabled = [*graph.queued, *shard.spawning]
        else:
            return shard.catalog.candidates(namespace, prefix, backwards=backwards)
        return chunks(lambda: tabled, prefix, backwards)

    # Making rows

    def _rows(self, addresses: Iterable[Address], inputs: ops.Inputs) -> list[Row]:
        running, values = self._running(), self._shard.values
        rows = [self._row(address, running) for address in addresses]
        for row in rows if inputs != "all" else ():
            if inputs == "none" or row.state == "stored":
                row.inputs = ()
            elif row.inputs:
                row.inputs = tuple(filterfalse(values.__contains__, row.inputs))
        return rows

    def _row(self, address: Address, running: Address | None) -> Row:
        shard = self._shard
        recipe = shard.recipes.of(address)
        if recipe is None:
            return self._row_without_recipe(address, running)
        state = self._state(address, running)
        if recipe.code == Builtin.PICK and (joint := shard.recipes.of(recipe.inputs[0])):
            # One of several outputs: the kernel, and its fate, are the hidden joint key's.
            recipe, shared = joint, self._state(joint.out, running)
            state = shared if shared in ("failed", "running") else state
        inputs = recipe.inputs
        if shard.forwards and (target := shard.forwards.get(recipe.out)):
            inputs = (*inputs, target)
        elif state == "waiting" and (entry := self._graph.blocked.get(recipe.out)):
            inputs = entry.recipe.inputs  # For spread replicas, their ballots.
        size = nbytes(shard.values[address]) if state == "stored" else 0
        return Row(address, state, self._kernel(recipe), inputs, size)

    def _row_without_recipe(self, address: Address, running: Address | None) -> Row:
        shard, graph = self._shard, self._graph
        if shard.defines(address):
            return Row(address, "stored", nbytes=nbytes(shard.values[address]))
        if view := shard.view(address):
            states = (self._state(source, running) for source in view.inputs)
            state: RowState = next((state for state in states if state != "stored"), "stored")
            return Row(address, state, inputs=view.inputs, is_view=True)
        entry = graph.blocked.get(address)
        ballot = entry.recipe if entry else graph.queued.get(address)
        if ballot and ballot.code == Builtin.TRIAL:
            kernel = self._kernel(ballot.args[0].recipe)
            return Row(address, self._state(address, running), kernel, ballot.inputs)
        return Row(address, "stored" if address in shard.values else "undefined")

    def _state(self, address: Address, running: Address | None) -> RowState:
        return "running" if address == running else state_of(self._shard, self._graph, address)

    def _kernel(self, recipe: Transform) -> str:
        codes: dict[Any, ops.Upload] = self._shard.codes
        return upload.name if (upload := codes.get(recipe.code)) else ""
