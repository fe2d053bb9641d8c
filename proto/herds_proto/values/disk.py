"""The system calls behind a large value: one copy to write it, none to read or share it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from pathlib import Path

import numpy as np
import xxhash

from herds_proto.errors import OutOfSpace

_BLOCK_BYTES = 2 << 20  # A huge page.
_MAP_BYTES_MIN = 1 << 20  # A process gets about 65,000 mappings; smaller files are just read.
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses a file that is larger than memory.
_MAP_FAILED = -1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_libc.mmap.restype = c_ssize_t
_libc.munmap.argtypes = (c_void_p, c_size_t)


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


def private_view(fd: int, nbytes: int) -> memoryview:
    """The file's bytes, aligned and writable. Writes reach neither the file nor other views."""
    if (found := os.fstat(fd).st_size) != nbytes:  # Touching a page past the end is a SIGBUS.
        raise FileNotFoundError(f"a value's file is damaged: it has {found} bytes, not {nbytes}")
    if nbytes < _MAP_BYTES_MIN:
        view = np.empty(nbytes, np.uint8).data
        os.preadv(fd, [view], 0)
        return view
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map a value of {nbytes} bytes: {os.strerror(code)}")
    return np.asarray(_Mapping(address, nbytes)).data


class Draft:
    """A file of a known size that is being written and checksummed.

    It is filled by `write`, not through a mapping, so a full disk is an error and not a SIGBUS.
    """

    def __init__(self, fd: int, path: Path | None, nbytes: int) -> None:
        self.fd = fd
        self.path = path
        self.nbytes = nbytes
        self._written = 0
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
        rest = memoryview(piece)
        with space_checked(self.nbytes):
            while rest:
                # Aligned blocks get huge pages, and one that is in cache hashes almost for free.
                count = os.write(self.fd, rest[: _BLOCK_BYTES - self._written % _BLOCK_BYTES])
                self._checksum.update(rest[:count])
                self._written += count
                rest = rest[count:]

    def digest(self) -> str:
        if self._written != self.nbytes:
            raise ValueError(f"only {self._written} of {self.nbytes} bytes arrived")
        return self._checksum.hexdigest()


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
