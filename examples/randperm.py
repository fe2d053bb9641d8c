"""A random permutation by throwing darts, with one remote transform for each dart.

Every PE throws its share of 0..n-1 at random PEs, and shuffles what lands on it. This shows the
fine-grained calls at work; `herds.apps.randperm` does the same in bulk, and much faster.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np

import herds


def identity(value: int) -> int:
    return value


def shuffled(darts: np.ndarray) -> np.ndarray:
    return herds.context().rng.permutation(darts)  # Fisher-Yates.


def randperm_by_darts(ctx: Any, darts_per_pe: int, seed: int) -> np.ndarray:
    """This PE's piece of the permutation. The seed is also the version of every key."""
    me, dart = ctx.pe, ctx.register(identity)
    targets = np.random.default_rng([seed, me]).integers(ctx.npes, size=darts_per_pe).tolist()
    mine, thrown = f"darts of {me}", [0] * ctx.npes
    with ctx.comm_region():
        for value, pe in enumerate(targets, me * darts_per_pe):
            # A key is unique within its PE, so each thrower numbers its darts for each target.
            ctx.transform((mine, thrown[pe], seed), dart, args=(value,), pe=pe)
            thrown[pe] += 1
        for pe, count in enumerate(thrown):
            ctx.put(("count", me, seed), count, pe=pe)

    counts = ctx.fetch([("count", pe, seed) for pe in range(ctx.npes)])
    volleys = [
        ctx.concat(("volley", pe, seed), herds.KeyRange(f"darts of {pe}", range(n), seed), pe=me)
        for pe, n in enumerate(counts)
        if n
    ]
    if not volleys:
        return np.empty(0, np.int64)
    landed = ctx.concat(("landed", 0, seed), volleys)
    return ctx.fetch(ctx.transform(("shuffled", 0, seed), shuffled, [landed]))


if __name__ == "__main__":
    with herds.local(2) as cluster:
        began = time.perf_counter()
        permutation = np.concatenate(cluster.run(randperm_by_darts, 100_000, 1))
        seconds = time.perf_counter() - began
    assert np.array_equal(np.sort(permutation), np.arange(len(permutation)))
    print(f"{permutation[:8]}...: {len(permutation):,} darts, {len(permutation) / seconds:,.0f}/s")
