"""Runs clients' scripts under a storm of faults, and checks the promises afterwards.

`python -m tests.sim.chaos FIRST COUNT` runs that many seeds; a failure names its seed.
"""

import functools
import logging
import random
import sys
import time
import traceback
from collections import Counter

import pytest

from herds_proto.code import Registered, capture
from herds_proto.errors import NodeLost
from tests.sim import kernels
from tests.sim.workload import STEPS, Workload
from tests.sim.world import Client, simulation

CRASHES = ("cut", "cut", "partition", "kill", "kill", "fuse", "kill all", "compact", "compact")
POWER_CUTS = (*CRASHES, "wipe", "kill all")


@functools.cache
def _registered(function):
    return Registered(*capture(function))


class Trial:
    """Some clients' work in one world, and what they have in common."""

    def __init__(self, world, scripts):
        self.world = world
        self.lab = kernels.lab = kernels.Lab(world.rng)
        self.kernel, self.is_sound = _registered(kernels.kernel), _registered(kernels.is_sound)
        self.winners = {}
        self.workloads = [Workload(world, n, script, self) for n, script in enumerate(scripts)]
        self._faults = ()

    def put_later(self, key, delay):
        def script(client):
            client.task.sleep(delay)
            client.put(key, 0)
            while client.network.alive:
                try:
                    client.close()
                except NodeLost:
                    client.task.sleep(0.1)

        Client(self.world, script)

    def run(self, faults=(), count=0):
        world = self.world
        assert world.clock.run(lambda: all(rank.redundant for rank in world.ranks), 10)
        self._faults = [world.rng.choice(faults) for _ in range(count)]
        self._plan_fault()
        world.run(*self.workloads)
        self._faults, world.delays = (), ()
        for rank in world.ranks:
            rank.drive.fuse = float("inf")
        self.await_quiet()
        if not faults:
            self.check_lazy_and_once()

    def _plan_fault(self):
        """Faults come after some events, not some time, so that they strike a busy cluster."""
        clock = self.world.clock

        def poll():
            if clock.events < due:
                clock.after(0.001 if clock.events > polled[0] + 1 else 0.02, poll)
                polled[0] = clock.events
            elif self._faults:
                self.strike(self._faults.pop())
                self._plan_fault()

        due, polled = clock.events + self.world.rng.randrange(400), [0]
        if self._faults:
            poll()

    def strike(self, fault):
        world, rng = self.world, self.world.rng
        rank = rng.choice(world.ranks)
        match fault:
            case "cut":
                world.cut(lambda _: rng.random() < 0.4)
            case "partition":
                names = [*range(world.npes), *(client.network.name for client in world.clients)]
                world.partition({name for name in names if rng.random() < 0.4}, world.outage())
            case "kill":
                world.crash(rank)
            case "fuse":  # It dies within one of its next operations on the disk.
                rank.drive.fuse = rng.randrange(6)
            case "kill all":
                for rank in world.ranks:
                    world.crash(rank, power=world.power_cuts)
            case "wipe" if all(rank.redundant for rank in world.ranks):
                world.wipe(rank)
            case "compact" if rank.node:
                rank.node.guarded(rank.node.compact)
            case "vanish" if len(world.clients) >= len(self.workloads):
                rng.choice(world.clients[: len(self.workloads)]).vanish()
            case _:
                return
        world.faults[fault] += 1

    # Checks

    def await_quiet(self):
        for _ in range(80):
            self.world.sleep(0.01 if _ < 2 else 0.25)
            if not (leftovers := self._leftovers()):
                return
        raise AssertionError(f"state is left over: {leftovers}")

    def _leftovers(self):
        world = self.world
        if len(world.nodes) < world.npes or any(client.network.alive for client in world.clients):
            return ["a node is down, or a client is still there"]
        clients = {client.network.sender for client in world.clients}
        excused, found = self._excused(), []
        for node in world.nodes:
            core, graph, peers = node.core, node.core.graph, node.core._peers.values()
            waits = [graph.blocked, graph.pulling, graph.undefined, graph._waiters, graph._watchers]
            waits += [peer._asked for peer in peers]
            transient = [core.shard.transient, core._trials.recipes]
            state = {
                "work": [graph.queue, graph.queued, core.shard.spawning],
                "waits": [set(addresses) - excused for addresses in waits],
                "transient": [] if excused else transient,
                "connections": [c.calls or c.demands or c.lent for c in core._connections.values()],
                "clients": [clients & core._connections.keys(), core._syncs.waiting],
                "peers": [
                    p._window.busy or p._deliveries or p._pings or p._downloads for p in peers
                ],
                "senders": [] if world.faults else [clients & core._senders._senders.keys()],
            }
            found += [(node.name, name, parts) for name, parts in state.items() if any(parts)]
        return found

    def _excused(self):
        """What may wait until it is deleted: a cycle, or a push whose client left mid-sentence."""
        cores = [node.core for node in self.world.nodes]
        waits = {a: core.graph.waits_of(a) for core in cores for a in core.graph.blocked}

        def reachable(roots):
            found = set()
            while roots := {source for root in roots for source in waits.get(root, ())} - found:
                found |= roots
            return found

        roots = {address for address in waits if address in reachable([address])}
        if not all(workload.finished for workload in self.workloads):
            roots.update(*(core._pushes.pending for core in cores))
        return roots | reachable(roots)

    def check_lazy_and_once(self):
        allowed = {salt: n for w in self.workloads for salt, n in w.allowed_runs.items()}
        for salt, runs in self.lab.runs.items():
            assert salt in allowed, f"kernel {salt} ran though nothing needed it"
            assert runs <= allowed[salt], f"kernel {salt} ran {runs} times"

    def audit(self):
        """Stop every node at once; then a new client must find all that was acknowledged."""

        def script(client):
            for workload in self.workloads:
                refs = list(workload.acknowledged)
                lost = [ref for ref in refs if not client.contains(ref)]
                assert not lost, f"an acknowledged key is lost: {lost}"
                for ref, value in zip(refs, client.fetch(refs), strict=True):
                    workload.check(ref, *workload.acknowledged[ref], value, world.amnesias)
                if workload.finished:
                    workload.client = client
                    workload.listing()
            assert client.fetch(list(self.winners)) == list(self.winners.values())
            client.close()

        world = self.world
        world.node_timeout, world.outage = 60, lambda: 0.001
        for rank in world.ranks:
            world.crash(rank, power=world.power_cuts)
        world.run(script)


def run_seed(seed, steps=STEPS):
    """Returns figures that sum the run up, and that the same seed must give again."""
    rng = random.Random(seed)
    scripts = [
        [(rng.choice(own), rng.getrandbits(32)) for _ in range(rng.randint(10, 30))]
        # Each client leaves out some kinds of step, so that the others meet more often.
        for own in ([s for s in steps if rng.random() < 0.6] for _ in range(rng.randint(1, 3)))
    ]
    with simulation(seed, rng.randint(2, 4), node_timeout=rng.choice([60, 60, 60, 0.5])) as world:
        world.power_cuts = rng.random() < 0.5
        world.delays = rng.choice([(), (0.01,), (0.01, 0.05), (0.01, 0.01, 0.05, 1.5)])
        faults = POWER_CUTS if world.power_cuts else CRASHES
        trial = Trial(world, scripts)
        try:
            trial.run((*faults, "vanish") if rng.random() < 0.3 else faults, rng.randint(1, 8))
            trial.audit()
        except BaseException as error:
            error.add_note(f"Replay it: python -m tests.sim.chaos {seed} 1")
            raise
    return world.faults + Counter(
        events=world.clock.events,
        kernels=trial.lab.runs.total(),
        acknowledged=sum(len(workload.acknowledged) for workload in trial.workloads),
        amnesias=world.amnesias,
    )


def main(first, count):
    logging.disable()
    began, totals, failed = time.process_time(), Counter(), []
    for done, seed in enumerate(range(first, first + count), 1):
        try:
            totals += run_seed(seed)
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            failed.append(seed)
        if done % 500 == 0 or done == count:
            seconds = time.process_time() - began
            print(f"{done:,} seeds in {seconds:.0f} s, {len(failed)} failed", flush=True)
    print(", ".join(f"{name}: {number:,}" for name, number in sorted(totals.items())))
    if failed:
        sys.exit(f"These seeds failed: {failed}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
