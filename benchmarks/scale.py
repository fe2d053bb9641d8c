"""How HERDS bears many keys, large values, little memory and long lives, on real nodes."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import herds
from benchmarks import usage, work
from benchmarks.harness import Stopwatch, check
from benchmarks.rows import NPES
from herds import KeyRange
from tests.cluster.nodes import Nodes

MIB = 1 << 20
FIGURES = {}


def figure(function):
    """A figure takes a function that scales its sizes, and yields lines of text."""
    FIGURES[function.__name__.replace("_", "-")] = function
    return function


def median_seconds(sample):
    _warm_up, *samples = (sample() for _ in range(8))
    return statistics.median(samples)


def cheap(x):
    return x * 2 + 1


def heavy(x):
    return np.sqrt(np.exp(np.sin(x)) + np.log1p(x))


@figure
def vectorized(size):
    """A vectorized map, against NumPy on one thread for each PE."""
    numbers = np.arange(float(size(10_000_000)))
    source, out = (KeyRange(name, range(len(numbers))) for name in ("source", "out"))
    with herds.local(NPES) as cluster, ThreadPoolExecutor(NPES) as threads:
        cluster.put(source, numbers)
        cluster.flush()
        for kernel in (cheap, heavy):
            expected, fetches = kernel(numbers), []

            def with_numpy(kernel=kernel):
                with Stopwatch() as clock:
                    _ = list(threads.map(kernel, np.array_split(numbers, NPES)))
                return clock.seconds

            def with_herds(kernel=kernel, expected=expected, fetches=fetches):
                with Stopwatch() as clock, cluster.comm_region():
                    cluster.map(out, kernel, [source], vectorized=True)
                with Stopwatch() as fetching:
                    values = cluster.fetch(out)
                fetches.append(fetching.seconds)
                check(np.allclose(values, expected, rtol=1e-12))
                cluster.delete(out)
                return clock.seconds

            theirs, ours = median_seconds(with_numpy), median_seconds(with_herds)
            yield (
                f"{kernel.__name__}, {len(numbers):,} keys: {ours * 1e3:.1f} ms, NumPy "
                f"{theirs * 1e3:.1f} ms, {ours / theirs:.2f}x; "
                f"fetching them takes {statistics.median(fetches) * 1e3:.0f} ms more"
            )


def define_scalars(cluster, count, *, chained):
    """Keys that are put, or else each computed from the one before it on its PE."""
    increment = cluster.register(work.increment)
    for first in range(0, count, 100_000):
        indices = range(first, min(first + 100_000, count))
        for i in indices:
            if chained and i >= NPES:
                cluster.transform(("scalars", i, 0), increment, [("scalars", i - NPES, 0)])
            else:
                cluster.put(("scalars", i, 0), i // NPES)
        last = indices[-NPES:]
        check(cluster.fetch([("scalars", i, 0) for i in last]) == [i // NPES for i in last])


def bytes_at_rest(cluster):
    time.sleep(3.5)  # A node returns freed memory once it has been idle for two seconds.
    return usage.private_bytes(cluster)


@figure
def scalars(size):
    """Memory and time for each scalar key, at two sizes."""
    for kind in ("put", "transform"):
        for count in (size(1_000_000), size(10_000_000)):
            with herds.local(NPES) as cluster:
                idle = usage.private_bytes(cluster)
                with Stopwatch() as clock:
                    define_scalars(cluster, count, chained=kind == "transform")
                busy = usage.private_bytes(cluster) - idle
                plain = bytes_at_rest(cluster) - idle
                cluster.delete(cluster.put(("scalars", -1, 0), 0))
                indexed = bytes_at_rest(cluster) - idle
            yield (
                f"{kind}, {count:,} keys: {clock.seconds / count * 1e6:.1f} µs and "
                f"{busy / count:.0f} bytes a key, {plain / count:.0f} at rest, "
                f"{indexed / count:.0f} after a delete"
            )


@figure
def ranges(size):
    """What a range takes beyond its payload, in memory and on disk together."""
    numbers = np.arange(size(100_000_000))
    source, out = (KeyRange(name, range(len(numbers))) for name in ("source", "out"))
    with herds.local(NPES) as cluster:
        idle = usage.private_bytes(cluster) + usage.disk_bytes(cluster)
        with Stopwatch() as putting:
            cluster.put(source, numbers)
            cluster.flush()
        with Stopwatch() as mapping, cluster.comm_region():
            cluster.map(out, cheap, [source], vectorized=True)
        used = usage.private_bytes(cluster) + usage.disk_bytes(cluster) - idle
        with Stopwatch() as fetching:
            values = cluster.fetch(out)
        check(np.array_equal(values, cheap(numbers)) and cluster.fetch(out[-1]) == values[-1])
    yield (
        f"{len(numbers):,} keys: put {putting.seconds:.2f} s, map {mapping.seconds:.2f} s, "
        f"fetch {fetching.seconds:.2f} s; {used / (2 * numbers.nbytes):.3f}x the payload"
    )


def filled(nbytes, seed):
    return np.arange(seed, seed + nbytes // 8)


@figure
def memory_limit(size):
    """Values computed in one region by nodes of 512 MiB, then read back and checked."""
    for nbytes in (10 << 10, 100 << 10, 64 * MIB):
        count = -(-size(4096 * MIB) // nbytes)
        with herds.local(NPES, memory_limit="512MiB") as cluster, Stopwatch() as clock:
            make = cluster.register(filled)
            with cluster.comm_region():
                refs = [
                    cluster.transform(("values", i, 0), make, args=(nbytes, i))
                    for i in range(count)
                ]
            step = 256 * MIB // nbytes
            for first in range(0, count, step):
                for i, value in enumerate(cluster.fetch(refs[first : first + step]), first):
                    check(np.array_equal(value, filled(nbytes, i)))
            peak = usage.peak_bytes(cluster)
        yield (
            f"{count:,} values of {nbytes >> 10:,} KiB: peak RSS {peak / MIB:.0f} MiB, "
            f"{clock.seconds:.0f} s"
        )


def over_time(cluster, steps, step):
    """Take the steps, and report on each fifth of them."""
    fifth = -(-steps // 5)
    for first in range(0, 5 * fifth, fifth):
        with Stopwatch() as clock:
            for i in range(first, first + fifth):
                step(i)
        yield (
            f"after {first + fifth:>6,}: {clock.seconds / fifth * 1e3:.2f} ms each, memory "
            f"{usage.private_bytes(cluster) / MIB:.1f} MiB, "
            f"disk {usage.disk_bytes(cluster) / MIB:.1f} MiB, "
            f"{usage.descriptors(cluster)} descriptors"
        )


@figure
def iterations(size):
    """Define version v+1 of 8 KiB from v on another PE, then delete v."""
    with herds.local(NPES) as cluster:
        increment = cluster.register(work.increment)

        def version(v):
            return herds.Ref(("state", 0, v), v % NPES)

        def step(v):
            cluster.transform(version(v + 1), increment, [version(v)])
            cluster.delete(version(v))

        cluster.put(version(0), np.zeros(1024))
        yield from over_time(cluster, size(10_000), step)
        (last,) = cluster.keys()
        check((cluster.fetch(last) == last.key.version).all())


@figure
def clients(size):
    """Connect, compute a key on each PE with new code, delete them and leave."""
    with herds.local(NPES) as cluster:

        def step(i):
            with herds.connect(cluster.peers_file) as client:
                kernel = eval(f"lambda: {i}")
                refs = [client.transform(("visit", pe, i), kernel) for pe in range(NPES)]
                check(client.fetch(refs) == [i] * NPES)
                client.delete(refs)

        yield from over_time(cluster, size(1_000), step)


@contextlib.contextmanager
def small_fetches(cluster):
    """Gives the list that collects their seconds."""
    done, waits = threading.Event(), []

    def poll():
        while not waits or not done.wait(0.01):
            with Stopwatch() as clock:
                check(cluster.fetch(("small", 0, 0)) == 1)
            waits.append(clock.seconds)

    cluster.put(("small", 0, 0), 1)
    with ThreadPoolExecutor(1) as thread:
        polling = thread.submit(poll)
        try:
            yield waits
        finally:
            done.set()
        polling.result()


def round_trip(cluster, array):
    """The seconds from client to node, from node to node and from node to client."""
    array[:8].view(np.int64)[0] += 1  # A value that a node already has would not be sent.
    with Stopwatch() as up:
        key = cluster.put(("large", 0, 0), array)
    cluster.flush()  # Until now the client has kept its copy.
    with Stopwatch() as across:
        length = cluster.fetch(cluster.transform(("large", 1, 0), len, [key]))
    with Stopwatch() as down:
        result = cluster.fetch(key)
    check(length == len(array))
    check(all(map(np.array_equal, np.array_split(result, 64), np.array_split(array, 64))))
    cluster.drop("large")
    cluster.flush()
    return up.seconds, across.seconds, down.seconds


@figure
def chunked(size):
    """One value over TCP and mutual TLS, as between hosts, with small fetches beside it."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Nodes(Path(directory), NPES, copies=1) as nodes,
        nodes.start().connect() as cluster,
    ):
        for nbytes, repeats in ((size(256 * MIB), 5), (size(2048 * MIB + 1), 1)):
            array = work.make_large(nbytes // 8 + 1).view(np.uint8)[:nbytes]
            with small_fetches(cluster) as waits:
                trips = [round_trip(cluster, array) for _ in range(repeats)]
            up, across, down = nbytes / np.median(trips, axis=0) / 1e9
            yield (
                f"{nbytes:,} bytes: up {up:.2f}, across {across:.2f}, down {down:.2f} GB/s; "
                f"small fetches {statistics.median(waits) * 1e3:.1f} ms, "
                f"at worst {max(waits) * 1e3:.0f} ms"
            )


def greet_everybody(ctx):
    pes = np.arange(ctx.npes)
    (received,) = ctx.exchange(pes, ctx.pe * ctx.npes + pes)
    return received


@figure
def sixteen_nodes(size):
    """A shifted map, a tree of transforms and a program, across 16 real nodes."""
    count, started = size(1_000_000), time.perf_counter()
    with herds.local(16) as cluster:
        source = cluster.put(KeyRange("source", range(1, count + 1)), np.arange(count))
        out = cluster.map(KeyRange("out", range(count)), cheap, [source], vectorized=True)
        check(np.array_equal(cluster.fetch(out), cheap(np.arange(count))))
        refs = list(out[:256])
        for i in range(len(refs) - 1):
            refs.append(cluster.transform(("sums", i, 0), work.add, refs[2 * i : 2 * i + 2]))
        check(cluster.fetch(refs[-1]) == len(out[:256]) ** 2)
        received = cluster.run(greet_everybody)
        check(np.array_equal(received, np.arange(256).reshape(16, 16).T))
    yield f"all results right, in {time.perf_counter() - started:.0f} s with start-up"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=FIGURES, default=list(FIGURES))
    add("--scale", type=float, default=1, help="multiply every size, as for a quick try")
    options = parser.parse_args()
    if not options.scale > 0:
        parser.error("--scale must be positive")
    for name in options.only:
        print(f"{name}: {FIGURES[name].__doc__}", flush=True)
        for line in FIGURES[name](lambda full: max(8, round(full * options.scale))):
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
