"""Keys and their states, as every command writes them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any

from herds_cli.ctl.terminal import coloured, columns, size
from herds_proto.notation import printable, spell

if TYPE_CHECKING:
    from herds.inspection import Entry


def name(entry: Entry) -> str:
    part = f" ({entry.part})" if entry.part else ""
    return f"{spell(entry.key)}{part} on PE {entry.pe}"


def as_line(entry: Entry) -> str:
    return f"{name(entry)}  {coloured(entry.state)}  {printable(entry.kernel)}".rstrip()


def as_table(entries: Iterable[Entry], *, headings: bool = True) -> str:
    rows = [
        (
            spell(e.key),
            e.pe,
            e.state,
            size(e.nbytes) if e.state == "stored" else "-",
            e.kernel or "-",
        )
        for e in entries
    ]
    return columns([("KEY", "PE", "STATE", "SIZE", "KERNEL")] * headings + rows, states=[2])


def as_json(entry: Entry) -> dict[str, Any]:
    return {
        "key": spell(entry.key),
        "pe": entry.pe,
        "count": entry.count,
        "state": entry.state,
        "kernel": entry.kernel,
        "nbytes": entry.nbytes,
    } | ({"part": entry.part} if entry.part else {})


def ranks_of(pes: Iterable[int]) -> str:
    """Ascending numbers, as in `0-3, 7`."""
    runs = [[pe for _, pe in run] for _, run in groupby(enumerate(pes), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def not_defined(entry: Entry, elsewhere: tuple[int, ...]) -> str:
    text = f"{name(entry)} {'is not' if entry.count == 1 else 'are not all'} defined."
    return f"{text} The same key is on PE {ranks_of(elsewhere)}." if elsewhere else text
