"""What a parser makes of a file: a stream of entries, and what is known of them as a whole."""

from __future__ import annotations

import codecs
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLANKS = " "  # As a separator: any run of spaces and tabs.
SEPARATORS = ("\t", ";", ",", "|", BLANKS)  # Ids are less likely to contain the earlier ones.


@dataclass
class Options:
    """The keyword arguments of `sparse.read`."""

    directed: bool
    weighted: bool
    duplicates: str | None
    columns: Sequence[str | int] | None
    header: bool | None
    ids: str | None
    separator: str | None
    encoding: str

    def __post_init__(self) -> None:
        for name, allowed in {
            "directed": (True, False),
            "weighted": (True, False),
            "duplicates": (None, "sum", "min"),
            "header": (None, True, False),
            "ids": (None, "integer", "text"),
            "separator": (None, *SEPARATORS),
        }.items():
            if (value := getattr(self, name)) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {value!r:.80}")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"there is no encoding called {self.encoding!r:.80}") from None
        if self.columns is not None:
            if isinstance(self.columns, str) or len(self.columns) not in (2, 3):
                raise ValueError(
                    "columns must list the source, the target and any weight, "
                    f"not {self.columns!r:.80}"
                )
            self.columns = [c if isinstance(c, str) else operator.index(c) for c in self.columns]


class Entries(NamedTuple):
    rows: NDArray[Any]
    cols: NDArray[Any]
    values: NDArray[Any] | None = None
    names: Any = None  # An Arrow array of text ids, which `rows` and `cols` then index.


@dataclass
class Contents:
    entries: Iterator[Entries]
    shape: tuple[int, int] | None  # None for an edge list, whose ids have yet to be numbered.
    field: str  # "pattern", "integer", "real" or "complex"
    symmetry: str = "general"
    text_ids: bool = False


class Signs:
    """Integers come as int64 or uint64, chunk by chunk. One of the two must hold them all."""

    def __init__(self) -> None:
        self._negative = self._huge = False

    def clashes(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """Marks for the values that no type can hold together with those seen so far."""
        if values.dtype == np.uint64:
            self._huge = True
            return (values >= 1 << 63) & self._negative
        negative = values < 0
        self._negative |= bool(negative.any())
        return negative & self._huge


def joined(pieces: Sequence[NDArray[Any]], dtype: str) -> NDArray[Any]:
    """No pieces or many, of any types, whose values are known to fit `dtype`."""
    return np.concatenate([np.empty(0, dtype), *pieces], dtype=dtype, casting="unsafe")
