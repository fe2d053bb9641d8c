"""Knows what users' code is running on this node, and answers queries about it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import assert_never

from herds.kernel import KernelContext
from herds_proto import monitoring, ops
from herds_proto.errors import Fault, HerdsError, NodeLost
from herds_proto.keys import pack, parse
from herds_proto.link.window import PACKET_BYTES
from herds_proto.meter import meter
from herds_proto.monitoring import Output, Recording, Sample
from herds_server.config import NodeConfig
from herds_server.core.connection import Connection
from herds_server.core.core import Core
from herds_server.core.plan import Plan
from herds_server.monitoring.jobs import KernelJob, ProgramJob
from herds_server.monitoring.logbook import configure_logging
from herds_server.monitoring.output import UserOutput
from herds_server.monitoring.timeline import Timeline
from herds_server.tuning import private_bytes
from herds_server.worker import Worker


class Monitor:
    """It lives on the event loop, but for `sample` and `begin_program`."""

    core: Core  # Once the node has recovered.

    def __init__(self, config: NodeConfig, turn: Callable[[], None]) -> None:
        self._config = config
        self._logbook = configure_logging(config.rank, quiet=config.quiet)
        # A supervised node shares its owner's terminal, where the caller shows the output.
        self._output = UserOutput(
            config.rank, self._logbook, self._jobs, turn, console=bool(config.command)
        )
        self._kernels: KernelJob | None = None
        self._program: ProgramJob | None = None
        self._timeline: Timeline | None = None
        self._tracer: tuple[Connection, int] | None = None  # And its call, which stays open.
        self._started_at = time.monotonic()
        self._busy_ns = 0

    def serve_metrics(self) -> None:
        if (config := self._config).metrics_port:
            from herds_server.monitoring.metrics import serve_metrics

            def sample() -> Sample | None:
                return self.sample() if hasattr(self, "core") else None

            serve_metrics(config.metrics_host, config.metrics_port, config.rank, sample)

    # Jobs

    def begin_plan(self, plan: Plan, worker: Worker, context: KernelContext) -> None:
        if not plan.errand:
            core = self.core
            self._kernels = KernelJob(worker, plan, context, core.shard.codes, core.graph.relay.add)
            if self._timeline:
                self._timeline.time(self._kernels)

    def end_plan(self, plan: Plan) -> None:
        if (job := self._kernels) and job.plan is plan:
            self._kernels = None
            self._busy_ns += max(time.time_ns() - job.began_ns, 0)
            if self._timeline:
                self._timeline.add_kernels(job)

    def begin_program(
        self, name: str, worker: Worker, tell: Callable[[Output], None]
    ) -> ProgramJob:
        job = self._program = ProgramJob(worker, name, tell)
        return job

    def forward(self, job: ProgramJob, output: Output) -> None:
        """Pass on the output of kernels that a program asked for, after its own so far."""
        self._output.flush()
        job.tell(output)

    def end_program(self, job: ProgramJob) -> None:
        if self._program is job:
            self._program = None
        self._output.flush(ended=job)
        if self._timeline:
            self._timeline.add_program(job, ended=True)

    def _jobs(self) -> list[KernelJob | ProgramJob]:
        return [job for job in (self._kernels, self._program) if job]

    # Queries

    def serve(self, connection: Connection, request: ops.Monitor) -> None:
        try:
            answer = pack(self._answer(connection, request.query))
        except HerdsError as error:
            connection.fail(request.id, Fault.of(error))
            return
        starts = range(0, len(answer), PACKET_BYTES)
        connection.answer(request.id, [answer[start : start + PACKET_BYTES] for start in starts])
        if isinstance(request.query, monitoring.StartTrace):
            self._tracer = connection, request.id
            connection.calls[request.id] = self._discard_trace

    def _answer(self, connection: Connection, query: monitoring.AnyQuery) -> object:
        match query:
            case monitoring.TakeSample():
                return self.sample()
            case monitoring.CountWork():
                return self._count_work()
            case monitoring.ReadLog():
                return self._logbook.read(query, self.core.administration.status().epoch)
            case monitoring.ReadStacks():
                return [stack for job in self._jobs() if (stack := job.stack())]
            case monitoring.StartTrace():
                self._start_trace(query.limit)
                return None
            case monitoring.StopTrace():
                return self._stop_trace(connection)
        assert_never(query)

    def sample(self) -> Sample:
        status, graph, job = self.core.administration.status(), self.core.graph, self._kernels
        busy_ns = self._busy_ns + (max(time.time_ns() - job.began_ns, 0) if job else 0)
        return Sample(
            epoch=status.epoch,
            uptime_s=time.monotonic() - self._started_at,
            keys=status.keys,
            queued=len(graph.queued),
            waiting=len(graph.blocked),
            memory_bytes=private_bytes(),
            journal_bytes=status.journal_bytes,
            kernels_run=status.kernels_run,
            busy_s=busy_ns / 1e9,
            sent_bytes=meter.sent_bytes,
            received_bytes=meter.received_bytes,
            batches=meter.batches,
            definitions=meter.definitions,
            credit_wait_s=meter.credit_wait_s,
            retries=status.retries,
            rejections=status.rejections,
            mismatches=status.mismatches,
            dropped_lines=self._output.dropped_lines,
        )

    def _count_work(self) -> int:
        graph = self.core.graph
        if self.core.shard.blocks:
            count = sum(map(_calls_in, graph.unfinished().values()))
        else:
            count = len(graph.queued) + len(graph.blocked)
        return max(count - (self._kernels.elements_done if self._kernels else 0), 0)

    def _start_trace(self, limit: int) -> None:
        if self._timeline:
            raise HerdsError(f"PE {self._config.rank} is being traced by somebody else")
        self._timeline = Timeline(limit, self.core.shard.values, self._kernels)
        self.core.shard.on_transfer = self._timeline.add_transfers

    def _stop_trace(self, connection: Connection) -> Recording:
        timeline, tracer = self._timeline, self._tracer
        if not (timeline and tracer and tracer[0] is connection):
            raise NodeLost(f"PE {self._config.rank} was lost while it recorded")
        connection.withdraw(tracer[1])
        if self._kernels:
            timeline.add_kernels(self._kernels)
        if self._program:
            timeline.add_program(self._program, ended=False)
        return timeline.recording()

    def _discard_trace(self) -> None:
        self._timeline = self._tracer = self.core.shard.on_transfer = None


def _calls_in(recipe: ops.Transform) -> int:
    if recipe.options and recipe.options.mapping == "each":
        return len(parse(recipe.out).indices)
    return int(recipe.code not in (ops.Builtin.ASSEMBLE, ops.Builtin.LIST))
