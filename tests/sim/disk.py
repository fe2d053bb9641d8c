"""A disk in memory that can fill up, lose power and stop its process at any operation."""

import weakref
from pathlib import Path

from herds_proto.errors import OutOfSpace

SECTOR_BYTES = 32  # Small, so that short records tear too.


class Crash(BaseException):
    """The process died at this operation. Every later one raises too, until `Drive.revive`."""


class Drive:
    """One machine's storage: directories for journals, and a store of attached files."""

    def __init__(self, rng):
        self.rng = rng
        self.capacity = float("inf")
        self.fuse = float("inf")  # Operations left before a Crash.
        self.directories = {}
        self.stored = {}  # Digest of each attached file to whether it has been synced.
        self._attachments = weakref.WeakValueDictionary()

    def directory(self, name):
        return self.directories.setdefault(name, SimDisk(self, Path(name)))

    @property
    def used(self):
        return sum(len(f.data) for d in self.directories.values() for f in d.names.values())

    def operate(self):
        self.fuse -= 1
        if self.fuse < 0:
            raise Crash

    def revive(self):
        self.fuse = float("inf")
        self._attachments = weakref.WeakValueDictionary()

    def lose_power(self):
        """Keep what was synced, and a random part of the rest."""
        for directory in self.directories.values():
            directory.lose_power()
        kept = [d for d, synced in self.stored.items() if synced or self.rng.random() < 0.5]
        self.stored = dict.fromkeys(kept, True)

    def intern(self, digest, nbytes):
        return self._attachments.setdefault(digest, SimAttachment(self, digest, nbytes))

    def store(self, digest):
        self.stored.setdefault(digest, False)

    def collect(self):
        """Remove the attached files that nothing refers to."""
        self.stored = {d: synced for d, synced in self.stored.items() if d in self._attachments}


class SimAttachment:
    def __init__(self, drive, digest, nbytes):
        self._drive, self.digest, self.nbytes = drive, digest, nbytes

    @property
    def present(self):
        return self.digest in self._drive.stored

    def sync(self):
        self._drive.operate()
        self._drive.stored[self.digest] = True


class SimFile:
    def __init__(self, drive):
        self._drive = drive
        self.data = bytearray()
        self.synced = b""

    def size(self):
        return len(self.data)

    def read(self, offset, nbytes):
        return bytes(self.data[offset : offset + nbytes])

    def write(self, offset, data):
        drive = self._drive
        room = max(drive.capacity - drive.used, 0) + len(self.data) - offset
        fitting = data[: max(min(len(data), room), 0)]
        if drive.fuse == 0:  # The process dies inside this write.
            self._put(offset, fitting[: drive.rng.randint(0, len(fitting))])
        drive.operate()
        self._put(offset, fitting)
        if len(fitting) < len(data):
            raise OutOfSpace("the simulated disk is full")

    def truncate(self, size):
        self._drive.operate()
        self.data[:] = self.data[:size].ljust(size, b"\0")

    def sync(self):
        self._drive.operate()
        self.synced = bytes(self.data)

    def flip(self, offset):
        self.data[offset] ^= 1 << self._drive.rng.randrange(8)
        self.synced = bytes(self.data)

    def lose_power(self):
        rng, old, new = self._drive.rng, self.synced, bytes(self.data)
        size = rng.choice([len(old), len(new), rng.randint(*sorted((len(old), len(new))))])
        survival = rng.choice([0, 0.5, 0.9, 1])
        result = bytearray(old[:size].ljust(size, b"\0"))
        for start in range(0, min(size, len(new)), SECTOR_BYTES):
            sector = new[start : min(start + SECTOR_BYTES, size)]
            if rng.random() < survival:
                result[start : start + len(sector)] = sector
        self.data, self.synced = result, bytes(result)

    def _put(self, offset, data):
        if data:
            self.data += bytes(max(offset - len(self.data), 0))
            self.data[offset : offset + len(data)] = data


class SimDisk:
    def __init__(self, drive, path):
        self._drive, self.path = drive, path
        self.names = {}
        self._history = [{}]  # The names as last synced, and after each change since.

    def open(self, name):
        return self.names.get(name)

    def create(self, name):
        self._drive.operate()
        self.names[name] = SimFile(self._drive)
        self._history.append(dict(self.names))
        return self.names[name]

    def reserve(self, name, nbytes):
        if name in self.names and self.names[name].size() == nbytes:
            return True
        if self._drive.capacity - self._drive.used <= nbytes:
            return False
        file = self.create(name)
        file.write(0, bytes(nbytes))
        file.sync()
        return True

    def rename(self, old, new):
        self._drive.operate()
        self.names[new] = self.names.pop(old)
        self._history.append(dict(self.names))

    def remove(self, name):
        self._drive.operate()
        self.names.pop(name, None)
        self._history.append(dict(self.names))

    def sync(self):
        self._drive.operate()
        self._history = [dict(self.names)]

    def lose_power(self):
        self.names = dict(self._drive.rng.choice(self._history))
        self._history = [dict(self.names)]
        for file in self.names.values():
            file.lose_power()
