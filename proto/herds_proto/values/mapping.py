"""Copy-on-write views of files that hold no file descriptor.

Before Python 3.13 the `mmap` module keeps a descriptor open for each mapping, so about a thousand
live values would exhaust a process. A mapping made through libc needs none.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p

import numpy as np

_MAP_BYTES_MIN = 1 << 20  # A process gets about 65,000 mappings; smaller files are just read.
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses a file that is larger than memory.
_MAP_FAILED = -1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_libc.mmap.restype = c_ssize_t
_libc.munmap.argtypes = (c_void_p, c_size_t)


class _Mapping:
    """Owns mapped pages, and returns them when the last array over them dies."""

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
        raise OSError(f"a value's file is damaged: it has {found} bytes, not {nbytes}")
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
