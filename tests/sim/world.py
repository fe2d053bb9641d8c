"""A cluster and its clients in one thread, and the faults that can befall them."""

import contextlib
import gc
from collections import Counter
from unittest import mock

from greenlet import GreenletExit

from herds.calls import Context
from herds.session.session import Session
from herds_proto.values import stored
from herds_server.worker import Interrupted
from tests.sim.clock import Clock, Task
from tests.sim.disk import Crash, Drive
from tests.sim.files import SimFiles
from tests.sim.network import Network
from tests.sim.node import Node, Rank

LARGE_BYTES_MIN = 4096
HANG_S = 300


class Client(Context):
    """What `herds.Cluster` is on a real network. It runs `script(client)` as a task."""

    def __init__(self, world, script, pe=None):
        super().__init__(world.npes, pe)
        files = SimFiles(Drive(world.rng), world.contents)
        self.network = Network(world, f"client {len(world.clients)}", files)
        self._session = Session(world.npes, self.network)
        self.task = self.network.task = Task(world.clock, script, self)
        world.clients.append(self)

    def close(self):
        self.flush()
        self._session.say_goodbye(0.5)
        self.network.close()

    def vanish(self):
        self.network.close()
        self.task.throw(GreenletExit)


class World:
    def __init__(self, seed, npes, *, node_timeout=60, node_kind=Node):
        self.clock = Clock(seed)
        self.rng, self.npes, self.node_timeout = self.clock.rng, npes, node_timeout
        self.delays = ()  # How late, in seconds, the occasional late message can be.
        self.power_cuts = False  # Whether a crash may also lose unsynced writes.
        self.amnesias = 0  # Restarts without a committed record, which neither disk had synced.
        self.faults = Counter()
        self.contents, self.streams, self.clients = {}, {}, []
        self._partitions, self._node_kind = [], node_kind
        self.ranks = [Rank(self, number) for number in range(npes)]
        for rank in self.ranks:
            self.start(rank)

    @property
    def nodes(self):
        return [rank.node for rank in self.ranks if rank.node and rank.node.core]

    def run(self, *scripts):
        """Run a new client for each script, until all clients have ended."""
        tasks = [Client(self, script).task for script in scripts]
        for task in tasks:
            assert self.clock.run(lambda task=task: task.done, HANG_S), "a client hangs"

    def sleep(self, seconds):
        self.clock.run(lambda: False, seconds)

    # The network

    def latency(self):
        draw = self.rng.random()
        if draw < 0.04 and self.delays:
            return self.rng.choice(self.delays) * self.rng.random()
        return 0.00002 + 0.0005 * draw * draw

    def note_packet(self, link, nbytes):
        """For a subclass that counts."""

    def reach(self, process, number):
        node = self.ranks[number].node
        return node if node and node.core and not self.is_severed(process.name, number) else None

    def is_severed(self, a, b):
        return any((a in side) != (b in side) for side in self._partitions)

    def cut(self, condition):
        for stream in list(filter(condition, self.streams)):
            stream.cut()

    # Faults

    def partition(self, side, seconds):
        self._partitions.append(side)
        self.cut(lambda stream: self.is_severed(stream.link.process.name, stream.node.name))
        self.clock.after(seconds, self._partitions.remove, side)

    def crash(self, rank, *, power=None):
        if node := rank.node:
            rank.node = None
            node.kill()
            self.clock.after(self.outage(), self.start, rank)
        if self.power_cuts and self.rng.random() < 0.5 if power is None else power:
            rank.drive.lose_power()
            rank.lost_unsynced_writes = True

    def wipe(self, rank):
        self.crash(rank, power=True)
        rank.drive = Drive(self.rng)
        rank.redundant = rank.previous.redundant = False

    def outage(self):
        return self.rng.choice([0.002, 0.02, 0.02, 0.2, 1.5]) * self.rng.random()

    def start(self, rank):
        try:
            rank.node = self._node_kind(rank)
        except Crash:
            rank.drive.revive()
            self.clock.after(self.outage(), self.start, rank)

    def end(self):
        for client in self.clients:
            client.vanish()
        for node in self.nodes:
            for task in list(node._tasks.values()):
                task.throw(Interrupted)


@contextlib.contextmanager
def simulation(seed, npes, kind=World, **options):
    """A world in which small arrays are files, and no collector decides when one is let go."""
    gc.disable()
    world = kind(seed, npes, **options)
    try:
        with mock.patch.object(stored, "LARGE_BYTES_MIN", LARGE_BYTES_MIN):
            yield world
    finally:
        world.end()
        gc.enable()
