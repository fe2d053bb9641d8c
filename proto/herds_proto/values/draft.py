"""Writes a large value into its file and takes its checksum, on several threads."""

from __future__ import annotations

import contextlib
import errno
import functools
import mmap
import operator
import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from herds_proto.values.checksum import BLOCK_BYTES, Checksum, Extent, cut
from herds_proto.values.disk import OpenFile, advise, space_checked

T = TypeVar("T")

_SHARED_BYTES_MIN = 6 << 20  # Not the 4 MiB blocks of a map, which keeps all cores busy anyway.
_HELPERS = min(len(os.sched_getaffinity(0)) - 1, 3)  # More would only wait for memory.
_MADV_POPULATE_WRITE = 23
_STAT_BLOCK_BYTES = 512
_HEADER_BYTES_MAX = 4096


class Draft:
    """A file of a known size that is being written and checksummed."""

    def __init__(self, file: OpenFile, path: str | None, nbytes: int) -> None:
        self._file = file
        self.fd = fd = file.fd
        self.path = path
        self.nbytes = nbytes
        self._written = 0
        self._checksum = Checksum()
        status = os.fstat(fd)
        self._has_pages = status.st_size > 0
        is_allocated = self._has_pages and status.st_blocks * _STAT_BLOCK_BYTES >= nbytes
        if not is_allocated and (disk := os.fstatvfs(fd)).f_blocks:  # One in memory has no disk.
            # A failing fallocate first fills the disk, which would fail other writers meanwhile.
            if nbytes > disk.f_bavail * disk.f_frsize:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(fd, 0, nbytes)  # Writing is a third faster into reserved space.

    def append(self, piece: bytes | memoryview) -> None:
        start, end = self._written, self._written + len(piece)
        if end > self.nbytes:
            raise ValueError(f"more bytes arrived than the {self.nbytes} announced")
        blocks = cut(start, memoryview(piece))  # Only aligned ones get huge pages.
        is_header = start == 0 < end <= _HEADER_BYTES_MAX
        with space_checked(self.nbytes):
            if is_header and not self._has_pages and self.nbytes > BLOCK_BYTES and _HELPERS:
                self._fill(blocks[0])  # Writing a header would leave its block in small pages.
            elif len(piece) < _SHARED_BYTES_MIN or not _HELPERS:
                for block in blocks:
                    self._write(block)
            elif self._has_pages and advise(self._pages()[start:end], _MADV_POPULATE_WRITE):
                self._overwrite((start, memoryview(piece)), blocks)
            else:
                self._pages()  # Now, or two helpers might each map them.
                self._share(blocks, self._write, self._fill)
        self._written = end

    def _pages(self) -> NDArray[np.uint8]:
        return self._file.map(self.nbytes)

    def _write(self, extent: Extent) -> None:
        (offset, block), done = extent, 0
        while done < len(block):
            done += os.pwrite(self.fd, block[done:], offset + done)
        self._checksum.add_within_block(extent)  # It is in cache, and so almost free.

    def _fill(self, extent: Extent) -> None:
        """Writes to one file take turns, so a helper copies into new pages, though it is slower."""
        offset, block = extent
        target = self._pages()[offset : offset + len(block)]
        if advise(target, _MADV_POPULATE_WRITE):
            target[:] = block
            self._checksum.add_within_block(extent)
            advise(target, mmap.MADV_DONTNEED)  # Or a value of any size would count as our memory.
        else:
            self._write(extent)

    def _overwrite(self, extent: Extent, blocks: deque[Extent]) -> None:
        """Half of the threads copy, each in one long run, since those bypass the caches."""
        pages, run_bytes = self._pages(), -(-self.nbytes // ((_HELPERS + 1) // 2))
        first, *others = [
            functools.partial(pages.__setitem__, slice(offset, offset + len(run)), run)
            for offset, run in cut(*extent, run_bytes)
        ]
        sums = [
            functools.partial(self._checksum.add_within_block, block) for block in reversed(blocks)
        ]
        self._share(deque([first, *sums, *others]), operator.call, operator.call)

    def _share(
        self, work: deque[T], ours: Callable[[T], None], theirs: Callable[[T], None]
    ) -> None:
        """We work from the front, and helpers from the back."""
        total, outcomes = len(work), SimpleQueue[Exception | None]()

        def report(item: T) -> None:
            try:
                theirs(item)
            except Exception as error:
                outcomes.put(error)
            else:
                outcomes.put(None)

        self._file.is_being_written = True  # It stays so if we leave early, as on Ctrl-C.
        try:
            for jobs in _helpers(os.getpid()):
                jobs.put(functools.partial(_drain, work.pop, report))
            for _ in range(total - _drain(work.popleft, ours)):
                if error := outcomes.get():
                    raise error
        finally:
            work.clear()
        self._file.is_being_written = False

    def digest(self) -> str:
        if self._written != self.nbytes:
            raise ValueError(f"only {self._written} of {self.nbytes} bytes arrived")
        return self._checksum.digest()


@functools.cache
def _helpers(pid: int) -> list[SimpleQueue[Callable[[], object]]]:
    """The queue of jobs, once for each thread that serves it.

    Not an executor: its locks are taken in Python, and Ctrl-C can leave one held for ever.
    """
    jobs, helpers = SimpleQueue[Callable[[], object]](), []

    def serve() -> None:
        while True:
            jobs.get()()

    with contextlib.suppress(RuntimeError):  # No thread starts as a script ends. We do without.
        for _ in range(_HELPERS):
            threading.Thread(target=serve, name="herds-copy", daemon=True).start()
            helpers.append(jobs)
    return helpers


def _drain(take: Callable[[], T], do: Callable[[T], None]) -> int:
    """Work until nothing is left, and count the items."""
    count = 0
    while True:
        try:
            item = take()
        except IndexError:
            return count
        do(item)
        count += 1
