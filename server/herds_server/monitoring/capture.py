"""Stands in for this process's `sys.stdout`, `sys.stderr` and root log handler."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TextIO, TypeAlias

from herds_proto.monitoring import Source
from herds_server.monitoring.jobs import Job
from herds_server.monitoring.outlet import Outlet

# Whose code the calling thread runs, and where its output goes; `None` for the node's own.
Route: TypeAlias = Callable[[], tuple[Job, Outlet] | None]


def capture(route: Route) -> None:
    pid = os.getpid()

    def route_here() -> tuple[Job, Outlet] | None:
        return route() if os.getpid() == pid else None  # A kernel's forked child has no loop.

    sys.stdout = _text_stream("stdout", sys.stdout, route_here)
    sys.stderr, stderr = _text_stream("stderr", sys.stderr, route_here), sys.stderr
    logging.root.addHandler(_Handler(stderr, route_here))
    logging.root.setLevel(logging.INFO)  # The caller's own levels decide what it shows of that.


def _text_stream(source: Source, real: TextIO, route: Route) -> TextIO:
    raw: Any = _Stream(source, real, route)
    stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
    os.register_at_fork(after_in_child=partial(_write_whole_lines, stream))
    return stream


def _write_whole_lines(stream: io.TextIOWrapper) -> None:
    """A forked child shares the real stream with others, who must not get into its lines."""
    with contextlib.suppress(ValueError):  # A kernel has detached it.
        stream.reconfigure(write_through=False, line_buffering=True)


class _Stream(io.RawIOBase):
    def __init__(self, source: Source, real: TextIO, route: Route) -> None:
        self.name = f"<{source}>"
        self._source, self._real, self._route = source, real, route

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._real.fileno()

    def close(self) -> None:
        """Later kernels need it, whatever one does."""

    def write(self, data: Any) -> int:
        content = bytes(data)
        if destination := self._route():
            job, outlet = destination
            outlet.write(job, self._source, content)
        else:
            self._real.buffer.write(content)
            self._real.buffer.flush()
        return len(content)


class _Handler(logging.Handler):
    def __init__(self, stderr: TextIO, route: Route) -> None:
        super().__init__()
        self._own, self._route = logging.StreamHandler(stderr), route

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the usual lock, which an interrupted kernel could keep for ever."""
        if destination := self._route():
            job, outlet = destination
            try:
                outlet.log(job, record)
            except Exception:
                self.handleError(record)
        elif record.levelno >= logging.WARNING:
            self._own.handle(record)
        return True
