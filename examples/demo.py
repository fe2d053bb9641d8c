"""Start a local cluster, make a random permutation on it, verify it and print the rate."""

import os
import sys
import time

import numpy as np

import herds
from herds import apps

NPES = min(max(os.cpu_count() or 1, 2), 4)
N = 5_000_000 * NPES


def timed_randperm(ctx):
    apps.randperm(ctx, 1000)  # The first call compiles or loads the inner loops.
    ctx.barrier()
    start = time.perf_counter()
    piece = apps.randperm(ctx, N, seed=1)
    ctx.barrier()
    return piece, time.perf_counter() - start


def main():
    with herds.local(NPES) as cluster:
        pieces, seconds = zip(*cluster.run(timed_randperm), strict=True)
    permutation = np.concatenate(pieces)
    print(f"randperm of {N:,} on {NPES} PEs: {permutation[:5].tolist()} ...")
    if not np.array_equal(np.sort(permutation), np.arange(N)):
        sys.exit("that is not a permutation")
    print(f"verified; {max(seconds):.3f} s, {N / max(seconds) / 1e6:.0f} million elements/s")


if __name__ == "__main__":
    main()
