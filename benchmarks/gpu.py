"""Transforms on a GPU beside bare CuPy, and `herds.indexed` on the CPU beside NumPy."""

from __future__ import annotations

import itertools
import math
import os
import time
import timeit
from functools import partial

import numpy as np

import herds
from benchmarks.figures import Figures
from benchmarks.harness import check

figure = Figures("python -m benchmarks.gpu", __doc__)

DEVICE = os.environ.get("HERDS_DEVICE", "cuda:0")
REPEATS = 4  # The best counts. The first compiles, and fills the memory pool.

_numbers = itertools.count()


def increment(x):
    return x + 1


def increment_by_call(x):
    """HERDS cannot tell that this leaves `x` alone, so it passes a copy."""
    return np.add(x, 1)


def bare(cluster, measure, *args):
    """The best of what a function measures, inside the node, where the device is open."""
    runs = [
        cluster.transform(("bare", next(_numbers), 0), measure, args=args, device="gpu")
        for _ in range(REPEATS)
    ]
    return np.min(cluster.fetch(runs), axis=0)


def bare_chain(fn, length, steps):
    device = herds.context().device
    x = device.xp.zeros(length, np.float32)
    device.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        x = fn(x)
    device.synchronize()
    return time.perf_counter() - start


def herds_chain(cluster, fn, length, steps):
    """From the first definition until the device has finished the last."""
    with cluster.comm_region():
        last = cluster.transform(
            ("chain", 0, 0), lambda: herds.context().xp.zeros(length, np.float32), device="gpu"
        )
    start = time.perf_counter()
    for step in range(1, steps):
        last = cluster.transform(("chain", 0, step), fn, [last], device="gpu")
    with cluster.comm_region():
        last = cluster.transform(("chain", 0, steps), fn, [last], device="gpu")
    seconds = time.perf_counter() - start
    end = cluster.transform(("chain", 1, 0), lambda x: x[-1], [last], device="gpu")
    check(cluster.fetch(end) == steps)
    cluster.drop("chain")
    return seconds


def chains(length, steps):
    with herds.local(1, devices=DEVICE) as cluster:
        for fn in (increment, increment_by_call):
            theirs = bare(cluster, partial(bare_chain, fn), length, steps)
            ours = min(herds_chain(cluster, fn, length, steps) for _ in range(REPEATS))
            yield fn.__name__, ours, theirs
        if evictions := cluster.status()[0].gpu.evictions:
            print(f"  {evictions} evictions: the chain does not fit this device; try --scale")


@figure
def chain(size):
    """100 transforms on 256 MiB, which keep 25 GiB on the device. The aim: 1.15x bare or less."""
    for name, ours, theirs in chains(size(64 << 20), 100):
        yield f"{name}: {ours * 1e3:.1f} ms, bare {theirs * 1e3:.1f} ms, {ours / theirs:.2f}x"


@figure
def small(size):
    """A chain of 10,000 transforms on 8 numbers. The aim: under 30 us added to each."""
    steps = size(10_000)
    for name, ours, theirs in chains(8, steps):
        yield f"{name}: {(ours - theirs) / steps * 1e6:.1f} us added to {theirs / steps * 1e6:.1f}"


def pinned_copies(nbytes):
    device = herds.context().device
    array, stream = device.xp.empty(nbytes, np.uint8), device.new_stream()
    pinned, seconds = device.pin(nbytes), []
    for copy in (device.copy_in, device.copy_out):
        device.synchronize()
        start = time.perf_counter()
        copy(array, 0, pinned, stream)
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def herds_copies(cluster, nbytes):
    """From a value's file to the device, and from the device to a file."""
    mark = next(_numbers) % 100
    source = cluster.put(("copy", 0, 0), np.full(nbytes, mark, np.uint8))
    cluster.flush()
    start = time.perf_counter()
    with cluster.comm_region():
        cluster.transform(("copy", 0, 1), lambda x: x[:1], [source], device="gpu")
    upload_s = time.perf_counter() - start
    with cluster.comm_region():
        result = cluster.transform(("copy", 0, 2), increment, [source], device="gpu")
    start = time.perf_counter()
    value = cluster.fetch(result)
    download_s = time.perf_counter() - start
    check((value == mark + 1).all())
    cluster.drop("copy")
    return upload_s, download_s


@figure
def copies(size):
    """A value of 256 MiB, each way. The aim: 80% of the rate of a bare pinned copy, or more."""
    nbytes = size(256 << 20)
    with herds.local(1, devices=DEVICE) as cluster:
        pinned = bare(cluster, pinned_copies, nbytes)
        ours = np.min([herds_copies(cluster, nbytes) for _ in range(REPEATS)], axis=0)
    for way, seconds, best in zip(("to the device", "to the host"), ours, pinned, strict=True):
        rates = f"{nbytes / seconds / 1e9:.1f} GB/s, pinned {nbytes / best / 1e9:.1f} GB/s"
        yield f"{way}: {rates}, {best / seconds:.0%}"


def add(i, a, b, out):
    out[i] = a[i] + b[i]


def norm(i, a, b, out):
    out[i] = math.sqrt(a[i] * a[i] + b[i] * b[i])


@figure
def indexed(size):
    """Compiled kernels on the CPU, which needs no GPU, beside the same in NumPy."""
    for length in (size(1000), size(10_000_000)):
        a, b = np.random.default_rng(0).random((2, length))
        for body, peer in ((add, np.add), (norm, lambda a, b: np.sqrt(a * a + b * b))):
            kernel = herds.indexed(body, length, float)
            check(np.allclose(kernel(a, b), peer(a, b)))
            ours, theirs = (
                min(timeit.repeat(partial(fn, a, b), number=1, repeat=20)) for fn in (kernel, peer)
            )
            yield f"{body.__name__}, {length:,}: {ours * 1e6:,.1f} us, NumPy {theirs * 1e6:,.1f} us"


if __name__ == "__main__":
    figure.main()
