"""k-means on sharded points. The same code runs on GPUs and on CPUs.

Each shard goes to its PE's device once, and stays. A round moves only the centres and their sums.
"""

from __future__ import annotations

import numpy as np

import herds

SHARDS, POINTS, DIMENSIONS, K, ROUNDS = 4, 50_000, 8, 5, 10


def assign(points, centres):
    """For each centre, the sum of the points that are nearest to it, and then their number."""
    xp = herds.context().xp
    nearest = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
    members = (xp.arange(len(centres))[:, None] == nearest).astype(points.dtype)
    return xp.concatenate([members @ points, members.sum(axis=1, keepdims=True)], axis=1)


def move(centres, *tallies):
    total = sum(tallies)
    sums, counts = total[:, :-1], total[:, -1:]
    return np.where(counts > 0, sums / np.maximum(counts, 1), centres)


if __name__ == "__main__":
    rng = np.random.default_rng(1)
    truth = rng.uniform(-10, 10, (K, DIMENSIONS))
    with herds.local(2) as cluster:
        shards = []
        for i in range(SHARDS):
            points = truth[rng.integers(K, size=POINTS)] + rng.normal(size=(POINTS, DIMENSIONS))
            shards.append(cluster.put(("points", i, 0), points))
        centres = cluster.put(("centres", 0, 0), truth + rng.normal(0, 3, truth.shape))
        for step in range(1, ROUNDS + 1):
            tallies = [
                cluster.transform(("tally", i, step), assign, [shard, centres], device="auto")
                for i, shard in enumerate(shards)
            ]
            centres = cluster.transform(("centres", 0, step), move, [centres, *tallies])
        error = np.abs(cluster.fetch(centres) - truth).max()
        gpus = [node.gpu for node in cluster.status()]

    assert error < 0.05
    print(f"Found all {K} centres of {SHARDS * POINTS:,} points, to within {error:.3f}.")
    print(
        f"{sum(gpu.kernels for gpu in gpus)} kernels ran on GPUs, "
        f"which were sent {sum(gpu.uploaded_bytes for gpu in gpus) / 1e6:.1f} MB."
    )
