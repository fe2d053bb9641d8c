"""Edge lists: a source, a target and perhaps a weight on each line."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from herds.sparse.files import layout as layouts
from herds.sparse.files.entries import Contents, Entries, Options, Signs
from herds.sparse.files.layout import CHOOSE_COLUMNS, Layout
from herds.sparse.files.saving import FORMULA
from herds.sparse.files.table import Table, tables
from herds.sparse.files.text import FAILED_CELL, Chunk, Comments, TextFile, quoted

ID_BYTES_MAX = 4096
_ENDS = "the source", "the target"
_IF_TEXT = "; if ids are text, set the `ids` option to 'text'"
# Programs print 100000, 100000.0 or 1e+05. But 1e5 may be a code, and 1.000 a thousand.
_DOUBTFUL_INTEGER = r"^[+-]?(0\d|[1-9]\d{0,2}\.000$)|[eE]\d"
_TAG = re.compile(r"^[ \t]*((?:[#%]|//)[^\s#%/].*)", re.M)


def parse(file: TextFile, first_line: str, comments: Comments, options: Options) -> Contents:
    """Parse from `first_line` on, which is the first that is no comment."""
    chunks = file.chunks(first_line)
    head = next(chunks)
    layout = layouts.find(file, head, comments, options)
    skipped = layout.first_line - head.first_line
    head = Chunk(head.text.split("\n", skipped)[-1], layout.first_line, head.line_count - skipped)
    reader = _Reader(file, layout, options)
    if layout.text_ids and not layout.commented_header:
        reader.refuse_tags(Chunk(comments.last, head.first_line - skipped - 1, 1))
    field = "real" if len(layout.dialect.used) == 3 else "pattern"
    entries = reader.entries(itertools.chain([head], chunks))
    return Contents(entries, None, field, text_ids=layout.text_ids)


class _Reader:
    def __init__(self, file: TextFile, layout: Layout, options: Options) -> None:
        self._file = file
        self._layout = layout
        self._options = options
        self._signs = Signs()
        # Ids on the first line that no other line has had: it may be a header while both are.
        self._first_is_alone = layout.may_start_with_header
        self._first_ids: pa.Array | None = None
        self._sizes = _Sizes()

    def entries(self, chunks: Iterable[Chunk]) -> Iterator[Entries]:
        layout = self._layout
        for chunk, table in tables(self._file, chunks, layout.dialect):
            if layout.text_ids:
                self.refuse_tags(chunk)
            if not table:
                continue
            if layout.text_ids:
                rows, cols, names = self._text_ids(table)
                yield Entries(rows, cols, self._weights(table), names)
            else:
                rows, cols = self._integer_ids(table, 0), self._integer_ids(table, 1)
                entries = Entries(rows, cols, self._weights(table))
                self._sizes.note(entries)
                yield entries
        if layout.may_start_with_sizes and self._sizes.are_on_first_line():
            problem = "cannot tell whether this is an edge or counts the vertices and edges"
            raise self._file.error(f"{problem}; set the `header` option", layout.first_line)
        if self._first_is_alone:
            raise layouts.unclear_header(self._file, layout.first_line)

    def refuse_tags(self, chunk: Chunk) -> None:
        """Among text ids, `#python,#rust` may as well be an edge as a comment."""
        dialect = self._layout.dialect
        if not any(mark in chunk.text for mark in "#%/"):
            return
        for tag in _TAG.finditer(chunk.text):
            if len(layouts.split(tag[1], dialect.separator)) == dialect.width:
                raise self._file.error(
                    f"cannot tell whether {quoted(tag[1])} is an edge or a comment; put its first "
                    "id in double quotes, or a space after the comment mark",
                    chunk.first_line + chunk.text.count("\n", 0, tag.start()),
                )

    def _integer_ids(self, table: Table, end: int) -> NDArray[Any]:
        column, what = self._layout.dialect.used[end], _ENDS[end]
        ids = table.integers(column, what, _IF_TEXT)
        problem = f"and the ids before it do not fit one 64-bit type{_IF_TEXT}"
        table.refuse(self._signs.clashes(ids), column, what, problem)
        if self._options.ids is None and not _are_plain(cells := table.texts(column, what), ids):
            problem = "may be a code or a number; set the `ids` option to 'text' or 'integer'"
            table.refuse(pc.match_substring_regex(cells, _DOUBTFUL_INTEGER), column, what, problem)
        return ids

    def _text_ids(self, table: Table) -> tuple[NDArray[Any], NDArray[Any], pa.Array]:
        ends = []
        for column, what in zip(self._layout.dialect.used, _ENDS, strict=False):
            ends.append(table.texts(column, what))
            too_long = np.asarray(pc.binary_length(ends[-1])) > ID_BYTES_MAX
            table.refuse(too_long, column, what, f"is longer than {ID_BYTES_MAX} bytes")
            if self._options.ids is None and pc.any(pc.starts_with(ends[-1], "#")).as_py():
                failed = pc.match_substring_regex(ends[-1], f"^{FAILED_CELL}$")
                table.refuse(failed, column, what, f"is a spreadsheet's error{_IF_TEXT}")
        if self._first_is_alone:
            self._look_for_first_ids(ends)
        coded = pc.dictionary_encode(pa.concat_arrays(ends))
        names = coded.dictionary
        if pc.any(pc.starts_with(names, "'")).as_py():
            names = pc.replace_substring_regex(names, f"^'({FORMULA})", r"\1")  # Undo `shield`.
        if not pc.all(pc.string_is_ascii(names)).as_py():  # Unicode has two spellings of "é".
            names = pa.array([unicodedata.normalize("NFC", name) for name in names.to_pylist()])
        rows, cols = np.asarray(coded.indices).reshape(2, -1)
        return rows, cols, names

    def _look_for_first_ids(self, ends: list[pa.Array]) -> None:
        if self._first_ids is None:
            self._first_ids = pa.concat_arrays([ids[:1] for ids in ends])
            ends = [ids[1:] for ids in ends]
        if any(pc.any(pc.is_in(ids, self._first_ids)).as_py() for ids in ends):
            self._first_is_alone = False

    def _weights(self, table: Table) -> NDArray[np.float64] | None:
        layout = self._layout
        if len(layout.dialect.used) < 3:
            return None
        column = layout.dialect.used[2]
        remedy = f"; if it is no weight, {CHOOSE_COLUMNS}"
        weights = table.reals(column, "the weight", remedy, decimal_comma=layout.decimal_comma)
        table.refuse(~np.isfinite(weights), column, "the weight", "is not a finite number")
        return weights


class _Sizes:
    """Whether the first line is "vertices edges" or "rows columns entries" of all the others."""

    def __init__(self) -> None:
        self._first: list[Any] = []
        self._count = self._highest = 0

    def note(self, entries: Entries) -> None:
        rows, cols, weights, _ = entries
        if not self._first:
            self._first = [part[0].item() for part in (rows, cols, weights) if part is not None]
            rows, cols = rows[1:], cols[1:]
        self._count += len(rows)
        if self._count <= self._first[-1]:
            self._highest = max(self._highest, *(int(ids.max(initial=0)) for ids in (rows, cols)))

    def are_on_first_line(self) -> bool:
        *sides, count = self._first
        return bool(1 < self._count == count and self._highest <= max(sides))


def _are_plain(cells: pa.Array, ids: NDArray[Any]) -> bool:
    """Whether the cells are digits without a leading zero, found much sooner than by a pattern."""
    zeros = pc.sum(pc.starts_with(cells, "0")).as_py()
    return bool(zeros == np.count_nonzero(ids == 0) and pc.all(pc.ascii_is_decimal(cells)).as_py())
