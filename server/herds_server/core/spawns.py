"""Makes the keys that a kernel defines take effect once, and before its result can be read.

The result and the definitions are journalled as one record. The definitions are then delivered,
again after a restart if need be, and the result lands when every other PE has made its share
durable: after that nobody would deliver it again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from herds_proto import ops
from herds_proto.errors import Fault
from herds_proto.keys import Address, describe, owner
from herds_proto.values import Stored
from herds_server.core.gate import Gate
from herds_server.core.graph import Graph
from herds_server.core.peer import Peer
from herds_server.core.plan import Spawn
from herds_server.core.records import Landed, Nested, Spawning
from herds_server.core.shard import Shard


class Spawns:
    def __init__(
        self,
        shard: Shard,
        graph: Graph,
        gate: Gate,
        peer: Callable[[int], Peer],
        define: Callable[[Sequence[Nested]], Fault | None],
        publish: Callable[[dict[Address, Stored]], None],
    ) -> None:
        self._shard, self._graph, self._gate = shard, graph, gate
        self._peer, self._define, self._publish = peer, define, publish

    def start(self, spawn: Spawn) -> None:
        address = spawn.record.address
        if address in self._shard.children and spawn.record.forward is None:
            self._publish({address: spawn.record.value})  # Only its value was lost.
            return
        for upload in spawn.uploads:
            self._shard.upload(upload)
        self._shard.spawn(spawn.record)
        self._gate.once_committed.append(partial(self._deliver, spawn.record))

    def resume(self) -> None:
        for spawning in list(self._shard.spawning.values()):
            self._gate.once_committed.append(partial(self._deliver, spawning))

    def _deliver(self, spawning: Spawning) -> None:
        shares: dict[int, list[Nested]] = {self._shard.rank: []}
        for definition in spawning.definitions:
            shares.setdefault(owner(_subject(definition)), []).append(definition)
        refusals: list[Fault | None] = []

        def done(refusal: Fault | None) -> None:
            refusals.append(refusal)
            if len(refusals) == len(shares):
                self._land(spawning, next(filter(None, refusals), None))

        for pe, share in shares.items():
            if pe == self._shard.rank:
                done(self._define(share))
            else:
                self._peer(pe).deliver(spawning.address, share, done)

    def _land(self, spawning: Spawning, refusal: Fault | None) -> None:
        shard, address = self._shard, spawning.address
        if shard.spawning.get(address) is not spawning:  # It was deleted meanwhile.
            return
        if refusal:
            message = f"the kernel of {describe(address)} defined a key in vain: {refusal.message}"
            self._graph.fail([address], shard.fail(address, Fault(refusal.kind, message)))
            return
        children = [d.out for d in spawning.definitions if not isinstance(d, ops.Evaluate)]
        shard.land(Landed(address, spawning.forward, children))
        if spawning.forward is None:
            self._publish({address: spawning.value})
            shard.witness([address])  # Another value would not fit its children.
        elif self._graph.is_awaited(address):
            self._graph.demand([address])


def _subject(definition: Nested) -> Address:
    return definition.address if isinstance(definition, ops.Evaluate) else definition.out
