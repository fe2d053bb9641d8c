"""`herdsctl logs`: the nodes' own logs and their users' output, merged by time."""

from __future__ import annotations

import contextlib
import heapq
import logging
import sys
import time
from datetime import datetime
from typing import TYPE_CHECKING

import click
import msgspec

from herds_cli.ctl.options import connect_to_look, ranks_argument, reading, wants_json
from herds_cli.ctl.terminal import echo_json, exit_if_partial, missing_note
from herds_proto.errors import HerdsError
from herds_proto.keys import check_pe
from herds_proto.monitoring import Line, LogPage, ReadLog

if TYPE_CHECKING:
    from herds import Cluster

_FOLLOW_INTERVAL_S = 0.2
_ALL = sys.maxsize


@click.command()
@ranks_argument
@click.option("--follow", "-f", is_flag=True, help="Go on showing new lines, until Ctrl-C.")
@click.option(
    "--tail",
    "-n",
    type=click.IntRange(0, _ALL, clamp=True),
    metavar="N",
    help="Begin with only the last N lines of each rank.",
)
@reading
def logs(ranks: tuple[int, ...], follow: bool, tail: int | None) -> None:
    """Show what the nodes, and the code that they ran, have lately logged and printed.

    With --json, each line is one JSON object.

    \b
    Examples:
      herdsctl logs -f
      herdsctl logs 0 3 --tail 20
    """
    with connect_to_look() as cluster:
        chosen = [check_pe(rank, cluster.npes) for rank in ranks] or range(cluster.npes)
        places = dict.fromkeys(chosen, ReadLog(_ALL if tail is None else tail))
        missing = _show_new(cluster, places)
        if not follow:
            exit_if_partial(missing)
            return
        named: set[int] = set()
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                for rank in sorted(missing.keys() - named):
                    click.echo(missing_note(rank, missing[rank]), err=True)
                named = set(missing)
                time.sleep(_FOLLOW_INTERVAL_S)
                missing = _show_new(cluster, places)


def _show_new(cluster: Cluster, places: dict[int, ReadLog]) -> dict[int, HerdsError]:
    """Show the lines after each rank's place, and move it on. Returns who is missing."""
    from herds.session.monitoring import ask

    pages, missing = ask(cluster._session, places, LogPage)
    for rank, page in pages.items():
        if page.skipped and places[rank].limit == _ALL:
            click.echo(f"Rank {rank} no longer has {page.skipped:,} earlier lines.", err=True)
        places[rank] = ReadLog(_ALL, page.epoch, page.end)
    for line in heapq.merge(*(page.lines for page in pages.values()), key=lambda line: line.time):
        if wants_json():
            echo_json(msgspec.structs.asdict(line))
        else:
            click.echo(_format(line))
    return missing


def _format(line: Line) -> str:
    when = datetime.fromtimestamp(line.time).isoformat(" ", "milliseconds")
    kind = logging.getLevelName(line.level) if line.level else line.source
    whose = "node" if line.source == "node" else line.origin
    head = " ".join(filter(None, [when, f"[PE {line.pe}]", whose, kind]))
    return "\n".join(f"{head}: {text}" for text in line.text.split("\n"))
