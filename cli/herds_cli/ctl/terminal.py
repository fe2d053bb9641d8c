"""Users' text on a terminal, where it must not act as a control sequence."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

import click

from herds_proto.errors import HerdsError
from herds_proto.notation import printable

EXIT_PARTIAL = 3  # Some ranks did not answer, and the rest are shown.

_COLOURS = {
    **dict.fromkeys(("up", "stored", "current"), "green"),
    **dict.fromkeys(("waiting", "scheduled", "starting", "catching up"), "yellow"),
    **dict.fromkeys(("down", "failed", "undefined", "unreachable", "full", "cycle"), "red"),
    "running": "cyan",
}


def coloured(state: str) -> str:
    """One of our own words for a state. `click.echo` drops the colour where it is no terminal."""
    colour = _COLOURS.get(state.strip())
    return click.style(state, fg=colour) if colour else state


def lines(text: str) -> str:
    """`printable`, but for the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def columns(rows: Iterable[Sequence[object]], *, states: Sequence[int] = ()) -> str:
    """Rows as aligned lines. The columns at the positions `states` are coloured."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    padded = [[*map(str.ljust, row[:-1], widths), *row[-1:]] for row in cells]
    for row in padded:
        for position in states:
            row[position] = coloured(row[position])
    return "\n".join("  ".join(row).rstrip() for row in padded)


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def json_text(data: object) -> str:
    """One line of ASCII: no terminal obeys any of it."""
    return json.dumps(data, allow_nan=False).replace("\x7f", r"\u007f")


def echo_json(data: object) -> None:
    click.echo(json_text(data))


def missing_note(rank: int, error: HerdsError) -> str:
    return f"Rank {rank} is missing: {printable(str(error))}"


def exit_if_partial(missing: Mapping[int, HerdsError]) -> None:
    """After showing what the other ranks said: name those that said nothing."""
    for rank, error in sorted(missing.items()):
        click.echo(missing_note(rank, error), err=True)
    if missing:
        raise click.exceptions.Exit(EXIT_PARTIAL)
