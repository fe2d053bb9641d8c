"""Clients keep a cluster busy while its nodes are killed, and note every promise it breaks.

Nothing here retries. A call that is caught by a kill must finish by itself once the node is back.
"""

import contextlib
import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

import herds

_HANG_S = 8
_SMALL_KEYS = 20


@dataclass
class Verdict:
    kills: int = 0
    blows: Counter = field(default_factory=Counter)
    acknowledged: int = 0  # Keys and deletions that were checked at the end.
    lost: list = field(default_factory=list)
    second_values: list = field(default_factory=list)
    errors: list = field(default_factory=list)  # Calls that raised, or hung.

    @property
    def clean(self):
        return not (self.lost or self.second_values or self.errors)


def endure(nodes, blows, *, clients=3, seed=0):
    """Deal each of `blows` to started nodes, under load: a name for `strike`, or a function."""
    verdict, rng = Verdict(), random.Random(seed)
    nodes.wait_until_ready()
    workers = [_Client(nodes.peers_file, number, seed, verdict) for number in range(clients)]
    pool = ThreadPoolExecutor(clients)
    running = [pool.submit(worker.work) for worker in workers]
    try:
        for blow in blows:
            if not _all_make_progress(workers, verdict):
                break
            time.sleep(rng.uniform(0, 0.05))  # To land anywhere in a round.
            if callable(blow):
                blow()
            else:
                verdict.kills += strike(nodes, blow, rng)
            verdict.blows[blow] += 1
            nodes.wait_until_ready()
        else:
            _all_make_progress(workers, verdict)
    finally:
        for worker in workers:
            worker.stopping = True
        pool.shutdown(wait=False)
    for work in running:
        work.result(_HANG_S)
    _audit(nodes, workers, verdict)
    return verdict


def strike(nodes, blow, rng):
    """Kill "one" node, "two" or "all", or "wipe" one, and start them. Returns how many died."""
    count = {"one": 1, "two": 2, "all": nodes.npes, "wipe": 1}[blow]
    ranks = rng.sample(range(nodes.npes), count)
    if blow == "wipe":  # Two copies stand one loss at a time.
        with nodes.connect() as cluster:
            wait_for_copies(cluster)
        nodes.wipe(*ranks)
    nodes.restart(*ranks)
    return count


def wait_for_copies(cluster):
    eventually(lambda: {node.second_copy for node in cluster.status()} <= {"current", "none"})


def eventually(condition):
    deadline = time.monotonic() + _HANG_S
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {_HANG_S} s"
        time.sleep(0.02)


def _all_make_progress(workers, verdict):
    for worker in workers:
        worker.finished_a_round.clear()
    for worker in workers:
        if not worker.finished_a_round.wait(_HANG_S):
            verdict.errors.append(f"client {worker.number} hangs")
    return verdict.clean


def _audit(nodes, workers, verdict):
    seen = {}
    for key, value in itertools.chain(*(worker.known.items() for worker in workers)):
        if not np.array_equal(seen.setdefault(key, value), value):
            verdict.second_values.append(key)
    deleted = {key for worker in workers for key in worker.deleted}
    verdict.acknowledged = len(seen) + len(deleted)
    with nodes.connect() as cluster:
        present = {ref.key for ref in cluster.keys()}
        verdict.lost += [*(seen.keys() - present), *(deleted & present)]
        keys = [key for key in seen if key in present]
        try:
            values = cluster.fetch(keys, timeout=_HANG_S)
        except herds.HerdsError as error:
            verdict.errors.append(repr(error))
            return
    verdict.second_values += [
        key for key, value in zip(keys, values, strict=True) if not np.array_equal(seen[key], value)
    ]


def _unrepeatable(*_):
    return os.urandom(8)


def _spawn(child, home):
    token = os.urandom(8)
    herds.context().put(child, token, pe=home)
    return token


class _Client:
    def __init__(self, peers_file, number, seed, verdict):
        self.number = number
        self.known = {}  # What was acknowledged, with the one value that it may ever have.
        self.deleted = set()
        self.stopping = False
        self.finished_a_round = threading.Event()
        self._peers_file, self._verdict = peers_file, verdict
        self._rng = random.Random(f"{seed} {number}")

    def work(self):
        with herds.connect(self._peers_file) as cluster:
            for version in itertools.count():
                try:
                    self._round(cluster, version)
                except herds.HerdsError as error:
                    self._verdict.errors.append(repr(error))
                self.finished_a_round.set()
                if self.stopping:
                    return

    def _round(self, cluster, version):
        def key(name, index=None):
            index = self._rng.randrange(1000) if index is None else index
            return (f"{name} {self.number}", index, version)

        fresh = {key("put", i): self._rng.getrandbits(40) for i in range(_SMALL_KEYS)}
        if version % 50 == 0:
            fresh[key("large")] = np.full(40_000, version)
        for name, value in fresh.items():
            cluster.put(name, value)

        doomed, draw, parent, child, total = map(key, ("doomed", "draw", "parent", "child", "sum"))
        cluster.put(doomed, bytes(4000))  # Enough garbage to keep compaction going.
        cluster.transform(draw, _unrepeatable, [doomed])
        cluster.transform(parent, _spawn, args=(child, cluster.home(child)))
        terms = [key("put", i) for i in range(3)]
        cluster.transform(total, lambda *xs: sum(xs), terms, replicas=2, spread=True)
        fresh[total] = sum(fresh[term] for term in terms)
        fresh[draw], fresh[parent] = cluster.fetch([draw, parent])
        fresh[child] = fresh[parent]
        cluster.delete(doomed)
        cluster.flush()
        self.known |= fresh
        self.deleted.add(doomed)
        self._contend(cluster, ("contested", version, 0))

    def _contend(self, cluster, key):
        """Every client defines this key in its own way, and all must read the same."""
        cluster.put(key, self.number)
        with contextlib.suppress(herds.DuplicateKey):
            cluster.flush()
        self.known[key] = cluster.fetch(key)
