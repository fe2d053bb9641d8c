"""How each rank is, and restarting or stopping them."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import msgspec

from herds.calls import Context
from herds.inspection.inquiry import Entry, Inquiry, entry_of, page_of
from herds_proto import ops
from herds_proto.errors import HerdsError, Timeout
from herds_proto.keys import check_pe
from herds_proto.link.stream import RECOVERING
from herds_proto.reports import NodeFacts, NodeStatus

_RESTART_CHECK_S = 0.05


@dataclass(frozen=True)
class Rank:
    """Unless it is up, there is only a `reason`."""

    rank: int
    state: Literal["up", "starting", "down"]
    reason: str = ""
    status: NodeStatus | None = None
    facts: NodeFacts | None = None
    running: Entry | None = None  # The key whose kernel it has in hand.
    queued: int = 0  # Kernels that wait their turn behind that.

    @property
    def trouble(self) -> str:
        """Why it cannot serve or keep its keys safe; empty if it is healthy."""
        if self.status and self.status.second_copy not in ("current", "none"):
            return f"its second copy is {self.status.second_copy}"
        return self.reason


def status(cluster: Context, ranks: Iterable[int] | None = None) -> list[Rank]:
    """These ranks, or all."""
    asked = range(cluster.npes) if ranks is None else [check_pe(r, cluster.npes) for r in ranks]
    inquiry = Inquiry(cluster)
    statuses = inquiry.ask_all(asked, ops.Status)
    facts = inquiry.ask_all(asked, ops.Identify)
    pages = inquiry.ask_all(asked, ops.Describe, [], "none")

    def up(rank: int) -> Rank:
        page = page_of(pages[rank])
        return Rank(
            rank,
            "up",
            status=msgspec.convert(statuses[rank][0], NodeStatus),
            facts=msgspec.convert(facts[rank][0], NodeFacts),
            running=entry_of(page.running) if page.running else None,
            queued=page.queued - bool(page.running),
        )

    return [up(rank) if rank in pages else _away(rank, inquiry.missing[rank]) for rank in asked]


def restart(cluster: Context, rank: int, *, timeout: float = 60) -> Rank:
    """Have a node start afresh from its journal, and wait until it is healthy again."""
    deadline = time.monotonic() + timeout
    (before,) = status(cluster, [rank])
    if before.status is None:
        raise HerdsError(f"rank {rank} cannot be told to restart: {before.reason}")
    neighbours = [(rank - 1) % cluster.npes, rank]  # It holds the second copy of the one before.
    while True:
        # A node in a later epoch ignores this, so it is safe to repeat until one answers.
        Inquiry(cluster).ask_all([rank], ops.Restart, before.status.epoch)
        previous, now = status(cluster, neighbours)
        ailing = previous if previous.state == "up" and not now.trouble else now
        if now.status and now.status.epoch > before.status.epoch and not ailing.trouble:
            return now
        if time.monotonic() > deadline:
            raise Timeout(
                f"{timeout:g} s after the restart, rank {ailing.rank} is not healthy: "
                f"{ailing.trouble or 'it has yet to stop'}"
            )
        time.sleep(_RESTART_CHECK_S)


def stop(cluster: Context) -> None:
    """Tell every node to end, without waiting for it to. Their data stays."""
    Inquiry(cluster).ask_all(range(cluster.npes), ops.Stop)


def _away(rank: int, error: HerdsError) -> Rank:
    return Rank(rank, "starting" if RECOVERING in str(error) else "down", str(error))
