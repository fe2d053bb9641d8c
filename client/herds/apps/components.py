"""Weakly connected components, in a number of rounds that is logarithmic whatever the diameter.

Each PE first replaces its edges by a forest that connects the same vertices. Then, until no edge
joins two trees, each root hooks under its least neighbour and the trees are flattened.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from herds.apps.graphs import check_square
from herds.sparse import spmd
from herds.sparse.matrix import Matrix
from herds.sparse.routing import Halo, lookup
from herds.sparse.rows import Array, Indices

if TYPE_CHECKING:
    from herds.program.context import ProgramContext


def components(graph: Matrix) -> NDArray[np.int64]:
    """For each vertex, the first row in its component; `graph.labels[result]` gives their ids."""
    return spmd.call_dealt(check_square(graph).caller, _components, graph)


def _components(ctx: ProgramContext, graph: Matrix) -> Array:
    n, rows = graph.shape[0], graph.local_rows()
    parents = spmd.own_array(ctx, n).astype(np.uint32)
    ends = np.concatenate([rows.entry_rows(ctx.pe, ctx.npes), rows.columns])
    del rows
    while True:
        children, roots = _forest(ends, n)
        if not ctx.allreduce(len(children)):
            return parents.astype(np.int64)
        slots, offers = ctx.exchange(children % ctx.npes, children // ctx.npes, roots)
        np.minimum.at(parents, slots, offers)
        parents = _flattened(ctx, parents, n)
        ends = lookup(ctx, parents, np.concatenate([children, roots]), n)


def _forest(ends: Indices, n: int) -> tuple[Indices, Indices]:
    """Edges to the least vertex that these edges, all tails and then all heads, lead to."""
    from herds.apps import graph_loops as loops

    halo = Halo.of(ends, n)
    everyone = np.arange(len(halo.vertices), dtype=np.uint32)
    least = everyone.copy()
    tails, heads = np.split(halo.places, 2)
    loops.unite(tails, heads, least)
    children = np.flatnonzero(least != everyone)
    return halo.vertices[children], halo.vertices[least[children]]


def _flattened(ctx: ProgramContext, parents: Indices, n: int) -> Indices:
    while True:
        grandparents = lookup(ctx, parents, parents, n)
        if not ctx.allreduce(np.count_nonzero(grandparents != parents)):
            return parents
        parents = grandparents
