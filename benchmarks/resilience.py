"""What HERDS catches and survives on real nodes, and what that costs."""

from __future__ import annotations

import contextlib
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import herds
from benchmarks import work
from benchmarks.figures import Figures
from benchmarks.harness import Stopwatch, check
from benchmarks.rows import NPES
from tests.cluster.nodes import Nodes
from tests.cluster.ordeal import endure

figure = Figures("python -m benchmarks.resilience", __doc__)


@contextlib.contextmanager
def lasting_nodes(npes, copies=2):
    """Nodes as they are deployed: TLS, a journal that is synced, and its second copy."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Nodes(Path(directory), npes, copies=copies) as nodes,
    ):
        yield nodes.start()


@figure
def kills(size):
    """SIGKILL of one, two or all of 3 nodes, or a wiped disk, under 3 busy clients."""
    seed = int.from_bytes(os.urandom(4))
    rng, blows, deaths = random.Random(seed), [], {"one": 1, "two": 2, "all": 3, "wipe": 1}
    while sum(map(deaths.get, blows)) < size(200):
        blows += rng.choices(list(deaths), [4, 1, 1, 1])
    with lasting_nodes(3) as nodes:
        verdict = endure(nodes, blows, seed=seed)
    yield f"seed {seed}: {verdict.kills} kills in {dict(verdict.blows)}"
    yield (
        f"{verdict.acknowledged:,} acknowledged keys and deletions: {len(verdict.lost)} lost, "
        f"{len(verdict.second_values)} with two values, {len(verdict.errors)} errors or hangs"
    )
    yield from verdict.errors
    check(verdict.clean)


WRAPPERS = {
    "int": (8, lambda raw: int.from_bytes(raw, signed=True)),
    "float": (8, lambda raw: np.frombuffer(raw).item()),
    "bytes": (1000, bytes),
    "array": (800, np.frombuffer),
    "large array": (400_000, np.frombuffer),
    "dict": (64, lambda raw: {"set": set(enumerate(raw)), "array": np.zeros(3)}),
}


def made_of_bits(kind, seed, bit=None):
    nbytes, wrap = WRAPPERS[kind]
    raw = bytearray(np.random.default_rng(seed).bytes(nbytes))
    if bit is not None:
        raw[bit // 8 % nbytes] ^= 1 << bit % 8
    return wrap(raw)


def flaky(kind, seed, bit, victim):
    return made_of_bits(kind, seed, bit if herds.context().replica == victim else None)


def bits_of(value):
    return sorted(value["set"]) if isinstance(value, dict) else np.asarray(value).tobytes()


@figure
def corruptions(size):
    """One random bit flipped in one of 3 replicas; then as many sound runs, as a control."""
    rng, count = random.Random(0), size(1000)
    with herds.local(3) as cluster:

        def alarms():
            return sum(sum(node.mismatches.values()) for node in cluster.status())

        for version, name in enumerate(["corrupted", "sound"]):
            outcomes = Counter()
            for i in range(count):
                kind, before = rng.choice(list(WRAPPERS)), alarms()
                args = (kind, i, rng.getrandbits(32), None if version else rng.randrange(3))
                options = {"args": args, "replicas": 3, "spread": rng.random() < 0.5}
                ref = cluster.transform(("result", i, version), flaky, **options)
                outcomes["right"] += bits_of(cluster.fetch(ref)) == bits_of(made_of_bits(kind, i))
                outcomes["alarms"] += alarms() > before
            yield f"{count:,} {name}: {outcomes['alarms']:,} alarms, {outcomes['right']:,} right"
            check(outcomes == Counter(right=count, alarms=0 if version else count))


@figure
def restart(size):
    """From SIGKILL of a node to its first answer, which includes starting Python."""
    count = size(1_000_000)

    def seconds_to_serve(nodes, cluster, blow):
        with Stopwatch() as watch:
            blow(0)
            nodes.start(0)
            check(cluster.fetch(("key", count - 1, 0), pe=0) == count - 1)
        check(cluster.status()[0].keys == count)
        return watch.seconds

    for kind in ("values", "evaluated transforms"):
        with lasting_nodes(2) as nodes, nodes.connect() as cluster:
            step = cluster.register(work.increment)
            last = cluster.put(("key", 0, 0), 0, pe=0)
            for i in range(1, count):
                if kind == "values":
                    cluster.put(("key", i, 0), i, pe=0)
                else:
                    last = cluster.transform(("key", i, 0), step, [last], pe=0)
            cluster.fetch(last)
            cluster.flush()
            kept, wiped = (seconds_to_serve(nodes, cluster, b) for b in (nodes.kill, nodes.wipe))
        yield f"{count:,} {kind}: {kept:.1f} s from its own disk, {wiped:.1f} s from the copy"


def spin_10_ms(seed):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass
    return np.full(1000, seed)


@figure
def replicas(size):
    """A kernel that takes 10 ms of CPU, fetched one at a time, against one replica."""
    variants = {"1": {}, "3": {"replicas": 3}, "3, spread": {"replicas": 3, "spread": True}}
    samples = {name: [] for name in variants}
    with herds.local(3) as cluster:
        for i in range(size(60)):
            for name, options in variants.items():
                with Stopwatch() as watch:
                    ref = cluster.transform((name, i, 0), spin_10_ms, args=(i,), **options)
                    check(cluster.fetch(ref)[-1] == i)
                samples[name].append(watch.seconds)
    medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
    for name, seconds in medians.items():
        yield f"replicas={name}: {seconds * 1e3:.1f} ms, {seconds / medians['1']:.2f} times"


@figure
def durability(size):
    """Small tasks defined, fetched and flushed, under each kind of journal."""
    count = size(100_000)

    def measure(cluster):
        step, rates, flushes = cluster.register(work.increment), [], []
        for version in range(5):
            with Stopwatch() as watch:
                keys = [("task", i, version) for i in range(count)]
                refs = [cluster.transform(key, step, args=(key[1],)) for key in keys]
                check(cluster.fetch(refs)[-1] == count)
                cluster.flush()
            rates.append(count / watch.seconds)
        for version in range(50):
            with Stopwatch() as watch:
                cluster.put(("small", 0, version), version)
                cluster.flush()
            flushes.append(watch.seconds)
        rate, flush = statistics.median(rates), statistics.median(flushes)
        return f"{rate:,.0f} tasks/s; a put and its flush {flush * 1e3:.2f} ms"

    with herds.local(NPES) as cluster:
        yield f"scratch, Unix sockets: {measure(cluster)}"
    for copies in (1, 2):
        with lasting_nodes(NPES, copies) as nodes, nodes.connect() as cluster:
            yield f"synced, copies: {copies}, TLS: {measure(cluster)}"


if __name__ == "__main__":
    figure.main()
