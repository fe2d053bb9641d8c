"""Streams that delay and break, and the network on which a real session runs."""

from collections import deque
from queue import Empty

from herds_proto.errors import Fault, NodeLost
from herds_server.core.core import FileMissing

_LINGER_S = 0.002


class Pipe:
    """One direction of a stream: late, but in order."""

    def __init__(self, world):
        self._world = world
        self._on_the_way = deque()

    def send(self, action, *args):
        self._on_the_way.append((action, args))
        self._world.clock.after(self._world.latency(), self._arrive)

    def lose_tail(self):
        for _ in range(self._world.rng.randint(0, len(self._on_the_way))):
            self._on_the_way.pop()

    def _arrive(self):
        if self._on_the_way:
            action, args = self._on_the_way.popleft()
            action(*args)


class Stream:
    """One connection. Each end learns in its own time that it has broken."""

    def __init__(self, link, node):
        self.link, self.node, self.world = link, node, link.world
        self.up, self.down = Pipe(self.world), Pipe(self.world)
        self.connection = None
        self.is_cut = self._writing = False
        self.world.streams[self] = None
        self.up.send(node.handle, self._open)

    def cut(self):
        if not self.is_cut:
            self.is_cut = True
            del self.world.streams[self]
            self.up.lose_tail()
            self.down.lose_tail()
            self.up.send(self.node.handle, self._close)
            self.down.send(self.link.ended, self)

    def send(self, batches, heard):
        if not self.is_cut:
            self.world.note_packet(self.link, sum(len(batch.operations) for batch in batches))
            self.up.send(self.node.handle, self._read, batches, heard)

    def _open(self):
        self.connection = self.node.core.open(self.link.sender, self._wake)
        self._wake()

    def _close(self):
        if self.connection:
            self.node.core.close(self.connection)

    def _read(self, batches, heard):
        # The files travel beside the stream, and a resend uploads them again.
        uploads = [file for batch in batches for file in batch.files if file.present]
        uploads = [self.node.files.add(file.digest) for file in uploads]
        try:
            pairs = [(batch.sequence, batch.operations) for batch in batches]
            self.node.core.receive(self.connection, pairs, heard)
        except FileMissing:
            self._close()

    def _wake(self):
        if not self._writing:
            self._writing = True
            self.world.clock.after(0, self._write)

    def _write(self):
        self._writing = False
        if self.connection.closed:
            self.cut()
        while not self.is_cut and (receipt := self.connection.take()):
            self.world.note_packet(self.link, len(receipt.replies))
            self.down.send(self.link.hear, self, receipt)


class Link:
    """Serves a `Line` or a `Peer` of `process`, as `herds_proto.link.stream.Stream` does."""

    def __init__(self, world, process, rank, sender, caller):
        self.world, self.process, self.rank = world, process, rank
        self.sender, self.caller = sender, caller
        self._stream = self._down_since = None
        self._welcomed = self._due = False
        self.wake()

    def wake(self, delay=0):
        if not self._due:
            self._due = True
            self.world.clock.after(delay, self.process.handle, self._pump)

    def hear(self, stream, receipt):
        if stream is self._stream:
            if not self._welcomed:
                self._welcomed, self._down_since = True, None
                self.wake()
            self.process.handle(self.caller.receive, receipt)

    def ended(self, stream):
        if stream is self._stream:
            welcomed, self._stream, self._welcomed = self._welcomed, None, False
            if welcomed:
                self.process.handle(self.caller.broken)
            self.wake(0.01)

    def download(self, files, done):
        def finish():
            node = self.world.reach(self.process, self.rank)
            if node is None:
                done(ConnectionError())
            elif all(node.files.has(file.digest) for file in files):
                for file in files:
                    self.process.files.add(file.digest)
                done(None)
            else:
                done(FileNotFoundError())

        self.world.clock.after(self.world.latency(), self.process.handle, finish)

    def _pump(self):
        self._due = False
        if self._welcomed:
            while (packet := self.caller.take())[0]:
                self._stream.send(*packet)
        elif self._stream is None:
            self._reconnect()

    def _reconnect(self):
        world = self.world
        if not self.caller.wanted:
            self._down_since = None
        elif node := world.reach(self.process, self.rank):
            self._stream = Stream(self, node)
        else:
            if self._down_since is None:
                self._down_since = world.clock.now
            down_s = world.clock.now - self._down_since
            if down_s >= world.node_timeout:
                self.caller.lost(Fault.of(NodeLost(f"PE {self.rank} is away")))
            self.wake(min(max(down_s / 2, 0.01), 0.25))


class Network:
    """What a `Session` runs on. Its blocking calls must be made by `task`."""

    def __init__(self, world, name, files):
        self.name, self.files = name, files
        self.sender = world.rng.randbytes(16)
        self.task = None
        self.alive = True
        self.world = world
        self._links = {}
        self._awaited = None

    def handle(self, action, *args):
        if self.alive:
            action(*args)
            if self._awaited is not None and not self._awaited.empty():
                self.task.resume()

    def close(self):
        self.alive = False
        self.world.cut(lambda stream: stream.link.process is self)

    def now(self):
        return self.world.clock.now

    def connect(self, line):
        self._links[line.pe] = Link(self.world, self, line.pe, self.sender, line)

    def wake(self, pe):
        self._links[pe].wake()

    def soon(self, callback):
        self.world.clock.after(_LINGER_S, self.handle, callback)

    def get(self, queue, timeout):
        if queue.empty() and timeout is not None:
            self.world.clock.after(timeout, self.task.resume)
        until = float("inf") if timeout is None else self.now() + timeout
        while queue.empty():
            if self.now() >= until:
                raise Empty
            self._awaited = queue
            self.task.pause()
            self._awaited = None
        return queue.get()

    def staging(self, pe):
        return self.files

    def upload(self, pe, files):
        """The stream carries them."""

    def download(self, pe, file, timeout):
        self.task.sleep(self.world.latency())
        node = self.world.reach(self, pe)
        if node is None or not node.files.has(file.digest):
            return False
        self.files.add(file.digest)
        return True
