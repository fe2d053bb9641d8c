"""`herdsctl status` and `health`: how the ranks are."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import click
from msgspec import to_builtins

import herds
from herds_cli.ctl.entries import as_json
from herds_cli.ctl.options import (
    SECONDS,
    connect_to_look,
    peers_file,
    ranks_argument,
    reading,
    wants_json,
)
from herds_cli.ctl.terminal import EXIT_PARTIAL, columns, echo_json, size
from herds_proto.notation import printable, spell

if TYPE_CHECKING:
    from herds.inspection import Rank

_HEALTH_CHECK_S = 0.1
_HEADINGS = "RANK ADDRESS STATE HERDS PYTHON DEVICE UPTIME KEYS MEMORY JOURNAL COPY RUNNING"


@click.command()
@reading
def status() -> None:
    """Show every rank: up or down and why, and what it holds.

    KEYS counts a block of a range once. COPY is the state of the rank's second copy. The exit
    status is 3 if a rank is not up.

    \b
    Examples:
      herdsctl status
      herdsctl status --json | jq '.ranks[].keys'
    """
    from herds_proto.peers import Peers

    addresses = Peers.load(peers_file()).addresses
    with connect_to_look() as cluster:
        ranks = herds.inspection.status(cluster)
    away = [rank for rank in ranks if rank.state != "up"]
    if wants_json():
        shown = list(map(_json, ranks, addresses))
        echo_json({"ranks": shown, "missing": [rank.rank for rank in away]})
    else:
        click.echo(columns([_HEADINGS.split(), *map(_cells, ranks, addresses)], states=[2, 10]))
    for rank in away:
        click.echo(printable(f"Rank {rank.rank} is {rank.state}: {rank.reason}"), err=True)
    if away:
        raise click.exceptions.Exit(EXIT_PARTIAL)


@click.command()
@ranks_argument
@click.option("--wait", type=SECONDS, default=0, help="Give the ranks so long to become healthy.")
@reading
def health(ranks: tuple[int, ...], wait: float) -> None:
    """Succeed if every rank serves and its second copy is current.

    \b
    Examples:
      herdsctl health
      herdsctl health --wait 60 && python job.py
    """
    deadline = time.monotonic() + wait
    with connect_to_look() as cluster:
        while True:
            found = herds.inspection.status(cluster, ranks or None)
            ailing = sum(bool(rank.trouble) for rank in found)
            if not ailing or time.monotonic() >= deadline:
                break
            time.sleep(_HEALTH_CHECK_S)
    if wants_json():
        verdicts = [{"rank": r.rank, "healthy": not r.trouble, "reason": r.trouble} for r in found]
        echo_json({"healthy": not ailing, "ranks": verdicts})
    else:
        for rank in found:
            verdict = f"unhealthy: {rank.trouble}" if rank.trouble else "healthy"
            click.echo(printable(f"Rank {rank.rank} is {verdict}"))
    if ailing:
        raise click.ClickException(f"{ailing} of {len(found)} ranks are unhealthy")


def _cells(rank: Rank, address: str) -> list[object]:
    known: list[object] = [rank.rank, address, rank.state]
    if rank.status is None or rank.facts is None:
        return known + ["-"] * (len(_HEADINGS.split()) - len(known))
    running = spell(rank.running.key) if rank.running else "-"
    return [
        *known,
        rank.facts.release,
        rank.facts.python,
        rank.facts.device,
        _duration(rank.facts.uptime_s),
        f"{rank.status.keys:,}",
        f"{size(rank.facts.memory_bytes)} / {size(rank.facts.memory_limit_bytes)}",
        size(rank.status.journal_bytes),
        rank.status.second_copy,
        f"{running} and {rank.queued:,} queued" if rank.queued else running,
    ]


def _json(rank: Rank, address: str) -> dict[str, Any]:
    shown = {"rank": rank.rank, "address": address, "state": rank.state, "reason": rank.reason}
    if rank.status is None or rank.facts is None:
        return shown
    work = {"running": as_json(rank.running) if rank.running else None, "queued": rank.queued}
    return {**shown, **to_builtins(rank.status), **to_builtins(rank.facts), **work}


def _duration(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"
