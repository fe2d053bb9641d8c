"""Moves what users' code writes from its threads to its caller, the logbook and the console."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Sequence

from herds.session.echo import tagged
from herds_server.monitoring.capture import capture
from herds_server.monitoring.jobs import Job, ProgramJob
from herds_server.monitoring.logbook import Logbook
from herds_server.monitoring.outlet import Outlet

_LINGER_S = 0.02
_DROPS_LOGGED_EVERY_S = 1.0

_logger = logging.getLogger(__name__)


class UserOutput:
    def __init__(
        self,
        pe: int,
        logbook: Logbook,
        jobs: Callable[[], Sequence[Job]],
        turn: Callable[[], None],
        *,
        console: bool,
    ) -> None:
        self.dropped_lines = 0
        self._logbook, self._jobs, self._turn = logbook, jobs, turn
        self._console = sys.stdout if console else None
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        # Each has a rate limit of its own, so that none can silence another.
        self._kernels, self._programs, self._strays = (Outlet(pe, self._wake) for _ in range(3))
        self._stray = Job()
        self._unlogged_drops = 0
        capture(self._route)

    def flush(self, ended: Job | None = None) -> bool:
        """True if there was anything for a caller."""
        told = False
        for outlet in (self._kernels, self._programs, self._strays):
            for job, outputs in outlet.take(ended).items():
                lines = [line for output in outputs.values() for line in output.lines]
                self._logbook.add(lines)
                self._count_drops(sum(output.dropped for output in outputs.values()))
                if self._console and lines:
                    with contextlib.suppress(OSError):
                        text = "".join(tagged(line) + "\n" for line in lines)
                        self._console.buffer.write(text.encode())
                        self._console.buffer.flush()
                job.deliver(outputs)
                told |= job is not self._stray
        return told

    def _route(self) -> tuple[Job, Outlet] | None:
        thread = threading.get_ident()
        if thread == self._loop_thread:
            return None
        jobs = self._jobs()
        job = next((job for job in jobs if job.worker and job.worker.ident == thread), None)
        if job is None and not threading.current_thread().name.startswith("herds-"):
            job = next(iter(jobs), None)  # Users' code has started this thread.
        if job is None:
            return self._stray, self._strays
        job.hold_results_for(self.flush)
        return job, self._programs if isinstance(job, ProgramJob) else self._kernels

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._loop.call_later, _LINGER_S, self._flush_now)

    def _flush_now(self) -> None:
        if self.flush():
            self._turn()

    def _count_drops(self, count: int) -> None:
        if count and not self._unlogged_drops:
            self._loop.call_later(_DROPS_LOGGED_EVERY_S, self._log_drops)
        self._unlogged_drops += count
        self.dropped_lines += count

    def _log_drops(self) -> None:
        _logger.info("dropped %d lines of output, over the rate limit", self._unlogged_drops)
        self._unlogged_drops = 0
