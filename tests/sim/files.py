"""Large values whose files are entries of a simulated drive."""

import xxhash

from herds_proto.values import FileStore


class SimFiles(FileStore):
    """`contents` has the bytes of every digest in the world; the drive says which are here."""

    def __init__(self, drive, contents):
        super().__init__(None)
        self._drive, self._contents = drive, contents

    def intern(self, digest, nbytes):
        large = super().intern(digest, nbytes)
        if digest in self._drive.stored:
            large._anonymous = memoryview(self._contents[digest])
        return large

    def write(self, pieces, nbytes):
        content = b"".join(map(bytes, pieces))
        digest = xxhash.xxh3_128_hexdigest(content)
        self._contents[digest] = content
        return self.add(digest)

    def add(self, digest):
        self._drive.store(digest)
        return self.intern(digest, len(self._contents[digest]))

    def has(self, digest):
        return digest in self._drive.stored

    def unreferenced(self):
        with self._lock:
            self._note_deaths()
        return [digest for digest in self._drive.stored if digest not in self._live]
