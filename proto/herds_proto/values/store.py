"""Large values are files named by their content, and live as long as Python refers to them.

A node keeps its files in a directory: each is written once, renamed into place and never changed
while anybody can see it. A client's files have no name, so nothing outlives the client.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
import secrets
import shutil
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from herds_proto.values.checksum import Checksum, is_whole_digest
from herds_proto.values.disk import (
    OpenFile,
    link,
    memory_file,
    name_of,
    opened,
    private_view,
    space_checked,
)
from herds_proto.values.draft import Draft
from herds_proto.values.layout import VALUE_BYTES_MAX, Blob
from herds_proto.values.packed import HOOK_BYTES_MIN, Packed, PackedHook
from herds_proto.values.spares import Spares

LEASE_SECONDS = 600.0
INBOX_SUFFIX = ".inbox"  # See `herds_proto.link.handover`.
SOCKET_SUFFIX = ".socket"  # A running program's.

_DIGEST = re.compile("[0-9a-f]{32}")
_FILE_MODE = 0o644  # Either end of a hard link can read it; the directory keeps others out.


class Large:
    """A frozen value in a file, equal and hashable by content. `FileStore` makes them."""

    __slots__ = ("__weakref__", "_anonymous", "digest", "nbytes", "store")

    def __init__(self, store: FileStore, digest: str, nbytes: int) -> None:
        self.store = store
        self.digest = digest
        self.nbytes = nbytes
        self._anonymous: _Descriptor | memoryview | None = None

    @property
    def path(self) -> str | None:
        """A name by which this process can open or link the file, while it holds this object."""
        if self.store.directory is not None:
            return self._name
        held = self._anonymous
        return name_of(held.fd) if isinstance(held, _Descriptor) else None

    @property
    def _name(self) -> str:
        """A string, since making a `Path` takes longer than a `stat`."""
        return f"{self.store.directory}/{self.digest}"

    @property
    def present(self) -> bool:
        """Whether the bytes can be read here."""
        if self.store.directory is None:
            return self._anonymous is not None
        try:
            return os.stat(self._name).st_size == self.nbytes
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
        with opened(self._name) as fd:
            return private_view(fd, self.nbytes)

    def pieces(self, piece_bytes: int = 1 << 20) -> Generator[bytes]:
        """The bytes in order. Raises FileNotFoundError if they are not here, or prove damaged."""
        checksum = Checksum()
        with contextlib.ExitStack() as cleanup:
            starts = range(0, self.nbytes, piece_bytes)
            if isinstance(held := self._anonymous, memoryview):
                pieces = (bytes(held[start : start + piece_bytes]) for start in starts)
            elif path := self.path:
                fd = cleanup.enter_context(opened(path))
                pieces = (os.pread(fd, piece_bytes, start) for start in starts)
            else:
                raise FileNotFoundError(f"{self} has not been received")
            for start, piece in zip(starts, pieces, strict=True):
                checksum.add(start, memoryview(piece))
                yield piece
        if checksum.digest() != self.digest and not is_whole_digest(self.digest, self.read()):
            raise FileNotFoundError(f"the file of {self} was damaged")

    def verify(self) -> bool:
        """Check the bytes against the digest, and remove them if they are damaged."""
        with contextlib.suppress(FileNotFoundError):
            if self.present and sum(map(len, self.pieces())) == self.nbytes:
                return True
        self._anonymous = None
        if self.store.directory is not None:
            (self.store.directory / self.digest).unlink(missing_ok=True)
        return False

    def sync(self) -> None:
        """Make a node's file survive a power cut."""
        if (directory := self.store.directory) is not None:
            for path in (directory / self.digest, directory):
                with space_checked(self.nbytes), opened(path) as fd:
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
    system of the directory `near`. A node's keeps up to `spare_bytes` of dead files for reuse.
    """

    def __init__(
        self, directory: Path | None, *, near: Path | None = None, spare_bytes: int = 0
    ) -> None:
        self.directory = directory and directory.absolute()
        self.packed_hook: PackedHook | None = None
        self.token = f"{_boot_id()}-{secrets.token_hex(16)}.token"  # See `is_own_token`.
        self.spares = Spares(home, spare_bytes) if (home := self.directory or near) else None
        self._near = near
        self._lock = threading.Lock()
        self._live: dict[str, weakref.KeyedRef[str, Large]] = {}
        self._deaths: deque[Any] = deque()  # Lock-free: an object can die at any point.
        self._dead: set[str] = set()
        self._offered: set[str] = set()
        self._leases: dict[str, tuple[Large, int, float]] = {}
        self._drafts: set[str] = set()
        if self.directory is not None:
            self.directory.mkdir(parents=True, exist_ok=True)
            self.directory.chmod(0o700)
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
        with self.draft(nbytes) as draft:
            for piece in pieces:
                draft.append(piece)
            return self.publish(draft)

    @contextlib.contextmanager
    def draft(self, nbytes: int) -> Iterator[Draft]:
        """A new file, which is gone on exit unless it was published."""
        with contextlib.ExitStack() as cleanup, space_checked(nbytes):
            path = cleanup.enter_context(self._draft_path()) if self.directory else None
            if self.spares and (file := self.spares.take(nbytes, path)):
                cleanup.callback(self.spares.expect_again, file)
            else:
                file = OpenFile(self._create(path))
                cleanup.callback(file.close)
            yield Draft(file, path, nbytes)

    def publish(self, draft: Draft, expected: Large | None = None) -> Large:
        """Raises ValueError if the draft is incomplete, or its bytes are not those `expected`."""
        digest = draft.digest()
        if expected is not None and digest != expected.digest:
            digest = expected.digest
            if not is_whole_digest(digest, private_view(draft.fd, draft.nbytes)):
                raise ValueError(f"the bytes of {expected} fail their checksum")
        large = self.intern(digest, draft.nbytes)
        if draft.path is None:
            # Opened anew, or the writer could not tell whether the value is still in use.
            self._hold(large, _Descriptor(os.open(name_of(draft.fd), os.O_RDONLY)))
        else:
            self._install(large, draft.path)
        return large

    def adopt(self, large: Large, source: Path) -> None:
        """Make `large` present by sharing the file `source`, whose content is taken on trust."""
        with opened(source) as fd:
            # While we hold it open it cannot be written over, but it may have been just before.
            status = os.fstat(fd)
            if status.st_size != large.nbytes or not os.path.samestat(status, source.stat()):
                raise FileNotFoundError(f"{source} is not the file of {large}")
            if self.directory is None:
                self._hold(large, _Descriptor(os.dup(fd)))
            else:
                with self._draft_path() as path, space_checked(large.nbytes):
                    link(source, path)
                    self._install(large, path)

    def take_in(self, large: Large, source: str) -> None:
        """As `adopt`, for a link that was made for this node. It is gone afterwards."""
        if os.stat(source).st_size != large.nbytes:
            raise FileNotFoundError(f"{source} is not the file of {large}")
        if not self._install(large, source):
            os.unlink(source)

    @contextlib.contextmanager
    def _draft_path(self) -> Iterator[str]:
        """An unused name in the directory. What is left under it is removed on exit."""
        name = f"{secrets.token_hex(16)}.draft"
        path = f"{self.directory}/{name}"
        self._drafts.add(name)
        try:
            yield path
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            self._drafts.discard(name)

    @property
    def has_garbage(self) -> bool:
        return bool(self._deaths or not self._dead <= self._offered)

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
                elif name.endswith(INBOX_SUFFIX):
                    shutil.rmtree(self.directory / name, ignore_errors=True)
                elif name.endswith(SOCKET_SUFFIX):
                    (self.directory / name).unlink(missing_ok=True)

    def _unlink_unless_wanted(self, name: str) -> None:
        assert self.directory is not None
        path = self.directory / name
        # While the file is open, unlinking is quick: its pages are freed outside the lock.
        with contextlib.suppress(FileNotFoundError), opened(path), self._lock:
            wanted = any(name in s for s in (self._live, self._dead, self._drafts, [self.token]))
            if not (wanted or (self.spares and self.spares.keep(path))):
                path.unlink()

    def _note_deaths(self) -> None:
        while self._deaths:
            reference = self._deaths.popleft()
            digest = reference.key
            if self._live.get(digest) is reference:
                del self._live[digest]
                if self.directory is not None:
                    self._dead.add(digest)

    def _install(self, large: Large, draft: str) -> bool:
        """False if there is a file already, which stays, since it may have been synced."""
        with self._lock, space_checked(large.nbytes):
            if is_new := not large.present:
                os.rename(draft, large._name)
        return is_new

    def _hold(self, large: Large, file: _Descriptor) -> None:
        if not large.present:
            # Short of descriptors, a mapping keeps the bytes, at the price of a copy per thaw.
            spare = len(_Descriptor.held) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
            large._anonymous = file if spare else private_view(file.fd, large.nbytes)

    def _create(self, path: str | None) -> int:
        if path is not None:
            return os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, _FILE_MODE)
        if self._near is not None:
            with contextlib.suppress(OSError):  # The node may have lost that directory since.
                return os.open(self._near, os.O_TMPFILE | os.O_RDWR, _FILE_MODE)
        return memory_file()


class DeferredStore(FileStore):
    """Stands in for a store that takes a wait to find. Only a large value is worth that wait."""

    def __init__(self, find: Callable[[], FileStore]) -> None:
        super().__init__(None)
        self._find = find

    def write(self, pieces: Iterable[Blob], nbytes: int) -> Large:
        return self._find().write(pieces, nbytes)


def is_own_token(path: Path) -> bool:
    """Whether this user, on this host, made the store whose token should be at `path`.

    Seeing it proves too little: another host may mount the same directory, and would not know
    which of its files we have mapped.
    """
    try:
        return path.name.startswith(_boot_id()) and path.stat().st_uid == os.geteuid()
    except OSError:
        return False


@functools.cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class _Descriptor:
    """Keeps an anonymous file open."""

    held: ClassVar[weakref.WeakSet[_Descriptor]] = weakref.WeakSet()

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.held.add(self)
        weakref.finalize(self, os.close, fd).atexit = False
