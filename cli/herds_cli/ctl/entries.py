"""Keys and their states, as every command writes them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from herds_cli.ctl.terminal import coloured, columns, printable, size
from herds_proto.notation import spell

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
