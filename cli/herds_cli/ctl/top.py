"""`herdsctl top`: each rank's rates, from the difference between two samples."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from herds_cli.ctl.options import connect_to_look, reading, wants_json
from herds_cli.ctl.terminal import (
    columns,
    echo_json,
    exit_if_partial,
    missing_note,
    size,
)
from herds_proto.errors import HerdsError, NodeLost
from herds_proto.monitoring import Sample, TakeSample

if TYPE_CHECKING:
    from herds import Cluster

_Row = dict[str, Any]
_Missing = dict[int, HerdsError]


@click.command()
@click.option(
    "--interval",
    "-n",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="Time between samples.",
)
@click.option("--once", is_flag=True, help="Show one sample, as with --json or off a terminal.")
@reading
def top(interval: float, once: bool) -> None:
    """Watch each rank's work and traffic, until Ctrl-C.

    BATCH is the mean number of definitions in a batch, and BLOCKED the share of the time that
    programs waited for credit. Retries and mismatches are totals; a mismatch counts against the
    rank that ran the outvoted replica.

    \b
    Examples:
      herdsctl top
      herdsctl top --interval 10 --json
    """
    with connect_to_look() as cluster:
        screens = _screens(cluster, interval)
        if sys.stdout.isatty() and not (once or wants_json()):
            _watch(screens)
            return
        rows, missing = next(screens)
    if wants_json():
        echo_json({"ranks": rows, "missing": sorted(missing)})
    else:
        click.echo(_table(rows))
    exit_if_partial(missing)


def _watch(screens: Iterator[tuple[list[_Row], _Missing]]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(Text(_table([])), auto_refresh=False) as live:
        live.refresh()
        try:
            for rows, missing in screens:
                notes = [missing_note(pe, e) for pe, e in missing.items()]
                live.update(Text("\n".join([_table(rows), *notes]), no_wrap=True), refresh=True)
        except KeyboardInterrupt:
            pass


def _screens(cluster: Cluster, interval: float) -> Iterator[tuple[list[_Row], _Missing]]:
    from herds.session.monitoring import ask

    before, _ = ask(cluster._session, TakeSample(), Sample)
    while True:
        time.sleep(interval)
        after, missing = ask(cluster._session, TakeSample(), Sample)
        mismatches = sum((Counter(sample.mismatches) for sample in after.values()), Counter[int]())
        rows = []
        for rank, sample in after.items():
            if rank in before and before[rank].epoch == sample.epoch:
                rows.append(_row(rank, before[rank], sample, mismatches))
            else:
                missing[rank] = NodeLost(f"PE {rank} has answered only one of two samples")
        yield rows, missing
        before = after


def _row(rank: int, before: Sample, after: Sample, mismatches: Mapping[int, int]) -> _Row:
    def rate(counter: str) -> float:
        growth: float = getattr(after, counter) - getattr(before, counter)
        return max(growth, 0) / (after.uptime_s - before.uptime_s)

    return {
        "rank": rank,
        "transforms_per_s": round(rate("kernels_run"), 1),
        "busy": round(min(rate("busy_s"), 1.0), 3),
        "queued": after.queued,
        "waiting": after.waiting,
        "received_bytes_per_s": round(rate("received_bytes")),
        "sent_bytes_per_s": round(rate("sent_bytes")),
        "batch_size": round(rate("definitions") / (rate("batches") or 1), 1),
        "blocked_on_credit": round(min(rate("credit_wait_s"), 1.0), 3),
        "retries": after.retries,
        "mismatches": mismatches[rank],
        "keys": after.keys,
        "memory_bytes": after.memory_bytes,
    }


def _table(rows: list[_Row]) -> str:
    count, share = "{:,.0f}".format, "{:.0%}".format
    layout: dict[str, tuple[str, Any]] = {
        "RANK": ("rank", str),
        "TRANSFORMS/S": ("transforms_per_s", count),
        "BUSY": ("busy", share),
        "QUEUED": ("queued", count),
        "IN/S": ("received_bytes_per_s", size),
        "OUT/S": ("sent_bytes_per_s", size),
        "BATCH": ("batch_size", count),
        "BLOCKED": ("blocked_on_credit", share),
        "RETRIES": ("retries", count),
        "MISMATCHES": ("mismatches", count),
    }
    cells = [[show(row[field]) for field, show in layout.values()] for row in rows]
    return columns([list(layout), *cells])
