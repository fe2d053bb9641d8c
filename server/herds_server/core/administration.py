"""The requests that look at a node or steer it, and that define and evaluate nothing."""

from __future__ import annotations

from typing import Protocol, TypeAlias

from herds_proto import ops
from herds_proto.errors import Cancelled, Fault
from herds_proto.keys import Address, describe
from herds_proto.reports import NodeStatus
from herds_server.core.connection import Connection
from herds_server.core.gate import Journal
from herds_server.core.graph import Graph
from herds_server.core.inspection import Inspection
from herds_server.core.plan import Plan, Tally
from herds_server.core.rows import Rows
from herds_server.core.scheduler import Scheduler
from herds_server.core.shard import Shard

ProcessRequest: TypeAlias = ops.Identify | ops.Restart | ops.Stop | ops.CancelRun | ops.Monitor


class Process(Protocol):
    """The core's driver, for what concerns threads and the process itself."""

    def interrupt(self, plan: Plan) -> None:
        """Stop the plan's running kernel, which then leaves no outcome."""

    def administer(self, connection: Connection, request: ProcessRequest) -> None: ...


class Administration:
    def __init__(
        self,
        shard: Shard,
        graph: Graph,
        scheduler: Scheduler,
        tally: Tally,
        journal: Journal,
        process: Process,
    ) -> None:
        self._shard, self._scheduler, self._tally = shard, scheduler, tally
        self._journal, self._process = journal, process
        self._inspection = Inspection(shard, graph)
        self._rows = Rows(shard, graph, scheduler.running)

    def serve(self, connection: Connection, request: ops.Request) -> None:
        inspection = self._inspection
        match request:
            case ops.Survey():
                connection.answer(request.id, inspection.survey(connection, request))
            case ops.Lookahead():
                connection.answer(request.id, inspection.look_ahead(request.count))
            case ops.Contains():
                connection.answer(request.id, list(map(self._shard.contains, request.addresses)))
            case ops.ListKeys():
                page = inspection.list_keys(request.namespace, request.after)
                connection.answer(request.id, page)
            case ops.Inspect():
                connection.answer(request.id, list(map(inspection.inspect, request.addresses)))
            case ops.Describe():
                self._rows.describe(connection, request)
            case ops.Scan():
                self._rows.scan(connection, request)
            case ops.ListCode():
                connection.answer(request.id, self._rows.codes())
            case ops.Status():
                connection.answer(request.id, [self.status()])
            case ops.Cancel():
                connection.answer(request.id, [self._cancel(request.addresses)])
            case _ if isinstance(request, ProcessRequest):
                self._process.administer(connection, request)

    def forget(self, connection: Connection) -> None:
        self._rows.forget(connection)

    def status(self) -> NodeStatus:
        return NodeStatus(
            rank=self._shard.rank,
            epoch=self._journal.epoch,
            keys=self._shard.key_count,
            second_copy=self._journal.copy_state,
            journal_bytes=self._journal.journal_bytes,
            kernels_run=self._scheduler.kernels_run,
            retries=self._tally.retries,
            rejections=self._tally.rejections,
            mismatches=dict(self._tally.mismatches),
            gpu=self._tally.gpu,
        )

    def _cancel(self, addresses: list[Address] | None) -> int:
        if unfinished := self._inspection.unfinished(addresses):
            message = f"the work on {describe(unfinished[0])} was cancelled. Ask again to resume."
            if plan := self._scheduler.cancel(unfinished, Fault.of(Cancelled(message))):
                self._process.interrupt(plan)
        return len(unfinished)
