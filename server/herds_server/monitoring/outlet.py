"""Cuts what users' code writes into lines, and admits only so many of them a second."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from herds_proto.keys import Address
from herds_proto.monitoring import Line, Output, Source
from herds_proto.notation import printable
from herds_server.monitoring.jobs import Job

BURST_LINES = 1000
LINES_PER_S = 100
LINE_BYTES_MAX = 16 << 10
_BYTES_PER_LINE = 200  # A longer line counts as several.

_formatter = logging.Formatter()


class _Allowance:
    """A token bucket."""

    def __init__(self) -> None:
        self._lines, self._filled_at = float(BURST_LINES), time.monotonic()

    def has_room(self) -> bool:
        now = time.monotonic()
        self._lines = min(self._lines + (now - self._filled_at) * LINES_PER_S, BURST_LINES)
        self._filled_at = now
        return self._lines >= 1

    def spend(self, nbytes: int) -> bool:
        if not self.has_room():
            return False
        self._lines -= 1 + min(nbytes, LINE_BYTES_MAX) // _BYTES_PER_LINE
        return True


class Outlet:
    """Users' threads write to it, and the event loop takes from it."""

    def __init__(self, pe: int, wake: Callable[[], None]) -> None:
        """`wake` is called, on the writer's thread, with the first write after a `take`."""
        self._pe, self._wake = pe, wake
        self._lock = threading.RLock()  # A finalizer may print in the middle of a write.
        self._outputs: defaultdict[tuple[Job, Address], Output] = defaultdict(Output)
        self._unended: dict[Source, tuple[Job, Address, str, bytes]] = {}
        self._allowance = _Allowance()
        self._asides = _Allowance()  # Records that most callers hide must not crowd out the rest.
        self._awake = False

    def write(self, job: Job, source: Source, data: bytes) -> None:
        with self._lock:
            subject = job.subject()
            if (unended := self._unended.get(source)) and unended[:2] != (job, subject):
                self._end_line(source)
            *_, origin, start = self._unended.pop(source, ("", b""))
            for piece in (start + data).splitlines(keepends=True):
                text = piece.rstrip(b"\r\n")
                if text == piece:
                    # One byte over the limit shows that it was cut.
                    origin = origin or (job.origin() if self._allowance.has_room() else "")
                    self._unended[source] = job, subject, origin, text[: LINE_BYTES_MAX + 1]
                elif piece == b"\r":  # A progress bar starts each line so.
                    continue
                elif output := self._admit(job, subject, len(text)):
                    output.lines.append(self._line(source, origin or job.origin(), text))
            self._stir()

    def log(self, job: Job, record: logging.LogRecord) -> None:
        text = _formatter.format(record).encode(errors="backslashreplace")
        with self._lock:
            aside = record.levelno < logging.WARNING
            if output := self._admit(job, job.subject(), len(text), aside=aside):
                line = self._line("logging", job.origin(), text)
                line.level, line.logger = record.levelno, printable(record.name)
                output.lines.append(line)
            self._stir()

    def take(self, ended: Job | None = None) -> dict[Job, dict[Address, Output]]:
        """The whole lines so far, and the unended last ones of code that has finished."""
        with self._lock:
            for source, (job, subject, *_) in list(self._unended.items()):
                if job is ended or job.subject() != subject:
                    self._end_line(source)
            outputs, self._outputs, self._awake = self._outputs, defaultdict(Output), False
        by_job: dict[Job, dict[Address, Output]] = {}
        for (job, subject), output in outputs.items():
            by_job.setdefault(job, {})[subject] = output
        return by_job

    def _end_line(self, source: Source) -> None:
        job, subject, origin, text = self._unended.pop(source)
        if output := self._admit(job, subject, len(text)):
            output.lines.append(self._line(source, origin, text))

    def _admit(
        self, job: Job, subject: Address, nbytes: int, *, aside: bool = False
    ) -> Output | None:
        """Where to put a line; `None` if it is only counted."""
        output = self._outputs[job, subject]
        if (self._asides if aside else self._allowance).spend(nbytes):
            return output
        output.dropped += 1
        return None

    def _line(self, source: Source, origin: str, data: bytes) -> Line:
        return Line(time.time(), self._pe, source, printable(origin), as_text(data))

    def _stir(self) -> None:
        if not self._awake:
            self._wake()
            self._awake = True


def as_text(data: bytes) -> str:
    text = data[:LINE_BYTES_MAX].decode(errors="backslashreplace").expandtabs()
    cut = " [cut]" if len(data) > LINE_BYTES_MAX else ""
    return "\n".join(map(printable, text.split("\n"))) + cut
