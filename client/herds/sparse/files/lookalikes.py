"""Text that would pass for an edge list and make the wrong graph."""

from __future__ import annotations

import re
from collections.abc import Sequence

_FORMATS = {
    r"[\[{(][^\]})]*[,:]|[\[{]$": "JSON or a list in brackets",
    r"<[!?]|<html": "HTML or XML",
    r"version https://git-lfs": "a Git LFS pointer",
    r"\S+\s+(->|--)\s|(di)?graph\s.*\{": "a graph drawn with arrows",
    r"\d+:\s": "an adjacency list",
}
_KONECT = re.compile(r"%\s*(sym|asym|bip)\s+[a-z]+\s*")
_UNIX_TIME = re.compile(r"([6-9]|1\d|2[01])\d{8}(\d{3}){0,3}(\.\d+)?")  # 1989 to 2039, s to ns.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})*|0")


def other_format(first_line: str) -> str | None:
    line = first_line.strip()
    return next((name for start, name in _FORMATS.items() if re.match(start, line)), None)


def konect_kind(first_comment: str) -> str | None:
    """KONECT starts a file with its kind. In a "bip" one, each side counts its vertices from 1."""
    found = _KONECT.fullmatch(first_comment)
    return found[1] if found else None


def are_column_numbers(cells: Sequence[str]) -> bool:
    """pandas' header for columns without names, perhaps after a blank for its index."""
    numbers = list(cells if cells[0] else cells[1:])
    return len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))


def are_times(cells: Sequence[str]) -> bool:
    return all(map(_UNIX_TIME.fullmatch, cells))


def have_thousands_points(cells: Sequence[str]) -> bool:
    """As in 980 and 1.250: whoever writes 980 without decimals would write 1.25."""
    return (
        all(map(_GROUPED.fullmatch, cells))
        and any("." not in cell for cell in cells)
        and any("." in cell and cell.endswith("0") for cell in cells)
    )
