"""A text file as a stream of chunks of whole lines, each of which knows where it came from."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from herds import HerdsError

CHUNK_CHARS = 1 << 22
LINE_CHARS_MAX = 1 << 20
COMMENT_MARKS = ("#", "%", "//")
# What a spreadsheet saves for a formula that failed. It starts no comment.
FAILED_CELL = r"#(N/A\b|(REF|VALUE|NUM|NULL|SPILL|CALC|DIV/0)!|NAME\?)"
_QUOTED_CHARS_MAX = 60
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}

# Bytes that are not UTF-8 become U+FFFD, so that they are an error anywhere but in a comment.
GARBLED = "\ufffd\0"
NOT_TEXT = (
    "this is not UTF-8 text; unpack an archive, save a workbook as CSV, or set the `encoding` "
    "option, as to 'utf-16' or 'cp1252'"
)


class FormatError(HerdsError, ValueError):
    """A file cannot be read as a matrix. The message names the file and, if any, the line."""


@dataclass(frozen=True)
class Chunk:
    text: str  # Every line ends in "\n".
    first_line: int
    line_count: int


class Comments(NamedTuple):
    """Of the comment lines that a file starts with. Both are empty if it has none."""

    first: str = ""
    last: str = ""


class TextFile:
    """Hands out single lines for a file's head, then chunks for its body."""

    def __init__(self, path: Path, stream: io.TextIOBase, on_chunk: Callable[[], object]) -> None:
        self.path = path
        self.line_number = 0  # Of the last line that was handed out.
        self._stream = stream
        self._on_chunk = on_chunk

    def line(self) -> str | None:
        """The next line that is not blank; None at the end."""
        while line := self._rest_of_line(self.line_number + 1):
            self.line_number += 1
            if line.strip():
                return line.strip("\n")
        return None

    def chunks(self, last_line: str | None = None) -> Iterator[Chunk]:
        """The rest of the file; with `last_line`, from the line that was just handed out."""
        text = ""
        if last_line is not None:
            text, self.line_number = last_line + "\n", self.line_number - 1
        while text := text + self._read(self._stream.read, CHUNK_CHARS):
            count = text.count("\n")
            if not text.endswith("\n"):
                count += 1
                text += self._rest_of_line(self.line_number + count).removesuffix("\n") + "\n"
            chunk = Chunk(text, self.line_number + 1, count)
            text, self.line_number = "", self.line_number + count
            yield chunk
            self._on_chunk()

    def error(self, problem: str, line: int | None = None) -> FormatError:
        where = f"{self.path}, line {line}" if line else self.path
        return FormatError(f"{where}: {problem}")

    def check_is_text(self, text: str, line: int) -> None:
        if any(mark in text for mark in GARBLED):
            raise self.error(NOT_TEXT, line)

    def _rest_of_line(self, number: int) -> str:
        line = self._read(self._stream.readline, 2 * LINE_CHARS_MAX)
        if len(line) > LINE_CHARS_MAX:
            self.check_is_text(line, number)
            raise self.error(f"the line is longer than {LINE_CHARS_MAX:,} characters", number)
        return line

    def _read(self, read: Callable[[int], str], size: int) -> str:
        try:
            return read(size).replace("\ufeff", "")  # Files that were joined have several BOMs.
        except UnicodeError as error:
            raise self.error(f"the `encoding` does not fit ({error})", 1) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            where = f" somewhere after line {self.line_number:,}" if self.line_number else ""
            raise self.error(f"the file is cut short or damaged{where} ({error})") from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextFile]:
    """Open a file or a pipe, compressed or not, with any kind of line end."""
    with path.open("rb") as raw, _progress(path.name, raw) as advance:
        start = raw.peek(8)
        unpack = next((f for magic, f in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        with io.TextIOWrapper(unpack(raw) if unpack else raw, encoding, "replace") as stream:
            yield TextFile(path, stream, advance)


def is_comment(line: str) -> bool:
    line = line.lstrip()
    return line.startswith(COMMENT_MARKS) and not re.match(FAILED_CELL, line)


def quoted(text: str) -> str:
    """A piece of a file, made short and harmless enough for a message."""
    return repr(text if len(text) <= _QUOTED_CHARS_MAX else text[:_QUOTED_CHARS_MAX] + "...")


@contextlib.contextmanager
def _progress(name: str, raw: io.BufferedReader) -> Iterator[Callable[[], object]]:
    size = os.fstat(raw.fileno()).st_size
    if not (size and raw.seekable() and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("Reading {task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(quoted(name), total=size)
        yield lambda: bar.update(task, completed=raw.tell())
