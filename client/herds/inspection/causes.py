"""Why a key has no value yet, down to the root causes."""

from __future__ import annotations

import graphlib
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast, get_args

from herds.calls import Context
from herds.inspection.inquiry import Entry, Inquiry, entry_of
from herds.inspection.walk import KEYS_MAX, Walk
from herds.locating import KeyLike
from herds_proto.errors import HerdsError
from herds_proto.keys import Address, KeyRange, owner
from herds_proto.reports import Row

Kind: TypeAlias = Literal["cycle", "failed", "undefined", "unreachable", "running", "scheduled"]

_KINDS = get_args(Kind)  # The gravest first.
_CAUSES_MAX = 10
_PATH_END_STEPS = 4


@dataclass(frozen=True)
class Cause:
    kind: Kind
    path: list[Entry | int]  # From the key to the culprit. A number stands for so many steps.
    similar: int  # How many more there are of this kind and kernel on its PE.
    error: str = ""  # "failed": what the kernel raised.
    elsewhere: tuple[int, ...] = ()  # "undefined": the PEs that do have such a key.
    behind: Entry | None = None  # "scheduled": what its PE is running.

    @property
    def culprit(self) -> Entry:
        return cast(Entry, self.path[-1])


@dataclass(frozen=True)
class Explanation:
    """Without causes, the key is stored, or nobody has asked for it, or its inputs are arriving."""

    subject: Entry  # Of a range, the first block that is not stored.
    causes: list[Cause]
    more_causes: int
    unfinished: int  # The keys and blocks met on the way that have no value.
    is_complete: bool  # False if the walk stopped at its limit.
    missing: dict[int, HerdsError]


def why(
    cluster: Context, key: KeyLike | KeyRange, *, pe: int | None = None, limit: int = KEYS_MAX
) -> Explanation:
    """What `key` waits for, or would, and what has failed. It looks at up to `limit` keys."""
    inquiry = Inquiry(cluster)
    walk = Walk(inquiry, inquiry.addresses([key], pe), "unfinished", final=_KINDS, limit=limit)
    rows = [row for row in walk.rows.values() if row.state != "stored"]
    alike: dict[tuple[int, int, str], list[Row]] = {}
    for row in rows:
        if row.state in _KINDS and not row.is_view:
            likeness = _KINDS.index(row.state), owner(row.address), row.kernel
            alike.setdefault(likeness, []).append(row)
    causes = [Cause("cycle", _shortened(walk, cycle), 0)] if (cycle := _cycle(walk)) else []
    causes += (_cause(inquiry, walk, alike[group]) for group in sorted(alike)[:_CAUSES_MAX])
    roots = [walk.rows[address] for address in walk.roots]
    return Explanation(
        entry_of(next((root for root in roots if root.state != "stored"), roots[0])),
        causes,
        max(len(alike) - _CAUSES_MAX, 0),
        sum(not row.is_view for row in rows),
        walk.is_complete,
        inquiry.missing,
    )


def _cause(inquiry: Inquiry, walk: Walk, alike: list[Row]) -> Cause:
    address, state = alike[0].address, alike[0].state
    running = inquiry.pages[owner(address)].running if state == "scheduled" else None
    return Cause(
        cast(Kind, state),
        _shortened(walk, walk.path_to(address)),
        len(alike) - 1,
        error=inquiry.error(address) if state == "failed" else "",
        elsewhere=inquiry.elsewhere(address) if state == "undefined" else (),
        behind=entry_of(running) if running else None,
    )


def _cycle(walk: Walk) -> list[Address]:
    """A path from a root that ends on a key it has passed already; empty if there is none."""
    if walk.is_tree:
        return []
    edges = {a: row.inputs for a, row in walk.rows.items() if row.state in ("lazy", "waiting")}
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as found:
        loop: list[Address] = found.args[1][:0:-1]  # Each needs the next, and the last the first.
        entrance = next(filter(set(loop).__contains__, walk.rows))
        turn = loop.index(entrance)
        return walk.path_to(entrance) + loop[turn + 1 :] + loop[: turn + 1]
    return []


def _shortened(walk: Walk, path: list[Address]) -> list[Entry | int]:
    rows = [row for row in map(walk.rows.__getitem__, path) if not row.is_view]
    skipped = len(rows) - 2 * _PATH_END_STEPS
    if skipped < 2:
        return list(map(entry_of, rows))
    first, last = rows[:_PATH_END_STEPS], rows[-_PATH_END_STEPS:]
    return [*map(entry_of, first), skipped, *map(entry_of, last)]
