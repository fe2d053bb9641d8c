"""Counts messages and buffers in a simulated cluster that is too large to run for real.

python -m tests.sim.crowd [NPES]
"""

import sys
from collections import Counter, deque

import numpy as np

from herds.program.context import ProgramContext
from herds.program.mailbox import Letter
from herds_proto import ops
from tests.sim.node import Node
from tests.sim.world import HANG_S, Client, World, simulation

MIB = 1 << 20
_FLOOD_BYTES = 64 * MIB


class Crowd(World):
    """A world that runs programs, and counts the packets that go either way on its links."""

    def __init__(self, seed, npes):
        self.packets = Counter()  # By the name of the link's caller.
        self.mailboxes = {}
        super().__init__(seed, npes, node_kind=_PostOffice)
        assert self.clock.run(lambda: all(rank.redundant for rank in self.ranks), 10)

    def note_packet(self, link, nbytes):
        self.packets[link.process.name] += 1

    def run_program(self, program):
        def script(client):
            program(ProgramContext(client._session, self.mailboxes[client.pe]))

        self.mailboxes = {pe: _Mailbox(Client(self, script, pe)) for pe in range(self.npes)}
        for mailbox in self.mailboxes.values():
            task = mailbox.client.task
            assert self.clock.run(lambda task=task: task.done, HANG_S), "a rank hangs"


class _PostOffice(Node):
    def program(self, connection, mail):
        self.world.mailboxes[self.name].deliver(Letter(mail.source, mail.header, mail.buffers))


class _Mailbox:
    """Counts a letter's bytes against both ends, from its sending until it is read."""

    def __init__(self, client):
        self.client, self.pe, self.npes = client, client.pe, client.npes
        self.publish = client._session.publish
        self.letters_sent = 0
        self.unread, self.peak = Counter(), Counter()  # Bytes that go "out" and come "in".
        self._world = client.network.world
        self._letters = deque()
        self._waiting = False

    def send(self, pe, header, buffers=()):
        self.letters_sent += 1
        self._count(self.pe, pe, sum(buffer.nbytes for buffer in buffers))
        self.client._session.tell(pe, ops.Mail(0, self.pe, 0, header, list(buffers)))

    def deliver(self, letter):
        self._letters.append(letter)
        if self._waiting:
            self._waiting = False
            self._world.clock.after(0, self.client.task.resume)

    def receive(self, *, block):
        while block and not self._letters:
            self._waiting = True
            self.client.task.pause()
        if not self._letters:
            return None
        letter = self._letters.popleft()
        self._count(letter.source, self.pe, -sum(buffer.nbytes for buffer in letter.buffers))
        return letter

    def _count(self, source, target, nbytes):
        for pe, way in ((source, "out"), (target, "in")):
            mailbox = self._world.mailboxes[pe]
            mailbox.unread[way] += nbytes
            mailbox.peak[way] = max(mailbox.peak[way], mailbox.unread[way])


def client_region(world, keys_each):
    """The packets that a client's region takes on open links, with this many keys on each PE."""
    figures = []

    def script(client):
        for version in range(2):
            before = world.packets.total()
            keys = [(f"client {keys_each}", i, version) for i in range(keys_each * world.npes)]
            with client.comm_region():
                refs = [client.transform(key, abs, args=(-key[1],)) for key in keys]
            figures.append(world.packets.total() - before)
        assert client.fetch(refs) == list(range(len(refs)))
        client.close()

    world.run(script)
    return figures[-1]


def program_region(world):
    """The most letters and packets of any rank, if each defines a key on the next one."""
    figures = []

    def program(ctx):
        mailbox = world.mailboxes[ctx.pe]

        def counts():
            return np.array([mailbox.letters_sent, world.packets[mailbox.client.network.name]])

        for version in range(2):
            before = counts()
            with ctx.comm_region():
                key = ("ring", 0, version)
                ctx.transform(key, abs, args=(-ctx.pe,), pe=(ctx.pe + 1) % ctx.npes)
        figures.append(counts() - before)
        assert ctx.fetch(key) == (ctx.pe - 1) % ctx.npes

    world.run_program(program)
    return np.max(figures, axis=0)


def flood(world, way, nbytes=_FLOOD_BYTES):
    """The most bytes that wait, if rank 0 pushes "out" to all, or all push "in" to it.

    The receivers are slow, so that the senders use all of their credit.
    """
    rows, received = nbytes // 8, Counter()

    def program(ctx):
        def handle(column):
            received[ctx.pe] += len(column)
            world.mailboxes[ctx.pe].client.task.sleep(0.01 if way == "out" else 0.0001)

        with ctx.conveyor(handle) as conveyor:
            if way == "in":
                conveyor.push(0, np.arange(rows // ctx.npes))
            elif ctx.pe == 0:
                column = np.arange(rows // ctx.npes * ctx.npes)
                conveyor.push(column % ctx.npes, column)

    world.run_program(program)
    assert received.total() == rows // world.npes * world.npes
    return world.mailboxes[0].peak[way]


def main(npes=672):
    with simulation(0, npes, Crowd) as world:
        for keys_each in (1, 100):
            packets = client_region(world, keys_each)
            print(f"a client's region, {keys_each} keys a PE: {packets:,} packets", flush=True)
        letters, packets = program_region(world)
        print(f"a program's region: at most {letters} letters and {packets} packets a rank")
        for way in ("out", "in"):
            peak = flood(world, way) / MIB
            print(f"{_FLOOD_BYTES // MIB} MiB of rows {way}: at most {peak:.1f} MiB wait")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
