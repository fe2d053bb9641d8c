"""Answers questions about a shard and its graph. Nothing here evaluates or loads a value."""

from __future__ import annotations

import bisect
from itertools import islice
from typing import Any

from herds_proto import ops
from herds_proto.keys import Address, Field
from herds_proto.reports import KeyInfo, State
from herds_server.core.connection import Connection
from herds_server.core.graph import Graph
from herds_server.core.shard import Shard

_LISTING_PAGE = 16384
_CHEAP_SURVEY_ROWS = 1000
_INPUTS_SHOWN_MAX = 100_000
_CROSSINGS_MIN = 8
_RECIPES_PER_CROSSING = 64  # Listing so many takes about half as long as one message.
_LOOKAHEAD_RECIPES_MAX = 1 << 16
_LOOKAHEAD_INPUTS_MAX = 64


class Inspection:
    def __init__(self, shard: Shard, graph: Graph) -> None:
        self._shard, self._graph = shard, graph
        self._listing: tuple[Field | None, list[Address]] | None = None
        self._surveyed_progress = self._looked_at_crossings = 0

    def list_keys(self, namespace: Field | None, after: Address) -> list[Address]:
        # The sorted list is only a cache, so a listing goes on after a restart.
        if not after or self._listing is None or self._listing[0] != namespace:
            self._listing = (namespace, sorted(self._shard.catalog.members(namespace)))
        addresses = self._listing[1]
        first = bisect.bisect_right(addresses, after)
        if first == len(addresses):
            self._listing = None
        return addresses[first : first + _LISTING_PAGE]

    def inspect(self, address: Address) -> KeyInfo:
        shard = self._shard
        if not shard.defines(address):
            view = shard.view(address)
            if view is None:
                return KeyInfo("undefined")
            address = next((s for s in view.inputs if s not in shard.values), view.inputs[0])
        recipe, fault = shard.recipes.of(address), shard.failures.get(address)
        state = state_of(shard, self._graph, address)
        if recipe and recipe.code == ops.Builtin.PICK and recipe.inputs[0] in shard.recipes:
            # One of several outputs: the kernel, and its failure, are the hidden joint key's.
            joint = recipe.inputs[0]
            recipe, fault = shard.recipes.of(joint), fault or shard.failures.get(joint)
            state = "failed" if fault else state
        return KeyInfo(
            state,
            kernel=shard.codes[int(recipe.code)].name if recipe else "",
            inputs=recipe.inputs[:_INPUTS_SHOWN_MAX] if recipe else (),
            nbytes=nbytes(shard.values[address]) if address in shard.values else 0,
            error=fault.message if fault else "",
        )

    def unfinished(self, addresses: list[Address] | None) -> list[Address]:
        """Those of these keys, or of all, that are needed and not yet there."""
        shard, graph = self._shard, self._graph
        if addresses is None:
            return [*graph.queued, *graph.blocked, *graph.undefined]
        found: dict[Address, None] = {}
        for address in addresses:
            found[address] = None
            # The work may be on the blocks that hold it, or on the kernel of several outputs.
            if (recipe := shard.recipes.of(address)) and recipe.code == ops.Builtin.PICK:
                found[recipe.inputs[0]] = None
            elif not recipe and (view := shard.view(address)):
                found |= dict.fromkeys(view.inputs)
        return [a for a in found if a in graph.queued or a in graph.blocked or a in graph.undefined]

    def look_ahead(self, count: int) -> list[list[Any]]:
        shard, graph = self._shard, self._graph
        count = count or self._worthwhile_recipes()
        return [
            [address, [source for source in recipe.inputs if source not in shard.values]]
            for address, recipe in islice(reversed(shard.recipes.items()), count)
            if type(recipe) is ops.Transform
            and len(recipe.inputs) <= _LOOKAHEAD_INPUTS_MAX
            and address not in shard.forwards
            and state_of(shard, graph, address) in ("lazy", "waiting")
        ]

    def _worthwhile_recipes(self) -> int:
        """None, unless a demand is still on its way down, and has met few keys at each crossing."""
        crossings, before = self._graph.crossings, self._looked_at_crossings
        self._looked_at_crossings = crossings
        count = min(crossings * _RECIPES_PER_CROSSING, _LOOKAHEAD_RECIPES_MAX)
        is_descending = crossings != before and crossings >= _CROSSINGS_MIN
        return count if is_descending and 0 < 2 * len(self._graph.blocked) < count else 0

    def survey(self, connection: Connection, survey: ops.Survey) -> list[list[Any]]:
        graph = self._graph
        moving, self._surveyed_progress = graph.progress != self._surveyed_progress, graph.progress
        demands = [connection.demands[call] for call in survey.calls if call in connection.demands]
        size = len(graph.blocked) + len(graph.undefined)
        if not size:
            return []
        size += sum(len(demand.pending) for demand in demands)
        if moving and size > _CHEAP_SURVEY_ROWS and not survey.thorough:
            return []
        return [
            *([b"", sorted(demand.pending)] for demand in demands),
            *([address, graph.waits_of(address)] for address in graph.blocked),
            *([address, None] for address in graph.undefined),
        ]


def state_of(shard: Shard, graph: Graph, address: Address) -> State:
    """The state of a key that is defined."""
    if address in shard.values:
        return "stored"
    if address in shard.failures:
        return "failed"
    if address in graph.queued or address in shard.spawning:
        return "scheduled"
    return "waiting" if address in graph.blocked else "lazy"


def nbytes(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(nbytes, value))
    return len(value) if isinstance(value, str | bytes) else int(getattr(value, "nbytes", 8))
