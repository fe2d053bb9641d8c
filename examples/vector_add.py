"""Add two vectors: the smallest HERDS program."""

import numpy as np

import herds

N = 8

with herds.local(2) as cluster:
    a = cluster.put((0, 0, 0), np.arange(N))
    b = cluster.put((0, 0, 1), np.ones(N, np.int64))
    total = cluster.transform((0, 0, 3), np.add, [a, b])  # Nothing runs yet.
    print(cluster.fetch(total))
