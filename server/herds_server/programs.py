"""Runs this node's rank of each program, on a thread of its own beside the kernels'."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from herds.kernel import current
from herds.program.context import ProgramContext
from herds.session.session import Session
from herds_proto import ops
from herds_proto.errors import Cancelled, Fault, HerdsError, NodeLost, ProgramError, VersionMismatch
from herds_proto.monitoring import Output
from herds_proto.values import Stored, freeze
from herds_server.core.connection import Connection
from herds_server.evaluation.evaluator import without_our_frames
from herds_server.evaluation.library import Library, thawed
from herds_server.mail import RankMailbox
from herds_server.monitoring.jobs import ProgramJob
from herds_server.monitoring.monitor import Monitor
from herds_server.worker import Interrupted, Worker

_GRACE_S = 0.5  # For an aborted rank to notice by itself, before it is interrupted.
_LAST_DELIVERY_S = 2.0
_RUNS_REMEMBERED = 64
_EARLY_RUNS_MAX = 4


@dataclass(eq=False)
class _Rank:
    """One run on this node."""

    mailbox: RankMailbox
    abort: Fault | None = None
    outcome: Stored | Fault = None
    started: bool = False
    succeeded: bool = False
    job: ProgramJob | None = None


class Programs:
    """Its public methods run on the event loop, and call `turn` when they reply later."""

    def __init__(
        self, rank: int, session: Session, monitor: Monitor, turn: Callable[[], None]
    ) -> None:
        self._pe, self._session, self._monitor, self._turn = rank, session, monitor, turn
        self._loop = asyncio.get_running_loop()
        self._worker = Worker("herds-program")
        self._uploads: dict[int, ops.Upload] = {}
        self._library = Library(self._uploads)
        self._ranks: dict[int, _Rank] = {}
        self._ended: deque[int] = deque(maxlen=_RUNS_REMEMBERED)
        self._running: _Rank | None = None
        session.on_break = self._on_break

    def handle(self, connection: Connection, request: ops.Run | ops.Abort | ops.Mail) -> None:
        if request.run in self._ended:
            return
        rank = self._ranks.get(request.run) or self._expect(request.run)
        match request:
            case ops.Mail():
                rank.mailbox.deliver(request)
            case ops.Abort():
                self._abort(rank)
            case ops.Run():
                rank.started = True
                connection.calls[request.id] = partial(self._abort, rank)
                done = partial(self._done, connection, request, rank)
                run = partial(self._run, rank, request, partial(connection.print, request.id))
                self._worker.submit(rank, run, partial(self._wind_up, rank, done))

    def cancel(self) -> bool:
        """Abort the program, if one is running."""
        started = [rank for rank in self._ranks.values() if rank.started]
        for rank in started:
            self._abort(rank, Fault.of(Cancelled("the program was cancelled; its keys remain")))
        return bool(started)

    def _expect(self, run: int) -> _Rank:
        """Another rank's first letter can come before our own `Run`, which may never come."""
        early = [other for other, rank in self._ranks.items() if not rank.started]
        for other in early[:-_EARLY_RUNS_MAX]:
            del self._ranks[other]
        self._ranks[run] = _Rank(RankMailbox(run, self._pe, self._session))
        return self._ranks[run]

    def _on_break(self, fault: Fault) -> None:
        for rank in self._ranks.values():
            if rank.started:  # Letters may have been lost.
                self._abort(rank, fault)

    def _abort(self, rank: _Rank, fault: Fault | None = None) -> None:
        if rank.abort is None:
            rank.abort = fault or Fault.of(ProgramError(f"rank {self._pe} was aborted"))
            rank.mailbox.abort()
            with self._session.lock:
                if self._running is rank:
                    self._session.stop(Interrupted)
            self._loop.call_later(_GRACE_S, self._interrupt, rank)

    def _interrupt(self, rank: _Rank) -> None:
        if self._running is rank:
            self._worker.interrupt(rank)
            self._loop.call_later(_GRACE_S, self._interrupt, rank)

    def _done(self, connection: Connection, request: ops.Run, rank: _Rank) -> None:
        del self._ranks[request.run]
        rank.mailbox.close()
        self._ended.append(request.run)
        if rank.job:
            self._monitor.end_program(rank.job)
        if isinstance(rank.outcome, Fault):
            connection.fail(request.id, rank.outcome)
        else:
            connection.answer(request.id, [rank.outcome])
        self._turn()

    def _forward(self, job: ProgramJob, output: Output) -> None:
        self._monitor.forward(job, output)
        self._turn()

    # The program's thread

    def _run(self, rank: _Rank, request: ops.Run, tell: Callable[[Output], None]) -> None:
        job = rank.job = self._monitor.begin_program(request.program.name, self._worker, tell)
        soon = self._loop.call_soon_threadsafe
        self._session.on_output = lambda output: soon(self._forward, job, output)
        self._running = rank
        try:
            if rank.abort:
                raise Interrupted
            rank.mailbox.open()
            context = current.context = ProgramContext(self._session, rank.mailbox)
            self._uploads.clear()
            self._uploads[request.program.code] = request.program
            program = self._library.function(request.program.code, request.captures)
            result = program(context, *thawed(request.args))
            rank.outcome = freeze(result, self._session.network.files)
            context.flush()
            context.finish()
        except Interrupted:
            rank.outcome = rank.abort
        except (NodeLost, VersionMismatch) as error:
            rank.outcome = Fault.of(error)
        except BaseException as error:
            where = f"{request.program.name}, on rank {self._pe},"
            rank.outcome = Fault.raised(ProgramError, where, without_our_frames(error))
        else:
            rank.succeeded = True

    def _wind_up(self, rank: _Rank, done: Callable[[], None]) -> None:
        with self._session.lock:
            self._running = self._session.halt = None
        if not rank.succeeded:
            rank.outcome = rank.outcome if isinstance(rank.outcome, Fault) else rank.abort
            # A failed run keeps the keys that it defined, and leaves the next no refusals.
            with contextlib.suppress(HerdsError):
                self._session.publish(_LAST_DELIVERY_S)
            with contextlib.suppress(HerdsError):
                self._session.raise_refusal()
        current.context = None
        self._loop.call_soon_threadsafe(done)
