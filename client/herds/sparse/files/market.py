"""Matrix Market files: coordinate or array, matrix or vector, in every field and symmetry."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from herds.sparse.files.entries import BLANKS, Contents, Entries, Options, Signs
from herds.sparse.files.table import Dialect, Table, tables
from herds.sparse.files.text import COMMENT_MARKS, TextFile, quoted
from herds.sparse.rows import SIDE_MAX

BANNER = re.compile(r"\s*%+\s*matrix\s?market(?=\s+(matrix|vector)\b)|\s*%%matrixmarket", re.I)

_VALUE_FIELDS = {
    "pattern": [],
    "integer": ["value"],
    "real": ["value"],
    "complex": ["real part", "imaginary part"],
}
_SYNONYMS = {"double": "real", "unsigned-integer": "integer"}
_BANNER_WORDS = {
    "object": ("matrix", "vector"),
    "format": ("coordinate", "array"),
    "field": tuple(_VALUE_FIELDS),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


def parse(file: TextFile, banner: str, options: Options) -> Contents:
    if (options.columns, options.header, options.ids, options.separator) != (None,) * 4:
        raise file.error("`columns`, `header`, `ids` and `separator` are options for edge lists")
    reader = _Reader(file, banner)
    if not options.directed and reader.symmetry == "general":
        if reader.shape[0] != reader.shape[1]:
            raise file.error(f"an undirected graph is square, but this is {reader.shape}")
        if reader.field == "complex" and options.weighted:
            raise file.error("an undirected graph's weights cannot be complex")
    return Contents(reader.entries(), reader.shape, reader.field, reader.symmetry)


class _Reader:
    def __init__(self, file: TextFile, banner: str) -> None:
        self._file = file
        kind, form, self.field, self.symmetry = self._read_banner(banner)
        self._dense = form == "array"
        self._axes = ["row"] if kind == "vector" else ["row", "column"]
        self.shape, self._promised = self._read_sizes()
        self._size_line = file.line_number
        self._signs = Signs()
        self._lower: bool | None = None  # Which triangle a symmetric file lists.

    def entries(self) -> Iterator[Entries]:
        fields = ([] if self._dense else self._axes) + _VALUE_FIELDS[self.field]
        dialect = Dialect(BLANKS, len(fields), f"'{', '.join(fields)}'", range(len(fields)))
        promise = f"line {self._size_line} promises {self._promised:,}"
        seen = 0
        for _, table in tables(self._file, self._file.chunks(), dialect):
            if not table:
                continue
            if seen + len(table) > self._promised:
                raise table.error(self._promised - seen, f"one entry too many: {promise}")
            yield self._entries_of(table, seen)
            seen += len(table)
        if seen < self._promised:
            problem = f"the file ends after {seen:,} entries, but {promise}"
            raise self._file.error(problem, self._file.line_number)

    def _read_banner(self, banner: str) -> list[str]:
        words = [_SYNONYMS.get(word, word) for word in BANNER.sub("", banner).lower().split()]
        if len(words) == 3:  # As bale writes it.
            words.append("general")
        problem = None
        if len(words) != len(_BANNER_WORDS):
            problem = "expected a banner like '%%MatrixMarket matrix coordinate real general'"
        elif words[1:3] == ["array", "pattern"]:
            problem = "an array cannot be a pattern"
        elif words[2:] == ["pattern", "skew-symmetric"]:
            problem = "a pattern cannot be skew-symmetric"
        else:
            for word, (what, known) in zip(words, _BANNER_WORDS.items(), strict=True):
                if word not in known:
                    problem = f"the {what} {quoted(word)} is not one of {', '.join(known)}"
        if problem:
            raise self._file.error(problem, self._file.line_number)
        return words

    def _read_sizes(self) -> tuple[tuple[int, int], int]:
        """The shape, and how many entries the file lists."""
        file = self._file
        while (line := file.line()) and line.lstrip().startswith(COMMENT_MARKS):
            pass
        names = [f"{axis}s" for axis in self._axes] + ([] if self._dense else ["entries"])
        words = (line or "").partition("%")[0].split()
        if len(words) != len(names) or not all(re.fullmatch("[0-9]{1,18}", w) for w in words):
            found = quoted(line) if line else "the end of the file"
            problem = f"expected the sizes '{', '.join(names)}', but found {found}"
            raise file.error(problem, file.line_number)
        sizes = dict(zip(names, map(int, words), strict=True))
        height, width = sizes["rows"], sizes.get("columns", 1)
        if max(height, width) > SIDE_MAX:
            problem = f"a matrix has at most {SIDE_MAX:,} rows and columns"
            raise file.error(problem, file.line_number)
        count = height * width
        if self.symmetry != "general":
            if height != width:
                problem = f"a {self.symmetry} matrix must be square, not {height} by {width}"
                raise file.error(problem, file.line_number)
            count = self._triangle_side(height) * (self._triangle_side(height) + 1) // 2
        return (height, width), sizes.get("entries", count)

    def _triangle_side(self, order: int) -> int:
        return order - (self.symmetry == "skew-symmetric")  # Its diagonal is not listed.

    def _entries_of(self, table: Table, seen: int) -> Entries:
        first_value = 0 if self._dense else len(self._axes)
        if self._dense:
            rows, cols = self._places(np.arange(seen, seen + len(table)))
        else:
            rows = self._indices(table, 0)
            cols = self._indices(table, 1) if len(self._axes) == 2 else np.zeros_like(rows)
        values = self._values(table, first_value)
        if values is not None and self.symmetry != "general":
            self._check_symmetry(table, Entries(rows, cols, values), first_value)
        if values is not None and self._dense:
            nonzero = values != 0
            return Entries(rows[nonzero], cols[nonzero], values[nonzero])
        return Entries(rows, cols, values)

    def _indices(self, table: Table, axis: int) -> NDArray[np.int64]:
        what, size = f"the {self._axes[axis]}", self.shape[axis]
        indices: NDArray[np.int64] = table.integers(axis, what)
        if indices.min() < 1 or indices.max() > size:
            problem = f"is not between 1 and {size:,}; Matrix Market counts from 1"
            table.refuse((indices < 1) | (indices > size), axis, what, problem)
        return indices - 1

    def _places(self, positions: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
        """An array goes column by column; a symmetric one starts each column at the diagonal."""
        height = self.shape[0]
        if self.symmetry == "general":
            return positions % height, positions // height
        side = self._triangle_side(height)
        # The first k columns hold at least k * side / 2 entries, so these are enough.
        columns = np.arange(min(side, 2 * int(positions[-1]) // side + 2))
        starts = columns * side - columns * (columns - 1) // 2
        cols = np.searchsorted(starts, positions, "right") - 1
        return positions - starts[cols] + cols + (height - side), cols

    def _values(self, table: Table, column: int) -> NDArray[Any] | None:
        match self.field:
            case "pattern":
                return None
            case "integer":
                values = table.integers(column, "the value", "; the banner says 'integer'")
                problem = "and the values before it do not fit one 64-bit type"
                table.refuse(self._signs.clashes(values), column, "the value", problem)
                return values
            case "real":
                return table.reals(column, "the value")
        parts = table.reals(column, "the real part"), table.reals(column + 1, "the imaginary part")
        return np.stack(parts, axis=1).view(np.complex128).ravel()

    def _check_symmetry(self, table: Table, entries: Entries, column: int) -> None:
        rows, cols, values, _ = entries
        assert values is not None
        diagonal, lower = rows == cols, rows > cols
        if self._lower is None and not diagonal.all():
            self._lower = bool(lower[diagonal.argmin()])
        for row in np.flatnonzero(~diagonal & (lower != self._lower))[:1]:
            raise table.error(
                row,
                f"a {self.symmetry} file lists one triangle, but this one has entries in both; "
                "if it lists the whole matrix, make its banner say 'general'",
            )
        if self.symmetry == "hermitian":
            problem = "is on the diagonal of a Hermitian matrix, and so must be 0"
            table.refuse(diagonal & (values.imag != 0), column + 1, "the imaginary part", problem)
        elif self.symmetry == "skew-symmetric":
            problem = "is on the diagonal of a skew-symmetric matrix, and so must be 0"
            table.refuse(diagonal & (values != 0), column, "the value", problem)
            if self.field == "integer":
                too_large = (values >= 1 << 63) | (values == -(1 << 63))
                table.refuse(too_large, column, "the value", "has no negative in 64 bits")
