"""Writes a large value into its file, taking the checksum while each part is in cache."""

from __future__ import annotations

import contextlib
import errno
import functools
import mmap
import os
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from herds_proto.values.checksum import Checksum, Extent, cut
from herds_proto.values.disk import OpenFile, advise, space_checked

_SHARED_BYTES_MIN = 4 << 20
_HELPERS = min(len(os.sched_getaffinity(0)) - 1, 3)  # More would only wait for memory.
_CACHED_BYTES = 512 << 10  # So much is still in the core's own cache for its checksum.
_MADV_POPULATE_WRITE = 23

_Write = Callable[[int, memoryview], None]


class Draft:
    """A file of a known size that is being written and checksummed."""

    def __init__(self, file: OpenFile, path: Path | None, nbytes: int) -> None:
        self._file = file
        self.fd = fd = file.fd
        self.path = path
        self.nbytes = nbytes
        self._written = 0
        self._has_pages = os.fstat(fd).st_size > 0
        self._checksum = Checksum()
        disk = os.fstatvfs(fd)
        if disk.f_blocks:  # A file in memory has no disk.
            # A failing fallocate first fills the disk, which would fail other writers meanwhile.
            if nbytes > disk.f_bavail * disk.f_frsize:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(fd, 0, nbytes)  # Writing is a third faster into reserved space.

    def append(self, piece: bytes | memoryview) -> None:
        if self._written + len(piece) > self.nbytes:
            raise ValueError(f"more bytes arrived than the {self.nbytes} announced")
        blocks = cut(self._written, memoryview(piece))  # Only aligned ones get huge pages.
        with space_checked(self.nbytes):
            if len(piece) < _SHARED_BYTES_MIN:
                _drain(blocks.popleft, self._write)
            else:
                self._share(blocks)
        self._written += len(piece)

    def _write(self, offset: int, block: memoryview) -> None:
        done = 0
        while done < len(block):
            done += os.pwrite(self.fd, block[done:], offset + done)
        self._checksum.add(offset, block)  # It is in cache, and so almost free.

    def _share(self, blocks: deque[Extent]) -> None:
        """We work from the front, and helpers from the back.

        Writes to one file take turns, so helpers copy into a mapping. For new pages that is slower,
        as the kernel zeroes them first.
        """
        pages = self._file.map(self.nbytes)

        def copy(offset: int, block: memoryview) -> None:
            target = pages[offset : offset + len(block)]
            if not advise(target, _MADV_POPULATE_WRITE):
                self._write(offset, block)
                return
            for start, part in cut(offset, block, _CACHED_BYTES):
                pages[start : start + len(part)] = part
                self._checksum.add(start, part)
            if not self._has_pages:  # Or a value of any size would count as our memory.
                advise(target, mmap.MADV_DONTNEED)

        total, outcomes = len(blocks), SimpleQueue[Exception | None]()
        self._file.is_being_written = True  # It stays so if we leave early, as on Ctrl-C.
        try:
            for _ in range(_HELPERS):
                _helpers(os.getpid()).put(functools.partial(_help, blocks, copy, outcomes))
            own = _drain(blocks.popleft, copy if self._has_pages else self._write)
            for _ in range(total - own):
                if error := outcomes.get():
                    raise error
        finally:
            blocks.clear()
        self._file.is_being_written = False

    def digest(self) -> str:
        if self._written != self.nbytes:
            raise ValueError(f"only {self._written} of {self.nbytes} bytes arrived")
        return self._checksum.digest()


@functools.cache
def _helpers(pid: int) -> SimpleQueue[Callable[[], None]]:
    """Not an executor: its locks are taken in Python, and Ctrl-C can leave one held for ever."""
    jobs = SimpleQueue[Callable[[], None]]()

    def serve() -> None:
        while True:
            jobs.get()()

    with contextlib.suppress(RuntimeError):  # No thread starts as a script ends. We do without.
        for _ in range(_HELPERS):
            threading.Thread(target=serve, name="herds-copy", daemon=True).start()
    return jobs


def _help(blocks: deque[Extent], write: _Write, outcomes: SimpleQueue[Exception | None]) -> None:
    def report(offset: int, block: memoryview) -> None:
        try:
            write(offset, block)
        except Exception as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    _drain(blocks.pop, report)


def _drain(take: Callable[[], Extent], write: _Write) -> int:
    """Write blocks until none is left, and count them."""
    count = 0
    while True:
        try:
            extent = take()
        except IndexError:
            return count
        write(*extent)
        count += 1
