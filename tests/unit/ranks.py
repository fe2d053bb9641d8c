"""Ranks as threads over an in-memory mailbox, taking turns in a seeded order.

Only one rank runs at a time, so a run repeats exactly and a deadlock is seen at once. Links have
very different speeds, and a slow rank gets a turn only when no other can move.
"""

import random
import threading
from collections import defaultdict, deque

import msgspec

from herds.program.mailbox import LETTER_BYTES_MAX, Letter
from herds.program.team import Team


class Aborted(BaseException):
    pass


class Deadlock(Exception):
    pass


class Rank(Team):
    def __init__(self, mailbox):
        super().__init__(mailbox)
        self.pe, self.npes, self.mailbox = mailbox.pe, mailbox.npes, mailbox


class MemoryMailbox:
    def __init__(self, network, pe):
        self.network, self.pe, self.npes = network, pe, network.npes
        self.letters_sent = self.bytes_sent = self.publishes = 0
        self.turn = threading.Semaphore(0)
        self.queues = defaultdict(deque)
        self.blocked = False
        self.delivered = None

    def send(self, pe, header, buffers=()):
        assert pe != self.pe and 0 <= pe < self.npes
        assert all(buffer.c_contiguous for buffer in buffers)
        size = sum(buffer.nbytes for buffer in buffers)
        assert size <= LETTER_BYTES_MAX
        self.letters_sent += 1
        self.bytes_sent += size
        header = msgspec.msgpack.decode(msgspec.msgpack.encode(header))
        unaligned = [memoryview(b"".join([b"?", buffer]))[1:] for buffer in buffers]
        self.network.mailboxes[pe].queues[self.pe].append(Letter(self.pe, header, unaligned))

    def receive(self, *, block):
        self.blocked = block
        self.network.pass_turn()
        self.wait_for_turn()
        letter, self.delivered = self.delivered, None
        return letter

    def publish(self):
        self.publishes += 1

    def wait_for_turn(self):
        self.turn.acquire()
        if self.network.error:
            raise Aborted


class Network:
    def __init__(self, npes, seed, slow):
        self.npes, self.slow = npes, slow
        self.random = random.Random(seed)
        self.speeds = defaultdict(lambda: self.random.choice([0.002, 0.1, 1, 1]))
        self.mailboxes = [MemoryMailbox(self, pe) for pe in range(npes)]
        self.running = list(self.mailboxes)
        self.error = None

    def pass_turn(self):
        moves = [(box, None) for box in self.running if not box.blocked]
        moves += [(box, pe) for box in self.running for pe, queue in box.queues.items() if queue]
        moves = [move for move in moves if move[0].pe != self.slow] or moves
        if not moves:
            if self.running:
                self.abort(Deadlock([box.pe for box in self.running]))
            return
        weights = [self.speeds[box.pe, source] for box, source in moves]
        [(box, source)] = self.random.choices(moves, weights)
        if source is not None:
            box.delivered = box.queues[source].popleft()
        box.turn.release()

    def abort(self, error):
        self.error = self.error or error
        for box in self.mailboxes:
            box.turn.release(1 << 10)


def run(npes, program, *args, seed=0, slow=None):
    """The results by rank of `program(ctx, *args)`; raises the first error of any rank."""
    network = Network(npes, seed, slow)
    results = [None] * npes

    def main(box):
        try:
            box.wait_for_turn()
            box.delivered, first = None, box.delivered
            if first:
                box.queues[first.source].appendleft(first)
            ctx = Rank(box)
            results[box.pe] = program(ctx, *args)
            ctx.finish()
            network.running.remove(box)
            network.pass_turn()
        except BaseException as error:
            network.abort(error)

    threads = [threading.Thread(target=main, args=[box], daemon=True) for box in network.mailboxes]
    for thread in threads:
        thread.start()
    network.pass_turn()
    for thread in threads:
        thread.join()
    if network.error:
        raise network.error
    return results
