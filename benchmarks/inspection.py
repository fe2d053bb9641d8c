"""How quickly a full and busy node answers questions, and how long `herdsctl` takes in all."""

from __future__ import annotations

import contextlib
import itertools
import operator
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import herds
from benchmarks.figures import Figures
from benchmarks.harness import check
from benchmarks.resilience import lasting_nodes
from herds import inspection

figure = Figures("python -m benchmarks.inspection", __doc__)

ANSWER_S_MAX = 0.05


def spin():
    total = 0
    while True:
        total = (total + 1) % 1000


def total(*values):
    return sum(values)


@contextlib.contextmanager
def busy_node(keys):
    """A client of one node that holds so many single keys, and computes one of them for ever."""
    with lasting_nodes(1) as nodes, nodes.connect() as cluster, ThreadPoolExecutor(1) as pool:
        for index in range(keys // 2):
            cluster.transform(("b", index, 0), abs, [cluster.put(("a", index, 0), index)])
        last = cluster.transform(("spin", 0, 0), spin)
        for version in range(1, 6):
            last = cluster.transform(("spin", 0, version), total, [last, ("b", version, 0)])
        cluster.flush()
        fetch = pool.submit(cluster.fetch, last)
        try:
            while not any(inspection.keys(cluster, "spin", states=["running"])):
                time.sleep(0.01)
            yield cluster
            check(not fetch.done())
        finally:
            inspection.cancel(cluster)


def timings(action, repeats):
    """In seconds. The first counts too, since nobody warms a question up."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        check(action())
        seconds.append(time.perf_counter() - start)
    return seconds


def spread(seconds):
    return f"median {statistics.median(seconds) * 1e3:.1f} ms, worst {max(seconds) * 1e3:.1f} ms"


def herdsctl(*words):
    done = subprocess.run([sys.executable, "-m", "herds_cli.ctl", *words], capture_output=True)
    return done.returncode == 0 and done.stdout


@figure
def answers(size):
    """Questions over TLS to a node with 1,000,000 keys and a pure-Python kernel running."""
    with busy_node(size(1_000_000)) as cluster:

        def page(*namespace, **filters):
            return list(itertools.islice(inspection.keys(cluster, *namespace, **filters), 100))

        questions = {
            "status": lambda: inspection.status(cluster)[0].running,
            "keys": page,
            "keys --state running": lambda: page(states=["running"]),
            "keys spin, a search through them all": lambda: len(page("spin")) == 6,
            "why spin,0,5": lambda: inspection.why(cluster, ("spin", 0, 5)).causes,
            "why b,1,0": lambda: inspection.why(cluster, ("b", 1, 0)).subject,
        }
        for name, question in questions.items():
            seconds = timings(question, 20)
            yield f"{name}: {spread(seconds)}{' (MISSED)' * (max(seconds) > ANSWER_S_MAX)}"
        for words in (["--help"], ["status"], ["keys"], ["why", "spin,0,5"]):
            line = ["--peers", cluster.peers_file, *words]
            seconds = timings(lambda line=line: herdsctl(*line), 3)
            yield f"the whole of `herdsctl {' '.join(words)}`: {spread(seconds)}"


@figure
def walks(size):
    """Whole graphs of single keys on 2 PEs: a chain that changes PE at each step, and a fan-in."""
    length, width = size(100_000), size(500_000)
    with herds.local(2) as cluster:
        for index in range(1, length + 1):
            end = cluster.transform(("chain", index, 0), operator.neg, [("chain", index - 1, 0)])
        for index in range(width):
            cluster.transform(("b", index, 0), abs, [cluster.put(("a", index, 0), index)])
        top = cluster.concat(("all", 0, 0), [("b", index, 0) for index in range(width)])
        cluster.flush()
        for name, key in ((f"chain of {length:,}", end), (f"fan-in of {2 * width:,}", top)):
            for question in (inspection.why, inspection.graph):
                (seconds,) = timings(lambda q=question, key=key: q(cluster, key).is_complete, 1)
                yield f"{question.__name__}, {name}: {seconds:.2f} s"


if __name__ == "__main__":
    figure.main()
