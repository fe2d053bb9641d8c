"""How an edge list is laid out, judged from its first lines.

Whatever is decided here is enforced on every later line, so a wrong judgement ends in an error and
not in a wrong graph. Where the first lines allow two readings, the error comes at once.
"""

from __future__ import annotations

import csv
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from herds.sparse.files import headers, lookalikes
from herds.sparse.files.entries import BLANKS, SEPARATORS, Options
from herds.sparse.files.table import TRAILING_COMMENT, Dialect
from herds.sparse.files.text import Chunk, Comments, FormatError, TextFile, is_comment, quoted

_SAMPLE_LINES = 1000
_SEPARATOR_LINES = 100
_SAMPLE_CHARS = 1 << 18
_HEAD_LINES = 20  # A header row is looked for among these.
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,\d+)?|\.\d+)([eEdD][+-]?\d+)?", re.A)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}", re.A)
_NETWORKX = re.compile(r"\s\{('.*)?\}\s*$")  # Its default is "1 2 {'weight': 0.5}".
_NETWORKX_REWRITES = [(r"\s\{.*'weight': ([^,}]+).*\}\s*$", r" \1"), (r"\s\{.*\}\s*$", "")]

_ANYWAY = "to read it anyway, set the `ids` option"
CHOOSE_COLUMNS = "choose the source, target and any weight with the `columns` option"


@dataclass(frozen=True)
class Layout:
    dialect: Dialect  # Its `used` columns are the source, the target and any weight.
    first_line: int
    text_ids: bool
    decimal_comma: bool
    commented_header: bool
    may_start_with_header: bool
    may_start_with_sizes: bool


class Row(NamedTuple):
    line: int
    text: str
    cells: list[str]


def find(file: TextFile, chunk: Chunk, comments: Comments, options: Options) -> Layout:
    """The layout of a file that starts with `chunk`, after its `comments`."""
    numbered = _first_lines(file, chunk)
    top_line, top_text = numbered[0]
    konect = lookalikes.konect_kind(comments.first)
    if not (options.ids or options.columns):
        if other := lookalikes.other_format(top_text):
            raise file.error(f"this looks like {other}, not an edge list; {_ANYWAY}", top_line)
        if konect == "bip":
            problem = "the graph is bipartite, so one id stands for a vertex on each side"
            raise file.error(f"{problem}, and the two would merge; {_ANYWAY}", 1)
    rewrites = _NETWORKX_REWRITES if _NETWORKX.search(top_text) else []
    for pattern, replacement in rewrites:
        numbered = [(line, re.sub(pattern, replacement, text)) for line, text in numbered]
    separator = options.separator or _separator(file, numbered)
    rows = [Row(line, text, split(text, separator)) for line, text in numbered]
    sample = _Sample(file, [row for row in rows if any(row.cells)], options)
    names = sample.header.cells if sample.header else _commented_names(comments, separator, sample)
    if konect and not names and sample.width == 4:
        names = ["source", "target", "weight", "timestamp"]
    used = sample.columns(names)

    if sample.starts_with_column_numbers() and separator != BLANKS:
        doubt = f"{quoted(sample.rows[0].text)} is read as an edge, but may be pandas' header row"
        warnings.warn(str(file.error(f"{doubt}; set the `header` option", 1)), stacklevel=2)

    plural = "s" * (sample.width != 1)
    like = f"{sample.width} field{plural}, as on line {sample.typical.line}"
    header = sample.header.text if sample.header else None
    weights = [row.cells[used[2]] for row in sample.even_rows] if len(used) == 3 else []
    if separator == ";" and lookalikes.have_thousands_points(weights):
        row = next(row for row in sample.even_rows if "." in row.cells[used[2]])
        problem = f"the point in {quoted(row.cells[used[2]])} could mark decimals or thousands"
        raise file.error(f"{problem}; write it like 1234.5", row.line)
    text_ids = sample.has_text_ids(used[:2])
    return Layout(
        Dialect(separator, sample.width, like, used, rewrites, header),
        first_line=sample.rows[0].line,
        text_ids=text_ids,
        decimal_comma=separator != ","
        and any("," in w and is_number(w) and not _THOUSANDS.fullmatch(w) for w in weights),
        commented_header=bool(names) and not sample.header,
        may_start_with_header=text_ids and sample.first_row_in_doubt(used),
        may_start_with_sizes=not (text_ids or names) and options.header is None,
    )


def split(text: str, separator: str) -> list[str]:
    if separator == BLANKS:
        text = BLANKS.join(re.sub(TRAILING_COMMENT, "", text).split())
    if '"' not in text or len(text) > csv.field_size_limit():
        return [cell.strip() for cell in text.split(separator)]
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _first_lines(file: TextFile, chunk: Chunk) -> list[tuple[int, str]]:
    """With their numbers, and without blank lines and comments."""
    end = chunk.text.find("\n", _SAMPLE_CHARS)
    lines = enumerate(chunk.text[:end].split("\n"), chunk.first_line)
    data = ((n, text) for n, text in lines if text.strip() and not is_comment(text))
    numbered = list(itertools.islice(data, _SAMPLE_LINES))
    for line, text in numbered:
        file.check_is_text(re.sub(TRAILING_COMMENT, "", text), line)
    return numbered


def _most(marks: Sequence[bool]) -> bool:
    return 2 * sum(marks) >= len(marks) > 0


def _starts_with_numbers(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and is_number(cells[0]) and is_number(cells[1])


def _separator(file: TextFile, numbered: list[tuple[int, str]]) -> str:
    lines = [text for _, text in numbered[:_SEPARATOR_LINES]]

    def merit(separator: str) -> tuple[bool, ...]:
        rows = [split(line, separator) for line in lines]
        only_numbers = _most([len(row) > 1 and all(map(is_number, row)) for row in rows])
        # Numbers are aligned with any mix of tabs and spaces, but a name may have a space in it.
        spaced_names = "\t" in lines[0] and len(rows[0]) != len(rows[-1])
        return (
            _most([len(row) > 1 for row in rows[len(rows) // 2 :]]),
            any(headers.is_beyond_doubt(row) for row in rows[:_HEAD_LINES]),
            _most([_starts_with_numbers(row) for row in rows]),
            separator == BLANKS and only_numbers and not spaced_names,
            _most([len(row) > 1 for row in rows]),
        )

    best = max(SEPARATORS, key=merit)
    if best == "," and all(re.fullmatch(r"([^\s,]+\s+){2}-?\d+,\d+\s*", line) for line in lines):
        problem = "the comma could part two ids or mark decimals; set the `separator` option"
        raise file.error(problem, numbered[0][0])
    return best


def _commented_names(comments: Comments, separator: str, sample: _Sample) -> list[str] | None:
    """SNAP and NumPy write the header row as a comment."""
    names = split(comments.last.lstrip("#%/ \t"), separator)
    fits = len(names) == sample.width and headers.is_beyond_doubt(names[:2])
    return names if fits and sample.options.header is not False else None


class _Sample:
    """The first rows, parted into titles, a header and data."""

    def __init__(self, file: TextFile, rows: list[Row], options: Options) -> None:
        self.file = file
        self.options = options
        self.rows = rows
        self.header = (self._numbered_header() or self._named_header()) if rows else None
        if self.header:
            self.rows = [row for row in rows if row.line > self.header.line]
        if not self.rows:
            raise file.error("the file holds no edges")
        self.typical = self._typical_row()
        self.width = len(self.typical.cells)
        if self.header is None and options.header is not False:
            self._skip_titles_and_header()
        if self.header:
            self._fit_header(self.header)
        self.even_rows = [row for row in self.rows if len(row.cells) == self.width]

    def columns(self, names: list[str] | None) -> list[int]:
        """Where the source, the target and any weight are."""
        if self.options.columns is not None:
            chosen = [self._chosen(column, names) for column in self.options.columns]
            if len(set(chosen)) < len(chosen):
                raise ValueError(f"columns must differ, but are {self.options.columns}")
            return chosen if self.options.weighted else chosen[:2]
        ends = list(self._ends(names)) if names else [0, 1]
        if not self.options.weighted:
            return ends
        others = [column for column in range(self.width) if column not in ends]
        return ends + (self._named_weight(names, others) if names else self._third_column(others))

    def has_text_ids(self, ends: Sequence[int]) -> bool:
        if self.options.ids:
            return self.options.ids == "text"
        pairs = [[row.cells[end] for end in ends] for row in self.even_rows]
        if not _most([_starts_with_numbers(pair) for pair in pairs]):
            return True
        digits = {cell for pair in pairs for cell in pair if re.fullmatch("[0-9]+", cell)}
        if any(len(cell) > 20 or int(cell) >> 64 for cell in digits):
            return True
        # Zero-padded ids are kept as they are written, unless that could split a vertex in two.
        padded = any(cell != str(int(cell)) for cell in digits)
        return padded and len(set(map(int, digits))) == len(digits)

    def first_row_in_doubt(self, used: Sequence[int]) -> bool:
        """Whether nothing but its ids tells the first row from a header."""
        if self.header or self.options.header is not None or len(self.even_rows) < 2:
            return False
        first, *others = self.even_rows
        ids = [row.cells[end] for row in others for end in used[:2]]
        is_odd = len(set(ids)) < len(ids) or headers.ends(first.cells) is not None
        return is_odd and not any(map(is_number, first.cells))

    def starts_with_column_numbers(self) -> bool:
        first = self.rows[0]
        undecided = self.options.header is None and first.line == 1 and len(self.rows) > 1
        return undecided and lookalikes.are_column_numbers(first.cells)

    def _numbered_header(self) -> Row | None:
        """`0,1` is no edge if it has a blank before it, or if no other row has a number there."""
        first, *others = self.rows
        has_numbers = any(is_number(cell) for row in others for cell in row.cells[:2])
        if not self.starts_with_column_numbers() or (first.cells[0] and has_numbers):
            return None
        names = [""] * (not first.cells[0]) + ["source", "target"]
        if len(first.cells) == len(names) + 1:
            names.append("weight")
        return first._replace(cells=names + first.cells[len(names) :])

    def _named_header(self) -> Row | None:
        """A row with names that we know, or that the caller gave, above any row of numbers."""
        if self.options.header is False:
            return None
        wanted = {name.casefold() for name in self.options.columns or () if isinstance(name, str)}
        for position, row in enumerate(self.rows[:_HEAD_LINES]):
            if _starts_with_numbers(row.cells):
                break
            if wanted and wanted <= {cell.casefold() for cell in row.cells}:
                return row
            if headers.is_beyond_doubt(row.cells) and self._can_be_header(position):
                return row
        return None

    def _can_be_header(self, position: int) -> bool:
        """Not if it is a title like "Flights from A to B", or an edge between words."""
        row, above, below = self.rows[position], self.rows[:position], self.rows[position + 1 :]
        if any(map(is_number, row.cells)):
            return False
        if len(row.cells) > 2 and below and _starts_with_numbers(below[0].cells):
            return _filled(row.cells) <= len(below[0].cells) or "\t" in row.text
        ends = {row.cells[end] for end in headers.ends(row.cells) or ()}
        edges = [other for other in below if other.cells != row.cells]
        if any(not ends.isdisjoint(other.cells[:2]) for other in edges):
            return False
        if any(headers.is_beyond_doubt(other.cells) for other in edges[:1]):
            return False
        # Rows of its own width right above it are edges, unless numbers follow.
        crowded = above and above[-1].line == row.line - 1 and all(above[-1].cells[:2])
        crowded = crowded and len(above[-1].cells) == len(row.cells)
        return not crowded or _most([any(map(is_number, other.cells)) for other in below])

    def _typical_row(self) -> Row:
        rows = [row for row in self.rows if len(row.cells) > 1]
        if not rows:
            first = self.rows[0]
            problem = f"expected a source and a target, but found {quoted(first.text)}"
            raise self.file.error(problem, first.line)
        numeric = [row for row in rows if _starts_with_numbers(row.cells)]
        rows = numeric if 3 * len(numeric) >= len(rows) else rows
        widths = Counter(len(row.cells) for row in rows)
        if self.header:
            widths[len(self.header.cells)] *= 2
        width = widths.most_common(1)[0][0]
        return next(row for row in rows if len(row.cells) == width)

    def _skip_titles_and_header(self) -> None:
        """Skip the lines at the top that cannot be edges, however badly typed."""
        even = [row for row in self.rows if len(row.cells) == self.width]
        numeric = [
            column
            for column in range(self.width)
            if _most([is_number(row.cells[column]) for row in even[1:] or even])
        ]
        numeric_ids = numeric[:2] == [0, 1]
        while len(self.rows) > 1:
            row, below = self.rows[:2]
            if len(row.cells) == self.width and _filled(row.cells) > 1:
                break
            if _filled(row.cells) > 1 and row.text[0] == below.text[0] == '"':
                return  # R's header, which has no name for the column of row names.
            set_apart = _filled(row.cells) == 1 or below.line > row.line + 1
            if is_number(row.cells[0]) or not (numeric_ids or set_apart or self.options.header):
                return
            self.rows = self.rows[1:]
        first = self.rows[0]
        if self.options.header:
            self.header = first
        elif numeric and not any(map(is_number, first.cells)):
            if numeric[0] < 2 or any(headers.is_weight(name) for name in first.cells[2:]):
                self.header = first
            elif any(first.cells[column] for column in numeric):
                raise unclear_header(self.file, first.line)
        elif not numeric and headers.is_beyond_doubt(first.cells):  # Yet its names recur as ids.
            raise unclear_header(self.file, first.line)
        if self.header:
            self.rows = self.rows[1:]
        if not self.rows:
            raise self.file.error("the file holds no edges")

    def _fit_header(self, header: Row) -> None:
        if len(header.cells) != self.width and "\t" in header.text:
            header.cells[:] = split(header.text, "\t")
        named = _filled(header.cells)
        if not _filled(self.typical.cells) <= len(header.cells) or named > self.width:
            problem = f"line {header.line} names {named} columns, but this line has {self.width}"
            raise self.file.error(f"{problem}: {quoted(self.typical.text)}", self.typical.line)
        header.cells[:] = (header.cells + [""] * self.width)[: self.width]

    def _chosen(self, column: str | int, names: list[str] | None) -> int:
        if isinstance(column, int):
            if 1 <= column <= self.width:
                return column - 1
            raise self.file.error(f"there is no column {column}: they are 1 to {self.width}")
        folded = [name.casefold() for name in names or ()]
        if folded.count(column.casefold()) == 1:
            return folded.index(column.casefold())
        known = f"the names are {_listed(names)}" if names else "the file has no header row"
        raise self.file.error(f"no single column is called {quoted(column)}: {known}")

    def _ends(self, names: list[str]) -> Sequence[int]:
        if self.width == 2:
            return headers.ends(names) or (0, 1)
        left = [
            column
            for column, name in enumerate(names)
            if not (headers.is_weight(name) or headers.is_row_number(name))
        ]
        if ends := headers.ends(names) or (
            left[:2] if len(left) == 2 or left[:2] == [0, 1] else ()
        ):
            return ends
        raise self._unclear(f"cannot tell which of {_listed(names)} are an edge's ends")

    def _named_weight(self, names: list[str], others: list[int]) -> list[int]:
        called_so = [column for column in others if "weight" in headers.words(names[column])]
        weights = called_so or [column for column in others if headers.is_weight(names[column])]
        if len(weights) == 1:
            return weights
        doubtful = weights or [
            column
            for column in others
            if not headers.is_never_weight(names[column])
            and _most([is_number(row.cells[column]) for row in self.even_rows])
        ]
        if doubtful:
            listed = " or ".join(quoted(names[column]) for column in doubtful)
            raise self._unclear(f"cannot tell whether {listed} is the weight")
        return []

    def _third_column(self, others: list[int]) -> list[int]:
        filled = [column for column in others if any(row.cells[column] for row in self.even_rows)]
        if filled not in ([], [2]):
            raise self._unclear(f"{self.width} columns have no names, so the weight could be any")
        if filled and lookalikes.are_times([row.cells[2] for row in self.even_rows]):
            raise self._unclear("cannot tell whether the third column holds weights or times")
        return filled

    def _unclear(self, problem: str) -> FormatError:
        return self.file.error(f"{problem}; {CHOOSE_COLUMNS}", (self.header or self.typical).line)


def unclear_header(file: TextFile, line: int) -> FormatError:
    problem = "cannot tell whether this is an edge or a header row; set the `header` option"
    return file.error(problem, line)


def _filled(cells: Sequence[str]) -> int:
    """How many cells there are without the empty ones at the end."""
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:10]))
