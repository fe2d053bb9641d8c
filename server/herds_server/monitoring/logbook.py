"""The latest lines of a node's own log and of its users' output."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable

from herds_proto.monitoring import Line, LogPage, ReadLog
from herds_server.monitoring.outlet import as_text

_BYTES_MAX = 2 << 20
_LINE_OVERHEAD_BYTES = 200


class Logbook(logging.Handler):
    def __init__(self, pe: int) -> None:
        super().__init__()
        self._pe = pe
        self._lines: deque[Line] = deque()
        self._end = self._bytes = 0

    def emit(self, record: logging.LogRecord) -> None:
        text = as_text(self.format(record).encode(errors="backslashreplace"))
        self.add([Line(record.created, self._pe, "node", "", text, record.levelno)])

    def add(self, lines: Iterable[Line]) -> None:
        assert self.lock
        with self.lock:
            for line in lines:
                self._lines.append(line)
                self._end += 1
                self._bytes += _weight(line)
            while self._bytes > _BYTES_MAX:
                self._bytes -= _weight(self._lines.popleft())

    def read(self, query: ReadLog, epoch: int) -> LogPage:
        assert self.lock
        with self.lock:
            unread = self._end - (query.after if query.epoch == epoch else 0)
            count = max(min(unread, query.limit, len(self._lines)), 0)
            lines = list(self._lines)[-count:] if count else []
            return LogPage(lines, unread - count, epoch, self._end)


def _weight(line: Line) -> int:
    return _LINE_OVERHEAD_BYTES + len(line.text) + len(line.origin) + len(line.logger)


def configure_logging(rank: int, *, quiet: bool) -> Logbook:
    """Send the node's own log to standard error, only warnings if `quiet`, and to a logbook."""
    stderr, logbook = logging.StreamHandler(), Logbook(rank)
    stderr.setFormatter(logging.Formatter(f"herds-node {rank}: %(message)s"))
    stderr.setLevel(logging.WARNING if quiet else logging.INFO)
    logger = logging.getLogger("herds_server")
    logger.handlers, logger.propagate = [stderr, logbook], False
    logger.setLevel(logging.INFO)
    return logbook
