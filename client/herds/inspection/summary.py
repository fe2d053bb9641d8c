"""A key's dependency graph, with like keys gathered into boxes until it is small enough to read.

Keys of one state, kernel and namespace are a family. A small family shows each key, a large one a
box for each PE, and one whose keys read each other, as in a chain, a single box.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import starmap
from operator import attrgetter
from typing import TypeAlias, TypeVar

from herds.calls import Context
from herds.inspection.inquiry import Inquiry, entry_of
from herds.inspection.walk import KEYS_MAX, Walk
from herds.locating import KeyLike
from herds_proto.errors import HerdsError
from herds_proto.keys import Address, Field, KeyRange, owner, parse
from herds_proto.notation import spell_field
from herds_proto.reports import Row, RowState

T = TypeVar("T")
_Group: TypeAlias = list[Row]
_Views: TypeAlias = dict[Address, tuple[Address, ...]]  # The blocks that each key or span is in.

BOXES_MAX = 30

_SMALL_FAMILY_ROWS = 4


@dataclass(frozen=True)
class Box:
    key: str  # As `notation` spells it. A range may have gaps, and `*` stands for several texts.
    count: int  # Of keys.
    pes: tuple[int, ...]
    state: RowState
    kernel: str
    nbytes: int
    part: str  # As in `Entry`.
    inputs: tuple[int, ...]  # Positions in the graph's `boxes`, never its own.
    is_chain: bool  # Whether its keys read each other.
    error: str  # The first line of one of its failures.


@dataclass(frozen=True)
class Graph:
    boxes: list[Box]
    roots: list[int]  # The boxes that were asked about.
    is_complete: bool  # False if the walk stopped at its limit.
    missing: dict[int, HerdsError]


def graph(
    cluster: Context,
    key: KeyLike | KeyRange,
    *,
    pe: int | None = None,
    boxes: int = BOXES_MAX,
    limit: int = KEYS_MAX,
) -> Graph:
    """`key` and up to `limit` of its ancestors, in about so many `boxes` at most."""
    inquiry = Inquiry(cluster)
    walk = Walk(inquiry, inquiry.addresses([key], pe), "all", limit=limit)
    roots = set(walk.roots)
    views = {address: row.inputs for address, row in walk.rows.items() if row.is_view}
    rows = [row for row in walk.rows.values() if not row.is_view]
    groups = [[row] for row in rows] if len(rows) <= boxes else _gather(rows, roots, views, boxes)
    drawn = [
        _box(group, sorted(inputs - {position}), position in inputs, _failure(inquiry, group[0]))
        for position, (group, inputs) in enumerate(zip(groups, _links(groups, views), strict=True))
    ]
    tops = [position for position, group in enumerate(groups) if group[0].address in roots]
    return Graph(drawn, tops, walk.is_complete, inquiry.missing)


def _gather(rows: list[Row], roots: set[Address], views: _Views, budget: int) -> list[_Group]:
    families = _split(rows, lambda row: (row.address in roots, row.state))
    families = _refine(families, [_split(f, attrgetter("kernel")) for f in families], budget)
    families = _refine(families, [_split(f, _namespace) for f in families], budget)
    links = _links(families, views)

    def spread_out(position: int, family: _Group) -> list[_Group]:
        if len(family) <= _SMALL_FAMILY_ROWS:
            return [[row] for row in family]
        if _leads_back(position, links):  # Cut up by PE, a chain would look like a cycle.
            return [family]
        return _split(family, lambda row: owner(row.address))

    return _refine(families, list(starmap(spread_out, enumerate(families))), budget)


def _refine(groups: list[_Group], parts: list[list[_Group]], budget: int) -> list[_Group]:
    """Replace each group by its parts while the budget lasts, those with the fewest first."""
    for position in sorted(range(len(groups)), key=lambda position: len(parts[position])):
        budget -= len(parts[position]) - 1
        if budget < len(groups):
            parts[position] = [groups[position]]
    return [part for group in parts for part in group]


def _split(items: Iterable[T], trait: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[trait(item)].append(item)
    return list(groups.values())


def _namespace(row: Row) -> Hashable:
    place = parse(row.address)
    return place.namespace, bool(place.tag)


def _links(groups: list[_Group], views: _Views) -> list[set[int]]:
    """For each group, the positions of those that it reads."""
    position_of = {row.address: n for n, group in enumerate(groups) for row in group}
    links = []
    for group in groups:
        read = [address for row in group for address in row.inputs]
        read += [block for view in filter(views.__contains__, read) for block in views[view]]
        links.append({n for n in set(map(position_of.get, read)) if n is not None})
    return links


def _leads_back(start: int, links: list[set[int]]) -> bool:
    reached, fresh = set[int](), links[start]
    while fresh:
        reached |= fresh
        fresh = {source for position in fresh for source in links[position]} - reached
    return start in reached


def _failure(inquiry: Inquiry, row: Row) -> str:
    return inquiry.error(row.address).partition("\n")[0] if row.state == "failed" else ""


def _box(group: _Group, inputs: list[int], is_chain: bool, failure: str) -> Box:
    places = [parse(row.address) for row in group]
    spans = [place.indices for place in places if type(place.index) is tuple]
    indices = {place.index for place in places if not isinstance(place.index, tuple)}
    fields = (
        _hull({place.namespace for place in places}),
        _hull(indices, spans),
        _hull({place.version for place in places}),
    )
    kernels = {row.kernel for row in group}
    return Box(
        ",".join(fields),
        len(places) - len(spans) + sum(map(len, spans)),
        tuple(sorted({place.pe for place in places})),
        group[0].state,
        kernels.pop() if len(kernels) == 1 else "*",
        sum(row.nbytes for row in group),
        entry_of(group[0]).part,
        tuple(inputs),
        is_chain,
        failure,
    )


def _hull(fields: set[Field], spans: Iterable[range] = ()) -> str:
    """The shortest range that holds all of these."""
    fields = fields.union(*((*span[:2], *span[-1:]) for span in spans))
    if len(fields) == 1:
        return spell_field(*fields)
    numbers = [field for field in fields if isinstance(field, int)]
    if not numbers or len(numbers) < len(fields):
        return "*"
    low = min(numbers)
    return spell_field(range(low, max(numbers) + 1, math.gcd(*(n - low for n in numbers))))
