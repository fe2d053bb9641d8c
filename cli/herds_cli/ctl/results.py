"""An app's result, as a short table for people, or whole as CSV or JSON."""

from __future__ import annotations

import codecs
import contextlib
import csv
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

import click

from herds_cli.ctl import terminal
from herds_cli.ctl.options import wants_json
from herds_proto.notation import printable

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SHOWN_ROWS = 20
_BATCH_ROWS = 1 << 16
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


@dataclass
class Result:
    facts: dict[str, Any]
    table: dict[str, NDArray[Any]] = field(default_factory=dict)  # Columns, by name.

    @property
    def height(self) -> int:
        return max(map(len, self.table.values()), default=0)

    def batches(self, limit: int | None) -> Iterator[list[tuple[Any, ...]]]:
        end = self.height if limit is None else min(limit, self.height)
        for start in range(0, end, _BATCH_ROWS):
            part = slice(start, min(start + _BATCH_ROWS, end))
            yield list(zip(*(column[part].tolist() for column in self.table.values()), strict=True))


def deliver(compute: Callable[[], Result], output: Path | None, top: int | None) -> None:
    """Open `output` first, so that a wrong path costs no run; then compute, and write or print."""
    if output is None:
        (_as_json if wants_json() else _as_text)(compute(), sys.stdout, top)
        return
    write = _as_json if wants_json() or output.suffix.lower() == ".json" else _as_csv
    with _text_file(output) as file:
        result = compute()
        write(result, file, top)
    (_as_json if wants_json() else _as_text)(Result(result.facts), sys.stdout, None)


@contextlib.contextmanager
def _text_file(path: Path) -> Iterator[TextIO]:
    from herds.sparse.files.saving import replacing

    with replacing(path) as file:
        yield cast(TextIO, codecs.getwriter("utf-8")(file))


def _as_text(result: Result, out: TextIO, top: int | None) -> None:
    click.echo(terminal.columns((f"{name}:", fact) for name, fact in result.facts.items()), out)
    rows = [row for batch in result.batches(_SHOWN_ROWS if top is None else top) for row in batch]
    if rows:
        rows = [tuple(f"{c:.10g}" if isinstance(c, float) else c for c in row) for row in rows]
        click.echo("\n" + terminal.columns([tuple(result.table), *rows]), out)
    if top is None and len(rows) < result.height:
        more = result.height - len(rows)
        click.echo(f"... and {more:,} more; see --top, --output and --json", out)


def _as_csv(result: Result, out: TextIO, top: int | None) -> None:
    from herds.sparse.files.saving import shield

    def inert(text: str) -> str:
        """Neither a formula for a spreadsheet, nor a command for a terminal that shows the file."""
        return shield(_CONTROL.sub(lambda control: printable(control[0]), text))

    # Spreadsheets also split at semicolons and tabs, so all text is quoted.
    writer = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    out.write(",".join(result.table or result.facts) + "\n")
    has_text = any(column.dtype.hasobject for column in result.table.values())
    for batch in result.batches(top) if result.table else [[tuple(result.facts.values())]]:
        if has_text:
            batch = [tuple(inert(c) if isinstance(c, str) else c for c in row) for row in batch]
        writer.writerows(batch)


def _as_json(result: Result, out: TextIO, top: int | None) -> None:
    """One object, written a batch at a time. JSON has no infinity, so that becomes null."""
    out.write(json.dumps(result.facts).removesuffix("}"))
    names = list(result.table)
    if names:
        out.write(f', "{names[0] if len(names) == 1 else "results"}": [')
        for position, batch in enumerate(result.batches(top)):
            rows = ([None if cell == math.inf else cell for cell in row] for row in batch)
            items = [dict(zip(names, row, strict=True)) if names[1:] else row[0] for row in rows]
            out.write(", " * bool(position) + json.dumps(items)[1:-1])
        out.write("]")
    out.write("}\n")
    out.flush()
