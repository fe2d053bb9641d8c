"""The system calls behind a large value: one copy to write it, none to read or share it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from herds_proto.errors import OutOfSpace

MAP_BYTES_MIN = 1 << 20  # A process gets about 65,000 mappings; smaller files are just read.

_BLOCK_BYTES = 2 << 20  # A huge page.
_TWO_THREADS_BYTES_MIN = 16 << 20
_ALIASED_BYTES = 1024
_MADV_POPULATE_WRITE = 23
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses a file that is larger than memory.
_MAP_FAILED = -1
_MFD_CLOEXEC = 1

_Block = tuple[int, memoryview]  # An offset in a file, and what goes there.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_libc.mmap.restype = c_ssize_t
_libc.munmap.argtypes = (c_void_p, c_size_t)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)


class _Mapping:
    """Owns mapped pages, and returns them when the last array over them dies.

    Before Python 3.13 the `mmap` module keeps a descriptor open for each mapping, so about a
    thousand live values would exhaust a process. A mapping made through libc needs none.
    """

    _unmap = _libc.munmap  # Module globals may be gone when `__del__` runs at exit.

    def __init__(self, address: int, nbytes: int) -> None:
        self._extent = address, nbytes
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }

    def __del__(self) -> None:
        self._unmap(*self._extent)


def memory_file() -> int:
    """Open a new file without a name. conda's Pythons are built without `os.memfd_create`."""
    fd: int = _libc.memfd_create(b"herds-value", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def private_view(fd: int, nbytes: int) -> memoryview:
    """The file's bytes, aligned and writable. Writes reach neither the file nor other views."""
    if (found := os.fstat(fd).st_size) != nbytes:  # Touching a page past the end is a SIGBUS.
        raise FileNotFoundError(f"a value's file is damaged: it has {found} bytes, not {nbytes}")
    if nbytes < MAP_BYTES_MIN:
        view = np.empty(nbytes, np.uint8).data
        os.preadv(fd, [view], 0)
        return view
    return _map(fd, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE).data


def _map(fd: int, nbytes: int, flags: int) -> NDArray[np.uint8]:
    address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map a value of {nbytes} bytes: {os.strerror(code)}")
    return np.asarray(_Mapping(address, nbytes))


def _advise(pages: NDArray[np.uint8], advice: int) -> bool:
    lead = pages.ctypes.data % mmap.PAGESIZE
    return not _libc.madvise(pages.ctypes.data - lead, len(pages) + lead, advice)


def _copy(target: NDArray[np.uint8], source: NDArray[np.uint8]) -> None:
    """One long copy bypasses the cache, and takes half the time of many short ones.

    It takes twice their time, though, if each load seems to the CPU to follow a store to the same
    place, as it does when the target's offset in its page is just past the source's.
    """
    is_aliased = 0 < (target.ctypes.data - source.ctypes.data) % mmap.PAGESIZE < _ALIASED_BYTES
    step = _BLOCK_BYTES if is_aliased else len(source)
    for start in range(0, len(source), step):
        target[start : start + step] = source[start : start + step]


class Draft:
    """A file of a known size that is being written and checksummed."""

    def __init__(self, fd: int, path: Path | None, nbytes: int) -> None:
        self.fd = fd
        self.path = path
        self.nbytes = nbytes
        self._written = 0
        self._has_pages = os.fstat(fd).st_size > 0
        self._checksum = xxhash.xxh3_128()
        disk = os.fstatvfs(fd)
        if disk.f_blocks:  # A file in memory has no disk.
            # A failing fallocate first fills the disk, which would fail other writers meanwhile.
            if nbytes > disk.f_bavail * disk.f_frsize:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(fd, 0, nbytes)  # Writing is a third faster into reserved space.

    def append(self, piece: bytes | memoryview) -> None:
        if self._written + len(piece) > self.nbytes:
            raise ValueError(f"more bytes arrived than the {self.nbytes} announced")
        view = memoryview(piece)
        with space_checked(self.nbytes):
            if len(view) < _TWO_THREADS_BYTES_MIN:
                for offset, block in self._blocks(view):
                    self._write(offset, block)
                    self._checksum.update(block)  # It is in cache, and so almost free.
            elif self._has_pages:
                self._overwrite(view)
            else:
                self._fill(view)
        self._written += len(view)

    def _blocks(self, view: memoryview) -> deque[_Block]:
        """Cut at the file's huge pages, which only aligned blocks get."""
        start, size = self._written, _BLOCK_BYTES
        return deque(
            (max(edge, start), view[max(edge - start, 0) : edge + size - start])
            for edge in range(start - start % size, start + len(view), size)
        )

    def _write(self, offset: int, block: memoryview) -> None:
        while block:
            count = os.pwrite(self.fd, block, offset)
            offset, block = offset + count, block[count:]

    def _fill(self, whole: memoryview) -> None:
        """We write from the front. A helper takes the checksum, and then works from the back.

        Writes to one file take turns, so the helper copies into a mapping, although the kernel
        zeroes those pages first.
        """
        blocks, pages = self._blocks(whole), self._map()

        def copy(offset: int, block: memoryview) -> None:
            target = pages[offset : offset + len(block)]
            if _advise(target, _MADV_POPULATE_WRITE):
                target[:] = block
                _advise(target, mmap.MADV_DONTNEED)  # Or it would count as our memory.
            else:
                self._write(offset, block)

        with ThreadPoolExecutor(1, "herds-copy") as helper:
            summed = helper.submit(self._checksum.update, whole)
            helped = helper.submit(_drain, blocks.pop, copy)
            try:
                _drain(blocks.popleft, self._write)
            finally:
                blocks.clear()
            summed.result()
            helped.result()

    def _overwrite(self, whole: memoryview) -> None:
        """We copy. A helper takes the checksum, and unmaps the pages after we have gone on."""
        target = self._map()[self._written :][: len(whole)]
        front, back = np.array_split(target, 2)
        helper = ThreadPoolExecutor(1, "herds-copy")
        try:
            populated = helper.submit(_advise, back, _MADV_POPULATE_WRITE)
            summed = helper.submit(self._checksum.update, whole)
            if _advise(front, _MADV_POPULATE_WRITE) and populated.result():
                _copy(target, np.asarray(whole))
            else:
                self._write(self._written, whole)
            summed.result()
            helper.submit(_advise, target, mmap.MADV_DONTNEED)
        finally:
            helper.shutdown(wait=False)

    def _map(self) -> NDArray[np.uint8]:
        """Populate a page before writing it: a full disk fails that call, but is else a SIGBUS."""
        os.ftruncate(self.fd, self.nbytes)
        pages = _map(self.fd, self.nbytes, mmap.MAP_SHARED)
        _advise(pages, mmap.MADV_HUGEPAGE)
        return pages

    def digest(self) -> str:
        if self._written != self.nbytes:
            raise ValueError(f"only {self._written} of {self.nbytes} bytes arrived")
        return self._checksum.hexdigest()


def _drain(take: Callable[[], _Block], write: Callable[[int, memoryview], None]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            write(*take())


def link(source: Path, target: Path) -> None:
    """Hard-link `source`, which may be a `/proc/self/fd` name for an anonymous file."""
    # Only with a directory descriptor does Python use `linkat`, which follows such a name.
    with opened(target.parent) as directory:
        os.link(source, target.name, dst_dir_fd=directory)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def space_checked(nbytes: int) -> Iterator[None]:
    """Report a full disk as OutOfSpace."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OutOfSpace(
            f"no room for a value of {nbytes:,} bytes ({error.strerror}); "
            "delete keys or free some disk space"
        ) from error
