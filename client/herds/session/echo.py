"""Shows in the caller's process what its kernels and programs printed and logged."""

from __future__ import annotations

import contextlib
import logging
import sys
from itertools import groupby
from typing import TextIO

from herds_proto.monitoring import Line, Output


def echo(output: Output) -> None:
    for source, lines in groupby(output.lines, lambda line: line.source):
        if source == "logging":
            for line in lines:
                _log(line)
        else:
            text = "".join(tagged(line) + "\n" for line in lines)
            _write(sys.stdout if source == "stdout" else sys.stderr, text)
    if output.dropped:
        _write(sys.stderr, f"[herds] dropped {output.dropped:,} lines that came too fast\n")


def tagged(line: Line) -> str:
    return "\n".join(f"[PE {line.pe}] {text}" for text in line.text.split("\n"))


def _log(line: Line) -> None:
    """As if it were logged here, so that the caller's levels, handlers and formats apply."""
    logger = logging.getLogger(line.logger)
    if logger.isEnabledFor(line.level):
        extra = {"pe": line.pe, "origin": line.origin}
        logger.handle(
            logger.makeRecord(line.logger, line.level, "", 0, tagged(line), (), None, extra=extra)
        )


def _write(stream: TextIO | None, text: str) -> None:
    # A closed or narrow stream must not cost the caller its result.
    if stream:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
