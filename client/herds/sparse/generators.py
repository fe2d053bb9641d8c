"""Random graphs, as adjacency matrices without loops.

The work is cut into blocks that each have a random stream of their own, so a seed gives the same
graph on any number of PEs. Weights are uniform in (0, 1], except where they are distances.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from herds.sparse import spmd, store
from herds.sparse.build import check_shape
from herds.sparse.matrix import Matrix, make
from herds.sparse.routing import collect
from herds.sparse.rows import Array, spans
from herds.sparse.spmd import Caller
from herds.sparse.store import Header, Name

if TYPE_CHECKING:
    from herds.program.context import ProgramContext

_Edges: TypeAlias = tuple[Array, Array, Array]  # Tails, heads and weights.

_BLOCK_ITEMS = 1 << 16
_SCALE_MAX = 31


def erdos_renyi(
    caller: Caller,
    name: Name,
    n: int,
    p: float,
    *,
    seed: int | None = None,
    directed: bool = True,
    weighted: bool = False,
) -> Matrix:
    """`n` vertices, with each possible edge present with probability `p`."""
    n, _ = check_shape((n, n))
    if not 0 <= p <= 1:
        raise ValueError(f"p is a probability, from 0 to 1, not {p}")
    return make(caller, name, _erdos_renyi, n, p, check_seed(seed), directed, weighted)


def geometric(
    caller: Caller,
    name: Name,
    n: int,
    radius: float,
    *,
    seed: int | None = None,
    weighted: bool = False,
) -> Matrix:
    """`n` random points in the unit square, joined both ways where closer than `radius`."""
    n, _ = check_shape((n, n))
    if not radius >= 0:
        raise ValueError(f"radius must be zero or more, not {radius}")
    return make(caller, name, _geometric, n, radius, check_seed(seed), weighted)


def rmat(
    caller: Caller,
    name: Name,
    scale: int,
    edges: int,
    *,
    quadrants: tuple[float, float, float, float] = (0.57, 0.19, 0.19, 0.05),
    seed: int | None = None,
    directed: bool = True,
    weighted: bool = False,
) -> Matrix:
    """A stochastic Kronecker graph on `2**scale` vertices, by default with Graph500's skew.

    Each of the `edges` picks a quadrant of the matrix `scale` times over; loops and repeats are
    dropped. The vertices are scrambled, or the hubs would share a PE.
    """
    if not 0 <= operator.index(scale) <= _SCALE_MAX:
        raise ValueError(f"scale must be from 0 to {_SCALE_MAX}, not {scale}")
    if operator.index(edges) < 0:
        raise ValueError(f"edges must not be negative, but is {edges}")
    if len(quadrants) != 4 or min(quadrants) < 0 or not math.isclose(sum(quadrants), 1):
        raise ValueError(f"quadrants must be four probabilities that sum to 1, not {quadrants}")
    options = quadrants, check_seed(seed), directed, weighted
    return make(caller, name, _rmat, int(scale), int(edges), *options)


def _erdos_renyi(
    ctx: ProgramContext,
    name: Name,
    n: int,
    p: float,
    seed: int | None,
    directed: bool,
    weighted: bool,
) -> Header:
    def edges() -> Iterator[_Edges]:
        block_rows = max(1, int(_BLOCK_ITEMS / max(p * n, 1)))
        for block, rng in _blocks(ctx, n, block_rows, seed):
            cells = len(block) * n
            chosen = rng.choice(cells, rng.binomial(cells, p), replace=False, shuffle=False)
            rows, columns = np.divmod(chosen, n)
            rows += block.start
            keep = slice(None) if directed else columns < rows
            yield rows[keep], columns[keep], 1 - rng.random(len(rows))[keep]

    return _save(ctx, name, n, edges(), directed, weighted)


def _rmat(
    ctx: ProgramContext,
    name: Name,
    scale: int,
    count: int,
    quadrants: tuple[float, ...],
    seed: int | None,
    directed: bool,
    weighted: bool,
) -> Header:
    def edges() -> Iterator[_Edges]:
        first, second, third, _ = itertools.accumulate(quadrants)
        for block, rng in _blocks(ctx, count, _BLOCK_ITEMS, seed):
            rows, columns = ends = np.zeros((2, len(block)), np.uint32)
            for _ in range(scale):
                draws = rng.random(len(block), np.float32)
                is_lower = draws >= second
                ends += ends
                rows += is_lower
                columns += (draws >= first) ^ is_lower ^ (draws >= third)
            for _ in range(2):  # Both steps are one-to-one on numbers of `scale` bits.
                ends *= 0x9E3779B1
                ends &= (1 << scale) - 1
                ends ^= ends >> (scale // 2 + 1)
            yield rows, columns, 1 - rng.random(len(block))

    return _save(ctx, name, 1 << scale, edges(), directed, weighted)


def _geometric(
    ctx: ProgramContext, name: Name, n: int, radius: float, seed: int | None, weighted: bool
) -> Header:
    """Points live in the cells of a grid, and each visits its own cell and the eight around it."""
    ids, points = scatter_points(ctx, n, seed)
    side = max(1, int(1 / max(radius, 1 / math.sqrt(n + 1))))
    x, y = (points * side).astype(np.int64).T + 1  # A margin keeps neighbours from wrapping.
    cells = x * (side + 2) + y

    def send(to: Array) -> tuple[Array, ...]:
        return ctx.exchange(to % ctx.npes, to, ids, points)

    arrived = send(cells)
    order = np.argsort(arrived[0])
    homes, hosts, host_points = (column[order] for column in arrived)

    def edges() -> Iterator[_Edges]:
        for right, up in itertools.product((-1, 0, 1), repeat=2):
            visited, guests, guest_points = send(cells + right * (side + 2) + up)
            starts = np.searchsorted(homes, visited)
            counts = np.searchsorted(homes, visited, "right") - starts
            host, guest = spans(starts, counts), np.repeat(np.arange(len(guests)), counts)
            distances = np.hypot(*(host_points[host] - guest_points[guest]).T)
            near = distances < radius
            yield hosts[host[near]], guests[guest[near]], distances[near]

    return _save(ctx, name, n, edges(), True, weighted)


def scatter_points(ctx: ProgramContext, n: int, seed: int | None) -> tuple[Array, Array]:
    """The numbers and positions of some of a geometric graph's vertices."""
    ids, points = [np.empty(0, np.int64)], [np.empty((0, 2))]
    for block, rng in _blocks(ctx, n, _BLOCK_ITEMS, seed):
        ids.append(np.arange(block.start, block.stop))
        points.append(rng.random((len(block), 2)))
    return np.concatenate(ids), np.concatenate(points)


def check_seed(seed: int | None) -> int | None:
    if seed is not None and operator.index(seed) < 0:
        raise ValueError(f"seed must not be negative, but is {seed}")
    return seed


def _blocks(
    ctx: ProgramContext, count: int, size: int, seed: int | None
) -> Iterator[tuple[range, np.random.Generator]]:
    for block in spmd.own(ctx, -(-count // size)):
        stream = np.random.SeedSequence(seed, spawn_key=[block])
        yield range(count)[block * size :][:size], np.random.default_rng(stream)


def _save(
    ctx: ProgramContext, name: Name, n: int, edges: Iterable[_Edges], directed: bool, weighted: bool
) -> Header:
    parts: list[list[Array]] = [[np.empty(0, dtype)] for dtype in (np.uint32, np.uint32, float)]
    for tails, heads, weights in edges:
        keep = tails != heads
        tails, heads = tails[keep].astype(np.uint32), heads[keep].astype(np.uint32)
        parts[0] += [tails] if directed else [tails, heads]
        parts[1] += [heads] if directed else [heads, tails]
        if weighted:
            parts[2] += [weights[keep]] * (1 if directed else 2)
    rows, columns, values = (np.concatenate(parts.pop(0)) for _ in range(3))
    mine = collect(ctx, n, rows, columns, values if weighted else None, "min")
    return store.save(ctx, name, (n, n), mine, None)
