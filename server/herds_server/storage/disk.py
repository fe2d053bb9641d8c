"""The little that a journal needs from a disk, so that a simulated one can stand in."""

from __future__ import annotations

import errno
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, Protocol, TypeVar

from herds_proto.errors import OutOfSpace

BALLAST_BYTES = 16 << 20

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_P = ParamSpec("_P")
_T = TypeVar("_T")


class File(Protocol):
    """An open file. It closes with its last reference, and follows a rename."""

    def size(self) -> int: ...

    def read(self, offset: int, nbytes: int) -> bytes: ...

    def write(self, offset: int, data: bytes) -> None:
        """Write it all, or some of it and raise OutOfSpace."""

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None: ...


class Disk(Protocol):
    """One directory. Changes to its names survive a power cut only after `sync`."""

    @property
    def path(self) -> Path: ...

    def open(self, name: str) -> File | None: ...

    def create(self, name: str) -> File:
        """A new, empty file, in place of any that has this name."""

    def reserve(self, name: str, nbytes: int) -> bool:
        """Make `name` occupy `nbytes`, if that leaves some room."""

    def rename(self, old: str, new: str) -> None: ...

    def remove(self, name: str) -> None: ...

    def sync(self) -> None: ...


class Attachment(Protocol):
    """A file that belongs to a record, and is kept for as long as this object is."""

    @property
    def digest(self) -> str: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def present(self) -> bool: ...

    def sync(self) -> None: ...


# The attachment with this digest and size, present or not.
Intern = Callable[[str, int], Attachment]


class Ballast:
    """Space set aside, so that a full disk still takes the write in hand, and deletions."""

    def __init__(self, disk: Disk, nbytes: int = BALLAST_BYTES) -> None:
        self._disk = disk
        self._nbytes = nbytes
        self.held = disk.reserve("ballast", nbytes)

    def restore(self) -> None:
        self.held = self.held or self._disk.reserve("ballast", self._nbytes)

    def cover(self, write: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Call `write`; if the disk is full, give the space up and call it again."""
        try:
            return write(*args, **kwargs)
        except OutOfSpace:
            if not self.held:
                raise
        self._disk.remove("ballast")
        self.held = False
        return write(*args, **kwargs)


class OsFile:
    def __init__(self, path: Path, flags: int) -> None:
        self._fd = os.open(path, flags | os.O_RDWR, 0o600)
        weakref.finalize(self, os.close, self._fd).atexit = False

    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def read(self, offset: int, nbytes: int) -> bytes:
        return os.pread(self._fd, nbytes, offset)

    def write(self, offset: int, data: bytes) -> None:
        try:
            done = os.pwrite(self._fd, data, offset)
            while done < len(data):
                done += os.pwrite(self._fd, memoryview(data)[done:], offset + done)
        except OSError as error:
            raise _classified(error) from None

    def allocate(self, nbytes: int) -> None:
        os.posix_fallocate(self._fd, 0, nbytes)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._fd, size)

    def sync(self) -> None:
        os.fdatasync(self._fd)


class OsDisk:
    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, name: str) -> OsFile | None:
        try:
            return OsFile(self.path / name, 0)
        except FileNotFoundError:
            return None

    def create(self, name: str) -> OsFile:
        self.remove(name)
        try:
            return OsFile(self.path / name, os.O_CREAT | os.O_EXCL)
        except OSError as error:
            raise _classified(error) from None

    def reserve(self, name: str, nbytes: int) -> bool:
        if (file := self.open(name)) is not None and file.size() == nbytes:
            return True
        # Ask first: a failing fallocate fills the disk for a moment.
        space = os.statvfs(self.path)
        if space.f_blocks and space.f_bavail * space.f_frsize < nbytes + nbytes // 16:
            return False
        try:
            self.create(name).allocate(nbytes)
        except (OSError, OutOfSpace):
            self.remove(name)
            return False
        return True

    def rename(self, old: str, new: str) -> None:
        (self.path / old).rename(self.path / new)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def sync(self) -> None:
        fd = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _classified(error: OSError) -> Exception:
    if error.errno in _NO_ROOM:
        return OutOfSpace(f"no room for the journal ({error.strerror}); free some disk space")
    return error
