"""Dead values' files, kept for a moment so that the next value can be written over their pages.

That takes half the time of filling new ones. A spare may still be open, mapped or linked
somewhere, so whoever takes it first proves that it is not. Holding it open then keeps the other
takers off, and so a node and the clients on its host share the pool without a word.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import signal
import threading
import time
import weakref
from functools import cached_property
from pathlib import Path

from herds_proto.values.disk import MAP_BYTES_MIN, OpenFile, private_view

KEPT_SECONDS = 2.0

_COUNT_MAX = 64
_WATCH_S = 0.5
_FREE_DISK_SHARE = 8  # Spares take at most an eighth of what is free.
_CLIENT_MAPPED_BYTES_MAX = 1 << 30


class Spares:
    """The pool within a directory of values."""

    def __init__(self, values: Path, budget_bytes: int = 0) -> None:
        self._directory = values / "spares"
        self._budget_bytes = budget_bytes
        self._mapped = _Mapped(budget_bytes or _CLIENT_MAPPED_BYTES_MAX)

    @property
    def any(self) -> bool:
        return bool(self._listing())

    def keep(self, path: Path) -> bool:
        """Move a dead value's file into the pool, if it is worth that."""
        status = path.stat()
        if not MAP_BYTES_MIN <= status.st_size <= self._budget_bytes or status.st_nlink > 1:
            return False
        with contextlib.suppress(OSError):
            disk, sizes = os.statvfs(path), [size for size, _ in self._listing()]
            room = min(self._budget_bytes, disk.f_bavail * disk.f_frsize // _FREE_DISK_SHARE)
            if len(sizes) < _COUNT_MAX and sum(sizes) + status.st_size <= room and self._is_safe:
                os.utime(path)
                path.rename(self._directory / f"{status.st_size}-{secrets.token_hex(16)}")
                return True
        return False

    def take(self, nbytes: int, new_name: str | None) -> OpenFile | None:
        """A file of `nbytes` that nobody else can see, if there is one."""
        if nbytes < MAP_BYTES_MIN:
            return None
        similar = [(abs(n - nbytes), name) for n, name in self._listing() if n < 2 * nbytes < 4 * n]
        for _, name in sorted(similar):
            path = f"{self._directory}/{name}"
            with contextlib.suppress(OSError):
                if (status := os.stat(path)).st_nlink > 1:
                    continue
                file = self._mapped.take(status) or OpenFile(os.open(path, os.O_RDWR))
                # In this order: an earlier taker links or moves the file before closing it.
                if _is_only_user(file.fd) and os.stat(path).st_nlink == 1:
                    if os.fstat(file.fd).st_size != nbytes:  # A client resizes, but keeps the name.
                        os.ftruncate(file.fd, nbytes)
                    if new_name:
                        os.rename(path, new_name)
                    else:
                        os.utime(file.fd)
                    return file
                self.expect_again(file)
        return None

    def expect_again(self, file: OpenFile) -> None:
        """Be done with a file that was taken. A loop will soon take it again, mapped as it is."""
        if file.pages is None or file.is_being_written:
            file.close()
        else:
            self._mapped.add(file)

    def decay(self) -> None:
        """Remove the spares that nobody has written to lately."""
        for _, name in self._listing():
            with contextlib.suppress(FileNotFoundError):
                if abs(time.time() - (self._directory / name).stat().st_mtime) >= KEPT_SECONDS:
                    (self._directory / name).unlink()

    def _listing(self) -> list[tuple[int, str]]:
        try:
            names = os.listdir(self._directory)
        except OSError:
            return []
        return [(int(size), name) for name in names if (size := name.partition("-")[0]).isdigit()]

    @cached_property
    def _is_safe(self) -> bool:
        """Whether this file system tells when a file is mapped. An overlay, for one, does not."""
        self._directory.mkdir(exist_ok=True)
        path = self._directory / f"0-{secrets.token_hex(16)}"
        try:
            with path.open("x+b") as file:
                file.truncate(MAP_BYTES_MIN)
                with path.open("rb") as reader:
                    mapped = private_view(reader.fileno(), MAP_BYTES_MIN)
                refused_while_mapped = not _is_only_user(file.fileno())
                del mapped
                return refused_while_mapped and _is_only_user(file.fileno())
        finally:
            path.unlink(missing_ok=True)


class _Mapped:
    """Files that stay mapped for a moment. Mapping one anew adds a third to the time of a copy."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self.reset()
        _all_mapped.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._files: dict[int, tuple[OpenFile, int, float]] = {}  # By inode.
        self._is_watched = False

    def add(self, file: OpenFile) -> None:
        status = os.fstat(file.fd)
        with self._lock, contextlib.suppress(RuntimeError):  # No thread starts as a script ends.
            held_bytes = sum(nbytes for _, nbytes, _ in self._files.values())
            if len(self._files) < _COUNT_MAX and held_bytes + status.st_size <= self._budget_bytes:
                self._files[status.st_ino] = file, status.st_size, time.monotonic()
                if not self._is_watched:
                    threading.Thread(target=self._watch, name="herds-spares", daemon=True).start()
                    self._is_watched = True

    def take(self, status: os.stat_result) -> OpenFile | None:
        with self._lock:
            entry = self._files.pop(status.st_ino, None)
        return entry[0] if entry else None

    def _watch(self) -> None:
        while self._expire():
            time.sleep(_WATCH_S)

    def _expire(self) -> bool:
        with self._lock:
            before, since = self._files, time.monotonic() - KEPT_SECONDS
            self._files = {key: entry for key, entry in before.items() if entry[2] > since}
            self._is_watched = bool(self._files)
            return self._is_watched  # Only then does `before` go, and unmap outside the lock.


_all_mapped = weakref.WeakSet[_Mapped]()


def _forget_all() -> None:
    """A forked child must neither write to its parent's files nor keep their space."""
    for mapped in _all_mapped:
        mapped.reset()


os.register_at_fork(after_in_child=_forget_all)


def _is_only_user(fd: int) -> bool:
    """The kernel grants a write lease only on a file that nobody else has open or mapped."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # The default, SIGIO, would kill us.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True
