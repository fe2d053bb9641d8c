"""Add two vectors on a GPU, one thread for each element. Without a GPU, on the CPU."""

import numpy as np

import herds

N = 8


def add(i, a, b, out):
    out[i] = a[i] + b[i]


with herds.local(1) as cluster:
    a = cluster.put((0, 0, 0), np.arange(N))
    b = cluster.put((0, 0, 1), np.ones(N, np.int64))
    # With device="gpu", a node that has none would raise DeviceUnavailable.
    total = cluster.transform((0, 0, 3), herds.indexed(add, N, np.int64), [a, b], device="auto")
    print(cluster.fetch(total), "on the", "GPU" if cluster.status()[0].gpu.kernels else "CPU")
