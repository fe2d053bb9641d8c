"""A node as a state machine.

Its driver reports events (a stream opened, batches came, a plan has outcomes, time passed) and
calls `turn` after each. The core answers through the `Host` and the `Journal`, and never waits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol

import msgspec

from herds_proto import ops
from herds_proto.errors import Fault, HerdsError, NodeLost, OutOfSpace
from herds_proto.keys import Address, by_owner
from herds_proto.meter import meter
from herds_proto.values import Codec, Large
from herds_server.core import removal
from herds_server.core.administration import Administration, Process
from herds_server.core.connection import Connection
from herds_server.core.demands import (
    CollectDemand,
    ExpectDemand,
    FetchDemand,
    PullDemand,
    SettleDemand,
)
from herds_server.core.gate import Gate, Journal
from herds_server.core.graph import Demand, Graph
from herds_server.core.peer import Peer, Transport
from herds_server.core.plan import Plan, Tally
from herds_server.core.records import RECORD_BYTES, Gone, Mark, Record
from herds_server.core.scheduler import Scheduler
from herds_server.core.senders import Sender, Senders
from herds_server.core.shard import Shard
from herds_server.core.snapshot import forget_lost_values, snapshot
from herds_server.core.spawns import Spawns
from herds_server.core.syncs import Syncs
from herds_server.core.trials import Trials
from herds_server.core.turns import Turns

_COMPACTION_BYTES_MIN = 1 << 20
_TICKS_PER_S = 2
_RECONNECT_TICKS = 3  # Enough to find a holder that has just come back.
_LEASE_SLACK_S = 2  # An idle caller renews its leases every second.


class Host(Process, Protocol):
    """What the core asks of its driver."""

    def connect(self, peer: Peer) -> Transport: ...

    def execute(self, plan: Plan) -> None: ...

    def program(self, connection: Connection, request: ops.Run | ops.Abort | ops.Mail) -> None: ...


class FileMissing(Exception):
    """A batch came without one of its files. The caller sends both again on a new stream."""


class Core:
    def __init__(
        self,
        rank: int,
        npes: int,
        *,
        host: Host,
        journal: Journal,
        codec: Codec,
        node_timeout: float,
        keys_max: int,
    ) -> None:
        self.gate = Gate(journal, codec)
        self.shard = Shard(rank, self.gate.records)
        self.tally = Tally()
        self._npes, self._host, self._journal, self._codec = npes, host, journal, codec
        self._node_timeout, self._keys_max = node_timeout, keys_max
        self._trials = Trials(self.shard, npes, journal.epoch)
        self.graph = Graph(self.shard, npes, self._trials)
        self._scheduler = Scheduler(
            self.shard, self.graph, self._trials, lambda spawn: self._spawns.start(spawn)
        )
        self._spawns: Spawns = Spawns(
            self.shard, self.graph, self.gate, self._peer, self._define, self._scheduler.publish
        )
        self._senders = Senders(self.gate)
        self.administration = Administration(
            self.shard, self.graph, self._scheduler, self.tally, journal, host
        )
        self._peers: dict[int, Peer] = {}
        self._connections: dict[bytes, Connection] = {}
        self._pushes = Demand()
        self._turns = Turns()
        self._syncs = Syncs(self.gate)
        self._progress_at_tick = 0
        self._banned: dict[Address, Fault] = {}
        self._obstacle: Plan | None = None
        self._decode_definitions = codec.decoder(list[ops.Definition])
        self._decode_requests = codec.decoder(list[ops.Request])

    # Recovery and compaction

    def recover(self, payloads: Iterable[bytes]) -> None:
        decode = self._codec.decoder(list[Record])
        replay, any_files = self.shard.replay, False
        for payload in payloads:
            records, files = decode(payload)
            any_files |= bool(files)
            for record in records:
                if isinstance(record, (Mark, Gone)):
                    self._senders.replay(record)
                    self.shard.dead_bytes += RECORD_BYTES
                else:
                    replay(record)
        if any_files:
            forget_lost_values(self.shard)
        self._senders.resume()
        self._spawns.resume()

    def give_up(self, address: Address, fault: Fault) -> None:
        """Fail a key whose kernel keeps killing this node; of a peer's, fail our replica."""
        if not self.shard.owns(address):
            self._banned[address] = fault
        elif address not in self.shard.values:
            self.shard.fail(address, fault)

    @property
    def wants_compaction(self) -> bool:
        threshold = max(_COMPACTION_BYTES_MIN, self._journal.journal_bytes // 2)
        return self.shard.dead_bytes > (_COMPACTION_BYTES_MIN if self._disk_is_full else threshold)

    def snapshot(self) -> Iterator[tuple[bytes, Sequence[Large]]]:
        """Journal payloads for the state at this call, which must follow a `turn`."""
        pages = snapshot(self.shard, self._senders.pinned_codes())
        return map(self.gate.encode, chain(pages, [self._senders.snapshot()]))

    # Events

    def open(self, sender_id: bytes, wake: Callable[[], None]) -> Connection:
        if previous := self._connections.get(sender_id):
            self.close(previous)
        sender = self._senders.get(sender_id)
        sender.wake = wake
        connection = Connection(sender, self.shard, self.gate, self._codec, wake)
        self._connections[sender_id] = connection
        return connection

    def close(self, connection: Connection) -> None:
        if connection.closed:
            return
        connection.closed = True
        connection.wake()
        connection.sender.wake = None
        connection.lent.clear()
        self.administration.forget(connection)
        del self._connections[connection.sender.id]
        for call in list(connection.calls):
            connection.withdraw(call)
        if connection.pull_demand:
            self.graph.release(connection.pull_demand)
        self.graph.abandoned |= connection.has_eager_work
        if not connection.sender.applied:
            self._senders.forget(connection.sender)

    def receive(
        self, connection: Connection, batches: Iterable[tuple[int, bytes]], heard: int
    ) -> None:
        """Raises if a batch is garbage or lacks a file. The batches before it stand."""
        sender = connection.sender
        if connection.closed:
            return
        if sender.refusals:
            sender.refusals = [refusal for refusal in sender.refusals if refusal.sequence > heard]
        for sequence, operations in batches:
            if 0 < sequence <= sender.applied:
                continue
            decode = self._decode_definitions if sequence else self._decode_requests
            try:
                batch: Any
                batch, files = decode(operations)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise HerdsError(f"PE {self.shard.rank} got a malformed batch: {error}") from None
            if files and not all(file.present for file in files):
                raise FileMissing
            if sequence:
                meter.batches += 1
                meter.definitions += len(batch)
                refusal = self._define(batch, sender)
                self.shard.dead_bytes += self._senders.advance(sender, sequence, refusal)
            else:
                for request in batch:
                    self._serve(connection, request)

    def collect(self, plan: Plan) -> None:
        self._scheduler.collect(plan)

    def tick(self) -> None:
        """About half a second has passed."""
        journal, rank = self._journal, self.shard.rank
        self._syncs.tick()
        progress, self._progress_at_tick = self._progress_at_tick, self.graph.progress
        self.shard.recipes.pack_backlog(self.shard.values, idle=progress == self.graph.progress)
        for peer in self._peers.values():
            peer.tick()
        self.graph.relay.tick(idle=not (self.graph.queued or self.graph.blocked))
        patience_s = self._node_timeout + _LEASE_SLACK_S
        for sender in self._senders.overdue_tenants(patience_s * _TICKS_PER_S):
            self._evict(sender)
        # A kernel gets one tick of grace, in case its caller only timed out and comes back.
        obstacle, previous = self._scheduler.obstacle(), self._obstacle
        self._obstacle = obstacle
        if obstacle and obstacle is previous:
            self._host.interrupt(obstacle)
        if journal.full and journal.committed < journal.written:
            for connection in list(self._connections.values()):
                connection.rejection = Fault.of(self._disk_full())
                self.close(connection)
        elif journal.copy_state == "full":
            self._syncs.fail(self._disk_full())
        elif journal.copy_down_s >= self._node_timeout:
            message = (
                f"PE {rank} cannot make its keys durable: PE {(rank + 1) % self._npes}, which "
                f"holds their second copy, has been away for {journal.copy_down_s:.0f} s. "
                "Start its node again."
            )
            self._syncs.fail(NodeLost(message), after_ticks=_RECONNECT_TICKS)

    def turn(self) -> None:
        """Act on the events since the last turn."""
        self.gate.turn()
        if self.graph.queue and self._disk_is_full:
            self._scheduler.refuse_queue(Fault.of(self._disk_full()))
            self.gate.turn()
        if self.graph.pull_changes:
            pulls, self.graph.pull_changes = self.graph.pull_changes, {}
            for pe, addresses in by_owner([a for a, wanted in pulls.items() if not wanted]).items():
                self._peer(pe).unpull(addresses)
            for pe, addresses in by_owner([a for a, wanted in pulls.items() if wanted]).items():
                self._peer(pe).pull(addresses)
        for plan in self._scheduler.plans():
            self._host.execute(plan)

    # Definitions

    def _define(
        self, definitions: Sequence[ops.Definition], sender: Sender | None = None
    ) -> Fault | None:
        """Apply each definition that can be, and return the first refusal."""
        full, refusal = self._lacks_room(), None
        define = self._refuse if full else self.shard.define
        first_record = len(self.gate.records)
        start = partial(self._start, sender)
        for definition in definitions if full else self.shard.sift(definitions, start):
            try:
                if type(definition) is ops.Transform or type(definition) is ops.Put:
                    define(definition)
                else:
                    self._apply(definition, sender)
            except HerdsError as error:
                refusal = refusal or Fault.of(error)
        self._scheduler.definitions_changed()
        if self.shard.on_transfer:
            self.shard.on_transfer("put", [d.out for d in definitions if type(d) is ops.Put])
        if self.graph.undefined:
            accepted = self.gate.records[first_record:]
            self.graph.defined(r.out for r in accepted if isinstance(r, ops.Put | ops.Transform))
        return refusal

    def _start(self, sender: Sender | None, recipes: list[ops.Transform]) -> None:
        if sender:
            self._connections[sender.id].has_eager_work = True
            self.graph.start(recipes)

    def _apply(self, definition: ops.Definition, sender: Sender | None) -> None:
        match definition:
            case ops.Evaluate() if self.shard.contains(definition.address):
                self.graph.want(self._pushes, [definition.address])
                if sender:
                    self._connections[sender.id].pushed.append(definition.address)
            case ops.Name() if definition.code in self.shard.codes:
                self.shard.name(definition)
            case ops.Keep():
                for address in definition.addresses:
                    self.shard.keep(address)
            case ops.Remove():
                self._removed(definition.selection, removal.remove(self.shard, definition))
            case ops.Lease() if sender and definition.namespace not in sender.leases:
                sender.leases += (definition.namespace,)
            case ops.Release() if sender:
                self._release(sender, definition.selection)
            case ops.Upload() if sender:
                self.shard.upload(definition)
                sender.uploads[1].append(definition.code)
                sender.uploads_changed = True
            case ops.ForgetUploads() if sender:
                sender.uploads, sender.uploads_changed = (sender.uploads[1], []), True
            case ops.Goodbye() if sender:
                self._evict(sender)
                self._senders.forget(sender)

    def _evict(self, sender: Sender) -> None:
        if sender.leases:
            self._release(sender, ops.Selection([], [*sender.leases]))

    def _release(self, sender: Sender, selection: ops.Selection) -> None:
        sender.leases = tuple(name for name in sender.leases if name not in selection.namespaces)
        self._removed(selection, removal.release(self.shard, selection))

    def _removed(self, selection: ops.Selection, gone: list[Address]) -> None:
        self.graph.release(self._pushes, gone)
        self.graph.forget(gone)
        for connection in self._connections.values():
            if connection.pull_demand:
                connection.reply(ops.Deleted(selection), sum(map(len, gone)))
            for demand in list(connection.demands.values()):
                demand.deleted(gone)

    def _lacks_room(self) -> bool:
        return self._disk_is_full or self.shard.key_count >= self._keys_max

    def _refuse(self, definition: ops.Put | ops.Transform) -> None:
        if self._disk_is_full:
            raise self._disk_full()
        raise OutOfSpace(
            f"PE {self.shard.rank} holds {self.shard.key_count:,} keys, all that its memory limit "
            "allows. Delete some, use a KeyRange, or raise --memory-limit."
        )

    @property
    def _disk_is_full(self) -> bool:
        """Ours or our holder's. What room it has left must serve deletions and compaction."""
        return self._journal.full or self._journal.copy_state == "full"

    def _disk_full(self) -> OutOfSpace:
        disk = f"the disk of PE {self.shard.rank}"
        if not self._journal.full:
            holder = (self.shard.rank + 1) % self._npes
            disk = f"the disk of PE {holder}, which holds PE {self.shard.rank}'s second copy,"
        return OutOfSpace(f"{disk} is full. Nothing is lost; delete keys or free space.")

    # Requests

    def _serve(self, connection: Connection, request: ops.Request) -> None:
        shard, graph = self.shard, self.graph
        match request:
            case ops.Fetch():
                FetchDemand(shard, graph, connection, request.id).start(request)
            case ops.Mail() | ops.Run() | ops.Abort():
                self._host.program(connection, request)
            case ops.Pull():
                connection.pull_demand = connection.pull_demand or PullDemand(shard, connection)
                graph.want(connection.pull_demand, request.addresses)
                graph.crossings += bool(graph.pull_changes)
            case ops.Expect():
                graph.want(ExpectDemand(shard, graph, connection, request.id), request.addresses)
            case ops.Ping():
                connection.answer(request.id)
            case ops.Sync():
                self._syncs.add(connection, request.id)
            case ops.Abandon():
                graph.abandoned = True
            case ops.Settle():
                connection.has_eager_work = False
                SettleDemand(shard, graph, connection, request.id).start(request)
            case ops.Collect():
                CollectDemand(shard, graph, connection, request.id).collect(request)
            case ops.Recall():
                self._recall(connection, request)
            case ops.Withdraw():
                connection.withdraw(request.id)
            case ops.Unpull() if connection.pull_demand:
                graph.release(connection.pull_demand, request.addresses)
            case ops.Trial():
                self._trials.add(request)
                if fault := self._banned.pop(request.recipe.out, None):
                    self._trials.forfeit(request, fault)
            case ops.Returned():
                for digest in request.digests:
                    connection.lent.pop(digest, None)
            case ops.TakeTurn():
                self._turns.join(connection, request.id)
            case ops.Refresh():
                self._refresh(connection, request)
            case ops.Derived():
                connection.answer(request.id, removal.derived(shard, request.selection))
            case ops.Affected():
                selection = request.selection
                copied = any(peer.may_have_copies(selection) for peer in self._peers.values())
                connection.answer(request.id, [copied, *removal.affected(shard, selection)])
            case _:
                self.administration.serve(connection, request)

    def _recall(self, connection: Connection, recall: ops.Recall) -> None:
        waiting = self._scheduler.hold_back(recall.addresses)
        connection.answer(recall.id, waiting)
        for demand in list(connection.demands.values()):
            if isinstance(demand, CollectDemand):
                demand.give_back(waiting)

    def _refresh(self, connection: Connection, request: ops.Refresh) -> None:
        waiting = {self.shard.rank, *(pe for pe in request.pes if pe in self._peers)}

        def heard(pe: int) -> None:
            waiting.remove(pe)
            if not waiting:
                connection.answer(request.id)

        for pe in sorted(waiting - {self.shard.rank}):
            self._peers[pe].refresh(partial(heard, pe))
        heard(self.shard.rank)

    def _peer(self, pe: int) -> Peer:
        if pe not in self._peers:
            peer = self._peers[pe] = Peer(pe, self.shard, self.graph, self._trials, self._codec)
            peer.transport = self._host.connect(peer)
        return self._peers[pe]
