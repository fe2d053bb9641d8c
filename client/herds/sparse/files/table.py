"""A chunk of lines as columns of cells, and cells as numbers. Arrow does the parsing.

Nearly every chunk is regular and goes to Arrow as it is. Any other is first tidied, a column of
lines at a time. Either way each row knows its line, so that an error can name it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from herds.sparse.files.entries import BLANKS
from herds.sparse.files.text import (
    COMMENT_MARKS,
    FAILED_CELL,
    GARBLED,
    NOT_TEXT,
    Chunk,
    FormatError,
    TextFile,
    quoted,
)

COMMENT = r"^\s*(#|%|//)"
TRAILING_COMMENT = r'\s+(#|%|//)(\s[^"]*)?$'

_QUOTED = r'(?:"[^"]*")+'
_FORTRAN_EXPONENT = r"([\d.])[dD]([+-]?\d+)$"
_ROUNDED_FROM = 1e11  # Spreadsheets show a longer integer as 1.23457E+11, and save what they show.


@dataclass(frozen=True)
class Dialect:
    separator: str
    width: int
    row: str  # What a line should hold, for messages.
    used: Sequence[int]  # The columns to read.
    rewrites: Sequence[tuple[str, str]] = ()  # Regular expressions, applied to each line in turn.
    header: str | None = None  # Files that were joined repeat it.


def tables(
    file: TextFile, chunks: Iterable[Chunk], dialect: Dialect
) -> Iterator[tuple[Chunk, Table]]:
    """Each chunk with its table. Arrow splits the next one meanwhile, without the GIL."""
    with ThreadPoolExecutor(1) as splitter:
        begun = (splitter.submit(lambda c: (c, Table(file, c, dialect)), c) for c in chunks)
        for current, _ in itertools.pairwise(itertools.chain(begun, [None])):
            assert current is not None
            yield current.result()


class Table:
    """The data lines of one chunk."""

    def __init__(self, file: TextFile, chunk: Chunk, dialect: Dialect) -> None:
        self._file = file
        self._dialect = dialect
        self._lines: Any = range(chunk.first_line, chunk.first_line + chunk.line_count)
        self._cells = self._regular(chunk) or self._tidied(chunk)
        if dialect.separator != BLANKS and (" " in chunk.text or not chunk.text.isascii()):
            self._cells = {i: pc.utf8_trim_whitespace(cells) for i, cells in self._cells.items()}

    def __len__(self) -> int:
        return len(self._lines)

    def error(self, row: int | np.integer[Any], problem: str) -> FormatError:
        return self._file.error(problem, int(self._lines[row]))

    def refuse(self, wrong: Any, column: int, what: str, problem: str) -> None:
        """Raise for the first row that is marked as wrong, if there is one."""
        marks = np.asarray(wrong)
        if marks.any():
            raise self._bad_cell(int(marks.argmax()), column, what, problem)

    def texts(self, column: int, what: str) -> pa.Array:
        cells = self._cells[column]
        if pc.min(pc.binary_length(cells)).as_py() == 0:
            self.refuse(pc.equal(cells, ""), column, what, "is missing")
        return cells

    def integers(self, column: int, what: str, remedy: str = "") -> NDArray[Any]:
        """Exact values: int64, or uint64 if one of them needs it."""
        cells = self._cells[column]
        if not pc.all(pc.ascii_is_decimal(cells)).as_py():  # Arrow's cast would read 0x10, too.
            cells = self._respelled_integers(column, what, remedy)
        refused = []
        for kind in pa.int64(), pa.uint64():
            try:
                return np.asarray(cells.cast(kind))
            except pa.ArrowInvalid:
                refused.append(_first_refused(cells, kind))
        raise self._bad_cell(max(refused), column, what, f"does not fit in 64 bits{remedy}")

    def reals(
        self, column: int, what: str, remedy: str = "", *, decimal_comma: bool = False
    ) -> NDArray[np.float64]:
        cells = self._cells[column]
        if decimal_comma:
            problem = "has a point, but other lines have a decimal comma; remove thousands marks"
            self.refuse(pc.match_substring(cells, "."), column, what, problem)
            cells = pc.replace_substring(cells, ",", ".")
        try:
            return np.asarray(cells.cast(pa.float64()))
        except pa.ArrowInvalid:
            cells = pc.replace_substring_regex(cells, _FORTRAN_EXPONENT, r"\1e\2")
        try:
            return np.asarray(cells.cast(pa.float64()))
        except pa.ArrowInvalid:
            row = _first_refused(cells, pa.float64())
        if re.fullmatch(r"[+-]?[\d.\s]+,[\d.,]+", cells[row].as_py()):
            remedy = "; its comma could mark decimals or thousands, so write it like 1234.5"
        raise self._bad_cell(row, column, what, f"is not a number{remedy}")

    def _respelled_integers(self, column: int, what: str, remedy: str) -> pa.Array:
        """Plain digits for +12, 12.0 and 1.2e1."""
        cells = self._cells[column]
        if pc.all(pc.match_substring_regex(cells, r"^-?\d+$")).as_py():
            return cells
        scientific = pc.match_substring_regex(cells, r"^[+-]?\d+\.?\d*[eE][+-]?\d+$")
        values = np.asarray(pc.if_else(scientific, cells, "0").cast(pa.float64()))
        problem = f"may have lost digits; write it out in full{remedy}"
        self.refuse(np.abs(values) >= _ROUNDED_FROM, column, what, problem)
        plain = pc.match_substring_regex(cells, r"^[+-]?\d+(\.0*)?$")
        whole = np.asarray(plain) | (np.asarray(scientific) & (values == np.floor(values)))
        self.refuse(~whole, column, what, f"is not an integer{remedy}")
        digits = pc.replace_substring_regex(cells, r"^\+|\.0*$", "")
        return pc.if_else(plain, digits, pa.array(values.astype(np.int64)).cast(pa.string()))

    def _bad_cell(self, row: int, column: int, what: str, problem: str) -> FormatError:
        cell = self._cells[column][row].as_py()
        return self.error(row, f"{what} {quoted(cell)} {problem}" if cell else f"{what} is missing")

    def _regular(self, chunk: Chunk) -> dict[int, pa.Array] | None:
        """The cells, if every line is a row with exactly one separator between its fields."""
        text, dialect = chunk.text, self._dialect
        oddities = [*GARBLED, *(mark[0] for mark in COMMENT_MARKS)]
        if dialect.rewrites or any(oddity in text for oddity in oddities):
            return None
        if dialect.header and dialect.header[0] in text and dialect.header in text:
            return None
        if '"' in text and ("\t" if dialect.separator == BLANKS else ' "') in text:
            return None
        if dialect.separator == BLANKS:
            text = text.replace("\t", BLANKS)
        try:
            cells = self._split(pa.py_buffer(text.encode()))
        except pa.ArrowInvalid:
            return None
        for column in cells.values():
            if len(column) != len(self) or pc.min(pc.binary_length(column)).as_py() == 0:
                return None
        return cells

    def _tidied(self, chunk: Chunk) -> dict[int, pa.Array]:
        dialect, separator = self._dialect, self._dialect.separator
        lines = pc.split_pattern(pa.array([chunk.text[:-1]]), "\n").flatten()
        skipped = rf"{COMMENT}|^[\s{re.escape(separator)}]*$"
        keep = pc.invert(pc.match_substring_regex(lines, skipped))
        if "#" in chunk.text:
            keep = pc.or_(keep, pc.match_substring_regex(lines, rf"^\s*{FAILED_CELL}"))
        if dialect.header:
            keep = pc.and_(keep, pc.not_equal(lines, dialect.header))
        self._lines = np.flatnonzero(np.asarray(keep)) + chunk.first_line
        lines = written = lines.filter(keep)
        if not len(lines):
            return dict.fromkeys(dialect.used, lines)

        if separator == BLANKS and _matches(lines, TRAILING_COMMENT).any():
            lines = pc.replace_substring_regex(lines, TRAILING_COMMENT, "")
        if any(mark in chunk.text for mark in GARBLED):
            for row in np.flatnonzero(_matches(lines, r"[\x{fffd}\x00]")):
                raise self.error(row, NOT_TEXT)
        for pattern, replacement in dialect.rewrites:
            lines = pc.replace_substring_regex(lines, pattern, replacement)
        if separator == BLANKS and '"' in chunk.text:
            lines = pc.replace_substring_regex(lines, rf"\s*({_QUOTED}|\S+)\s*", r"\1 ")
            lines = pc.utf8_rtrim_whitespace(lines)
        elif separator == BLANKS:
            words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
            lines = pc.binary_join(words, BLANKS)
        elif ' "' in chunk.text:  # Arrow sees a quote only right after a separator.
            field = rf"(^|{re.escape(separator)}) *({_QUOTED})"
            lines = pc.replace_substring_regex(lines, field, r"\1\2")
        return self._split_lines(lines, written)

    def _split_lines(self, lines: pa.Array, written: pa.Array) -> dict[int, pa.Array]:
        uneven: list[csv.InvalidRow] = []

        def note(row: csv.InvalidRow) -> str:
            uneven.append(row)
            return "error"

        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
        try:
            cells = self._split(joined[0].as_buffer(), note)
            if all(len(column) == len(lines) for column in cells.values()):
                return cells
        except pa.ArrowInvalid:
            if not uneven:
                raise
        row = uneven[0].number - 1 if uneven else len(lines)
        for unclosed in np.flatnonzero(np.asarray(pc.count_substring(lines[: row + 1], '"')) % 2):
            raise self.error(unclosed, "a quote is not closed by the end of the line")
        if not uneven:
            raise self.error(0, "a quote in this line or a later one spans several lines")
        found = f"{uneven[0].actual_columns} field{'s' * (uneven[0].actual_columns != 1)}"
        line = quoted(written[row].as_py())
        raise self.error(row, f"expected {self._dialect.row}, but found {found}: {line}")

    def _split(self, data: pa.Buffer, on_uneven_row: Any = None) -> dict[int, pa.Array]:
        dialect = self._dialect
        names = [str(column) for column in range(dialect.width)]
        # Between blanks, an empty field anywhere means that the others have slipped.
        wanted = names if dialect.separator == BLANKS else [names[i] for i in dialect.used]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=data.size + 1),
            csv.ParseOptions(delimiter=dialect.separator, invalid_row_handler=on_uneven_row),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=wanted,
                check_utf8=False,
            ),
        )
        return {int(name): _whole(table[name]) for name in wanted}


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _matches(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def _first_refused(cells: pa.Array, kind: pa.DataType) -> int:
    """Arrow says that a cast failed but not where, so bisect."""
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            cells[low:middle].cast(kind)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
