"""The system calls behind a large value: one copy to write it, none to read or share it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from herds_proto.errors import OutOfSpace

MAP_BYTES_MIN = 1 << 20  # A process gets about 65,000 mappings; smaller files are just read.

_MAP_NORESERVE = 0x4000  # Without it, Linux refuses a file that is larger than memory.
_MAP_FAILED = -1
_MFD_CLOEXEC = 1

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


def advise(pages: NDArray[np.uint8], advice: int) -> bool:
    address = pages.ctypes.data
    lead = address % mmap.PAGESIZE
    return not _libc.madvise(address - lead, len(pages) + lead, advice)


class OpenFile:
    """A descriptor to write through, and a mapping of it once that is needed."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.pages: NDArray[np.uint8] | None = None
        self.is_being_written = False  # By threads that nobody waits for.
        self._close = weakref.finalize(self, os.close, fd)
        self._close.atexit = False

    def close(self) -> None:
        """Now, or else when its last writer lets go. Until then no other value can take it."""
        if not self.is_being_written:
            self._close()

    def map(self, nbytes: int) -> NDArray[np.uint8]:
        """Populate a page before writing it: a full disk fails that call, but is else a SIGBUS."""
        if self.pages is None or len(self.pages) != nbytes:
            os.ftruncate(self.fd, nbytes)
            self.pages = _map(self.fd, nbytes, mmap.MAP_SHARED)
            advise(self.pages, mmap.MADV_HUGEPAGE)
        return self.pages


def link(source: str | Path, target: str) -> None:
    """Hard-link the absolute path `source`, which may be an anonymous file's `name_of`."""
    # Only with a directory descriptor does Python use `linkat`, which follows such a name.
    os.link(source, target, src_dir_fd=-1)


def name_of(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[int]:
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
