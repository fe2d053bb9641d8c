"""One life of a node: the real core, evaluator and journal, driven as `herds_server.node` does."""

import contextlib

from herds.kernel import current
from herds_proto.values import Codec
from herds_server.core.core import Core
from herds_server.evaluation.evaluator import Evaluator
from herds_server.storage.holder import Holder
from herds_server.storage.journal import Journal
from herds_server.storage.log import FRAME_BYTES
from herds_server.worker import Interrupted
from tests.sim.clock import Task
from tests.sim.disk import Crash, Drive
from tests.sim.files import SimFiles
from tests.sim.journals import HolderEnd, OwnerEnd
from tests.sim.network import Link

_TICK_S = 0.25
_EPOCH_RECORD_BYTES = FRAME_BYTES + 8


class Rank:
    """What outlives a node: its drive, and the pairing of its journal with the next rank's."""

    stormy = False

    def __init__(self, world, number):
        self.world, self.rng, self.number = world, world.rng, number
        self.drive = Drive(self.rng)
        self.node = self.holder = None
        self.streams = []
        self.committed = 0  # How much of the journal the last life may have spoken of.
        self.lost_unsynced_writes = False
        self.redundant = False  # Whether either of its journal's two disks may fail.
        self._due = False

    @property
    def next(self):
        return self.world.ranks[(self.number + 1) % self.world.npes]

    @property
    def previous(self):
        return self.world.ranks[self.number - 1]

    @property
    def holder_drive(self):
        return self.next.drive

    def stir(self):
        """Step both ends of the journal until neither has anything to do."""
        if not self._due:
            self._due = True
            self.world.clock.after(self.world.latency(), self._step)

    def _step(self):
        self._due = False
        if self.holder:
            self.next.node.guarded(self._step_holder)
        if self.node:
            self.node.guarded(self.node.journal.step)

    def _step_holder(self):
        holder = self.holder
        if any([holder.step_sync(), *map(holder.serve, list(self.streams))]):
            self.stir()


class NodeJournal(OwnerEnd):
    """The `Journal` that the core asks for, as `Durability` is on a real node."""

    full = False

    def __init__(self, node):
        super().__init__(node.rank, node.rank.drive)
        self.node = node
        self.journal = _load(node.rank, "data", node.name)
        self._down_since = None

    epoch = property(lambda self: self.journal.promised)
    written = property(lambda self: self.role.written)
    committed = property(lambda self: self.role.committed)
    durable = property(lambda self: self.role.durable)
    journal_bytes = property(lambda self: self.role.log.size)
    copy_state = property(lambda self: self.role.feed.state)

    @property
    def copy_down_s(self):
        return 0 if self._down_since is None else self.node.world.clock.now - self._down_since

    def append(self, payload, attached=()):
        self.pair.stir()
        return self.role.append(payload, self.attachments(attached))

    def attachments(self, files):
        return [self.drive.intern(file.digest, file.nbytes) for file in files]

    def sync(self):
        self.role.request_sync()
        self.pair.stir()

    def started(self, payloads):
        self.node.recover(payloads)

    def step(self):
        rank = self.pair
        cut_off = self.node.world.is_severed(rank.number, rank.next.number)
        if cut_off and not self.cut_off:
            self.hang_up()
        self.cut_off = cut_off
        if self.role is None:
            if self.recover():
                rank.stir()
            return
        role, before = self.role, (self.committed, self.durable)
        if any([self.step_sync(), self.step_compaction(), self.talk()]):
            rank.stir()
        role.advance()
        if role.feed.available:
            self._down_since = None
        elif self._down_since is None:
            self._down_since = self.node.world.clock.now
        if self.stream in rank.streams:
            rank.redundant |= role.feed.synced >= max(role.durable, 1)
        if before != (self.committed, self.durable):
            self.node.core.turn()


class Node:
    def __init__(self, rank):
        self.rank, self.world, self.name = rank, rank.world, rank.number
        self.alive = True
        self.core = None
        self.files = SimFiles(rank.drive, self.world.contents)
        self._evaluators = {}
        self._tasks = {}
        self._ticks = 0
        self._garbage = set()
        self.journal = NodeJournal(self)
        previous = rank.previous
        holder = HolderEnd(previous, rank.drive)
        holder.role = Holder(_load(rank, "copy", previous.number), rank.drive.intern)
        previous.holder = holder
        rank.stir()
        previous.stir()
        self.world.clock.after(self.world.rng.uniform(0, _TICK_S), self.guarded, self._tick)

    def recover(self, payloads):
        world, rank = self.world, self.rank
        if self.journal.written - _EPOCH_RECORD_BYTES < rank.committed:
            assert rank.lost_unsynced_writes, "a committed record is lost"
            world.amnesias += 1
        rank.lost_unsynced_writes = False
        self.core = Core(
            self.name,
            world.npes,
            host=self,
            journal=self.journal,
            codec=Codec(self.files),
            node_timeout=world.node_timeout,
            keys_max=1 << 30,
        )
        self.core.recover(payloads)
        self.core.turn()

    def guarded(self, action, *args):
        if self.alive:
            try:
                action(*args)
            except Crash:
                self.world.crash(self.rank)

    def handle(self, action, *args):
        """Report an event to the core."""
        self.guarded(action, *args)
        self.guarded(self.core.turn)

    def kill(self):
        self.alive = False
        journal, rank = self.journal, self.rank
        if self.core:
            rank.committed = journal.committed
        rank.drive.fuse = -1
        with contextlib.suppress(Crash, AttributeError):
            journal.compaction.close()
        rank.drive.revive()
        journal.hang_up()
        rank.previous.holder.hang_up()
        rank.stir()
        rank.previous.stir()
        for task in list(self._tasks.values()):
            self.world.clock.after(0, task.throw, Interrupted)
        self.world.cut(lambda stream: self in (stream.node, stream.link.process))

    def compact(self):
        journal = self.journal
        if self.core and journal.compaction is None and journal.journal.draft is None:
            pages = ((page, journal.attachments(files)) for page, files in self.core.snapshot())
            journal.compaction = journal.role.compact(pages)
            self.rank.stir()

    def _tick(self):
        self.world.clock.after(_TICK_S, self.guarded, self._tick)
        self.rank.previous.holder.role.tick(_TICK_S)
        self.rank.stir()
        self.rank.previous.stir()
        if self.core:
            self.journal.role.tick(_TICK_S)
            self._ticks += 1
            if self._ticks % 2 == 0:
                self.core.tick()
                self._collect_files()
            self.core.turn()

    def _collect_files(self):
        def collect():
            self._garbage.difference_update(digests)
            held = self.rank.previous.holder.role.held
            for digest in set(digests).intersection(self.files.unreferenced()) - held.keys():
                if digest not in self.journal.role.log.files:
                    del self.rank.drive.stored[digest]

        held = self.rank.previous.holder.role.held
        if digests := [d for d in self.files.unreferenced() if d not in {*self._garbage, *held}]:
            self._garbage.update(digests)
            self.core.turn()
            self.journal.role.release(digests)
            self.core.gate.once_durable.append(collect)

    # The core's host

    def connect(self, peer):
        return Link(self.world, self, peer.rank, self.world.rng.randbytes(16), peer)

    def execute(self, plan):
        plan.outcomes = _Outcomes(self, plan)
        self._tasks[plan] = Task(self.world.clock, self._evaluate, plan)

    def interrupt(self, plan):
        self.world.clock.after(0, self._tasks[plan].throw, Interrupted)

    def _evaluate(self, plan):
        core = self.core
        if plan.errand not in self._evaluators:
            self._evaluators[plan.errand] = Evaluator(
                core.shard, self.world.npes, self.files, core.tally, bytearray(256)
            )
        with contextlib.suppress(Interrupted):
            if self.alive:
                self._evaluators[plan.errand].run(plan)
        self.world.clock.after(0, self.handle, self._finish, plan)

    def _finish(self, plan):
        del self._tasks[plan]
        plan.finished = True
        self.core.collect(plan)


class _Outcomes(list):
    """Pauses the evaluator as if in a kernel, so that other events come between its recipes."""

    def __init__(self, node, plan):
        self._node, self._plan = node, plan

    def append(self, outcome):
        node, world = self._node, self._node.world
        if world.rng.random() < 0.4:
            context = current.context
            world.clock.after(world.latency(), node.handle, node.core.collect, self._plan)
            node._tasks[self._plan].sleep(world.latency())
            current.context = context
        super().append(outcome)


def _load(rank, directory, owner):
    disk = rank.drive.directory(directory)
    return Journal(disk, owner, rank.world.npes, scratch=False, ballast_bytes=16)
