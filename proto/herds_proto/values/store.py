"""Large values are files named by their content, and live as long as Python refers to them.

A node keeps its files in a directory: each is written once, renamed into place and only ever
unlinked. A client's files have no name, so nothing outlives the client.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import resource
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from herds_proto.errors import OutOfSpace
from herds_proto.values.layout import VALUE_BYTES_MAX, Blob
from herds_proto.values.mapping import private_view
from herds_proto.values.packed import HOOK_BYTES_MIN, Packed, PackedHook

LEASE_SECONDS = 600.0

_DIGEST = re.compile("[0-9a-f]{32}")
_FILE_MODE = 0o444  # Either end of a hard link can read it; the directory keeps others out.
_OVERLAP_BYTES_MIN = 4 << 20


class Large:
    """A frozen value in a file, equal and hashable by content. `FileStore` makes them."""

    __slots__ = ("__weakref__", "_anonymous", "digest", "nbytes", "store")

    def __init__(self, store: FileStore, digest: str, nbytes: int) -> None:
        self.store = store
        self.digest = digest
        self.nbytes = nbytes
        self._anonymous: _Descriptor | memoryview | None = None

    @property
    def path(self) -> Path | None:
        """A name by which this process can open or link the file, while it holds this object."""
        if self.store.directory is not None:
            return self.store.directory / self.digest
        held = self._anonymous
        return Path(f"/proc/self/fd/{held.fd}") if isinstance(held, _Descriptor) else None

    @property
    def present(self) -> bool:
        """Whether the bytes can be read here."""
        if self.store.directory is None:
            return self._anonymous is not None
        try:
            return (self.store.directory / self.digest).stat().st_size == self.nbytes
        except FileNotFoundError:
            return False

    def read(self) -> memoryview:
        """A private, writable view of the bytes. Raises FileNotFoundError if they are not here."""
        held = self._anonymous
        if isinstance(held, _Descriptor):
            return private_view(held.fd, self.nbytes)
        if held is not None:
            return np.array(held).data
        if self.store.directory is None:
            raise FileNotFoundError(f"{self} has not been received")
        with _opened(self.store.directory / self.digest) as fd:
            return private_view(fd, self.nbytes)

    def view(self) -> memoryview:
        """As `read`, for a caller that will not write, and so never a copy of the whole."""
        held = self._anonymous
        return held if isinstance(held, memoryview) else self.read()

    def verify(self) -> bool:
        """Check the bytes against the digest, and remove them if they are damaged."""
        if self.present and xxhash.xxh3_128_hexdigest(self.view()) == self.digest:
            return True
        self._anonymous = None
        if self.store.directory is not None:
            (self.store.directory / self.digest).unlink(missing_ok=True)
        return False

    def sync(self) -> None:
        """Make a node's file survive a power cut."""
        if (directory := self.store.directory) is not None:
            for path in (directory / self.digest, directory):
                with _space_checked(self.nbytes), _opened(path) as fd:
                    os.fsync(fd)

    def __eq__(self, other: object) -> bool:
        return type(other) is Large and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Large {self.digest}, {self.nbytes} bytes>"


class FileStore:
    """Makes frozen values and owns their files. Thread-safe.

    A client's store, without a `directory`, keeps its anonymous files in memory, or on the file
    system of the directory `near`.
    """

    def __init__(self, directory: Path | None, *, near: Path | None = None) -> None:
        self.directory = directory and directory.absolute()
        self.packed_hook: PackedHook | None = None
        self.token = f"{secrets.token_hex(16)}.token"  # Who sees this file sees our directory.
        self._near = near
        self._lock = threading.Lock()
        self._live: dict[str, weakref.KeyedRef[str, Large]] = {}
        self._deaths: deque[Any] = deque()  # Lock-free: an object can die at any point.
        self._dead: set[str] = set()
        self._offered: set[str] = set()
        self._leases: dict[str, tuple[Large, int, float]] = {}
        self._drafts: set[str] = set()
        if self.directory is not None:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # On a full disk we still start, and send chunks.
                (self.directory / self.token).touch()

    def pack(self, data: bytes) -> Packed:
        packed = Packed(data)
        if self.packed_hook is not None and len(data) >= HOOK_BYTES_MIN:
            self.packed_hook(packed)
        return packed

    def get(self, digest: str, nbytes: int) -> Large:
        """The one object for this content, present or not. It claims one `lease`, if any."""
        large = self.intern(digest, nbytes)
        with self._lock:
            if digest in self._leases:
                _, claims, expiry = self._leases.pop(digest)
                if claims > 1:
                    self._leases[digest] = large, claims - 1, expiry
        return large

    def intern(self, digest: str, nbytes: int) -> Large:
        """As `get`, but claims nothing."""
        if not _DIGEST.fullmatch(digest):
            raise ValueError(f"{digest[:40]!r} is not a digest")
        if not 0 < nbytes <= VALUE_BYTES_MAX:
            raise ValueError(f"{nbytes} is not the size of a value: the limit is 1 TiB")
        with self._lock:
            self._note_deaths()
            reference = self._live.get(digest)
            large = reference() if reference else None
            if large is None:
                large = Large(self, digest, nbytes)
                self._live[digest] = weakref.KeyedRef(large, self._deaths.append, digest)
                self._dead.discard(digest)
        if large.nbytes != nbytes:
            raise ValueError(f"value {digest} has {large.nbytes} bytes, not {nbytes}")
        return large

    def lease(self, large: Large) -> None:
        """Keep an upload alive until the message that mentions it is decoded, or for a while."""
        with self._lock:
            claims = self._leases[large.digest][1] if large.digest in self._leases else 0
            self._leases[large.digest] = large, claims + 1, time.monotonic() + LEASE_SECONDS

    def write(self, pieces: Iterable[Blob], nbytes: int) -> Large:
        with contextlib.closing(Draft(self, nbytes)) as draft:
            for piece in pieces:
                draft.append(piece)
            return draft.publish()

    def adopt(self, large: Large, source: Path) -> None:
        """Make `large` present by sharing the file `source`, whose content is taken on trust."""
        if source.stat().st_size != large.nbytes:
            raise OSError(f"{source} is not the size of {large}")
        if self.directory is None:
            with _opened(source) as fd:
                self._hold(large, fd)
        else:
            with self.draft_path() as path:
                link(source, path)
                self._install(large, path)

    @contextlib.contextmanager
    def draft_path(self) -> Iterator[Path]:
        """An unused name in the directory. What is left under it is removed on exit."""
        assert self.directory is not None
        path = self.directory / f"{secrets.token_hex(16)}.draft"
        self._drafts.add(path.name)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)
            self._drafts.discard(path.name)

    def garbage(self) -> list[str]:
        """The digests that have lost their last reference. Hand each to `collect` in time."""
        with self._lock:
            now = time.monotonic()
            self._leases = {d: lease for d, lease in self._leases.items() if lease[2] > now}
            self._note_deaths()
            # A second death is reported only after the first has been collected: the journal
            # may be safe for the first and not yet for the second.
            digests = self._dead - self._offered
            self._dead -= digests
            self._offered |= digests
        return list(digests)

    def collect(self, digests: Iterable[str]) -> None:
        """Unlink these files, except those that have been alive since `garbage` named them."""
        for digest in digests:
            if digest in self._offered:
                self._unlink_unless_wanted(digest)
                self._offered.discard(digest)

    def sweep(self) -> None:
        """Unlink all that is unreferenced or half-written. For start-up, after recovery."""
        if self.directory is not None:
            self.collect(self.garbage())
            for name in os.listdir(self.directory):
                if _DIGEST.fullmatch(name) or name.endswith((".draft", ".token")):
                    self._unlink_unless_wanted(name)

    def _unlink_unless_wanted(self, name: str) -> None:
        assert self.directory is not None
        path = self.directory / name
        # While the file is open, unlinking is quick: its pages are freed outside the lock.
        with contextlib.suppress(FileNotFoundError), _opened(path), self._lock:
            if not any(name in s for s in (self._live, self._dead, self._drafts, [self.token])):
                path.unlink()

    def _note_deaths(self) -> None:
        while self._deaths:
            reference = self._deaths.popleft()
            if self._live.get(reference.key) is reference:
                del self._live[reference.key]
                if self.directory is not None:
                    self._dead.add(reference.key)

    def _install(self, large: Large, draft: Path) -> None:
        assert self.directory is not None
        with self._lock:
            if not large.present:  # A file that is already there may have been synced: keep it.
                draft.rename(self.directory / large.digest)

    def _hold(self, large: Large, fd: int) -> None:
        if not large.present:
            # Short of descriptors, a mapping keeps the bytes, at the price of a copy per thaw.
            spare = len(_Descriptor.held) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
            large._anonymous = _Descriptor(os.dup(fd)) if spare else private_view(fd, large.nbytes)

    def _create_anonymous(self) -> int:
        if self._near is not None:
            with contextlib.suppress(OSError):  # The node may have lost that directory since.
                return os.open(self._near, os.O_TMPFILE | os.O_RDWR, _FILE_MODE)
        return os.memfd_create("herds-value")


class Draft:
    """A file being written, which `publish` turns into a `Large`. Always `close` it."""

    def __init__(self, store: FileStore, nbytes: int) -> None:
        self._store = store
        self._nbytes = nbytes
        self._written = 0
        self._hash = xxhash.xxh3_128()
        self._path: Path | None = None
        with contextlib.ExitStack() as cleanup, _space_checked(nbytes):
            if store.directory is None:
                self._fd = store._create_anonymous()
            else:
                self._path = cleanup.enter_context(store.draft_path())
                self._fd = os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_RDWR, _FILE_MODE)
            cleanup.callback(os.close, self._fd)
            if store.directory or store._near:
                _reserve(self._fd, nbytes)
            self.close = cleanup.pop_all().close

    def append(self, piece: Blob) -> None:
        self._written += len(piece)
        if self._written > self._nbytes:
            raise ValueError(f"more bytes arrived than the {self._nbytes} announced")
        if len(piece) < _OVERLAP_BYTES_MIN:
            self._hash.update(piece)
            self._write(piece)
            return
        hasher = threading.Thread(target=self._hash.update, args=(piece,), name="herds-hash")
        hasher.start()
        try:
            self._write(piece)
        finally:
            hasher.join()

    def publish(self, expected: Large | None = None) -> Large:
        """Raises ValueError if the bytes are incomplete, or are not those of `expected`."""
        digest = self._hash.hexdigest()
        if self._written != self._nbytes:
            raise ValueError(f"only {self._written} of {self._nbytes} bytes arrived")
        if expected is not None and digest != expected.digest:
            raise ValueError(f"the bytes of {expected} fail their checksum")
        large = self._store.intern(digest, self._nbytes)
        with _space_checked(self._nbytes):
            if self._path is None:
                self._store._hold(large, self._fd)
            else:
                self._store._install(large, self._path)
        return large

    def _write(self, piece: Blob) -> None:
        rest = memoryview(piece)
        with _space_checked(self._nbytes):
            while rest:
                rest = rest[os.write(self._fd, rest) :]


def link(source: Path, target: Path) -> None:
    """Hard-link `source`, which may be a `/proc/self/fd` name for an anonymous file."""
    # Only with a directory descriptor does Python use `linkat`, which follows such a name.
    with _opened(target.parent) as directory:
        os.link(source, target.name, dst_dir_fd=directory)


class _Descriptor:
    """Keeps an anonymous file open."""

    held: weakref.WeakSet[_Descriptor] = weakref.WeakSet()

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.held.add(self)
        weakref.finalize(self, os.close, fd).atexit = False


def _reserve(fd: int, nbytes: int) -> None:
    # A failing fallocate fills the disk first, which would fail the journal's writes meanwhile.
    disk = os.fstatvfs(fd)
    if disk.f_blocks and nbytes > disk.f_bfree * disk.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.posix_fallocate(fd, 0, nbytes)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _space_checked(nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OutOfSpace(
            f"no room for a value of {nbytes:,} bytes ({error.strerror}); "
            "delete keys or free some disk space"
        ) from error
