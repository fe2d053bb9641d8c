"""bale's two table apps: random updates of a dealt table, and random reads from one."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from herds.sparse import spmd
from herds.sparse.rows import Array
from herds.sparse.spmd import Caller, Dealt

if TYPE_CHECKING:
    from herds.program.context import ProgramContext


def histogram(caller: Caller, indices: ArrayLike, bins: int) -> NDArray[np.int64]:
    """How often each number below `bins` occurs. In a program, each PE passes any of them."""
    if operator.index(bins) < 0:
        raise ValueError(f"bins must not be negative, but is {bins}")
    return spmd.call_dealt(caller, _histogram, Dealt(np.ravel(indices)), bins)


def index_gather(caller: Caller, table: ArrayLike, indices: ArrayLike) -> Array:
    """`table[indices]`. In a program, each PE passes its share of the table and any indices."""
    table, indices = np.asarray(table), np.asarray(indices)
    if not table.ndim or not indices.ndim:
        raise ValueError("table and indices must each have at least one dimension")
    return spmd.call_dealt(caller, _index_gather, Dealt(table), Dealt(indices))


def _histogram(ctx: ProgramContext, indices: Array, bins: int) -> Array:
    counts = np.zeros(len(spmd.own(ctx, bins)), np.int64)
    ctx.scatter_add(counts, indices)
    return counts


def _index_gather(ctx: ProgramContext, table: Array, indices: Array) -> Array:
    return ctx.gather(table, indices)
