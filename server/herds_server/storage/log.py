"""One journal file: a header, a snapshot, a base record, and all that was appended since.

Each record's checksum is seeded with the one before it, so a checksum names a whole history.
docs/journal.md gives the layout.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest as checksum

from herds_proto.errors import VersionMismatch
from herds_server.storage.disk import Attachment, File

FORMAT = 1
BODY_BYTES_MAX = (2 << 30) - (1 << 20)  # One read or write moves a little under 2 GiB.
CHUNK_BYTES = 1 << 20

DATA, ATTACH, RELEASE, EPOCH, BASE = range(1, 6)

_MAGIC = b"HERDSJNL"
_HEADER = struct.Struct("<8sIII16s")  # Magic, format, rank, npes, lineage.
_HEAD = struct.Struct("<IIB")  # The body's length, its complement, the kind.
_FILE = struct.Struct("<16sQ")  # Digest, size.
_BASE = struct.Struct("<QQQ")  # Epoch, position, chain.
_U32 = struct.Struct("<I")
_U64 = struct.Struct("<Q")
_ONES = 0xFFFF_FFFF

HEADER_BYTES = _HEADER.size + _U64.size
FRAME_BYTES = _HEAD.size + _U64.size


class Point(NamedTuple):
    """A point in a journal's history; later ones compare higher."""

    epoch: int = 0
    position: int = 0


class Header(NamedTuple):
    rank: int
    npes: int
    lineage: bytes  # Random, fixed when the rank first starts.


class Flaw(Exception):
    """The bytes after the last good record are wrong, and not merely incomplete."""


class Keeper(Protocol):
    """Follows the attachments of the records that a scan meets."""

    def attach(self, files: dict[str, int]) -> bool:
        """False stops the scan before this record."""

    def release(self, digests: list[str]) -> None: ...


def sealed(data: bytes) -> bytes:
    return data + _U64.pack(checksum(data))


def unsealed(data: bytes, layout: struct.Struct) -> bytes | None:
    content = data[: layout.size]
    return content if len(content) == layout.size and sealed(content) == data else None


def data_record(payload: bytes, attached: Sequence[Attachment]) -> tuple[int, bytes]:
    kind = DATA
    if attached:
        files = (_FILE.pack(bytes.fromhex(file.digest), file.nbytes) for file in attached)
        kind, payload = ATTACH, b"".join((_U32.pack(len(attached)), *files, payload))
    if len(payload) > BODY_BYTES_MAX:
        raise ValueError(f"a record of {len(payload):,} bytes exceeds {BODY_BYTES_MAX:,}")
    return kind, payload


def release_record(digests: Iterable[str]) -> tuple[int, bytes]:
    return RELEASE, bytes.fromhex("".join(digests))


def epoch_record(epoch: int) -> tuple[int, bytes]:
    return EPOCH, _U64.pack(epoch)


def base_record(point: Point, chain: int) -> tuple[int, bytes]:
    """Ends a snapshot of the history that had reached `point` with checksum `chain`."""
    return BASE, _BASE.pack(*point, chain)


class Log:
    """A journal file, and what its good records add up to."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.header: Header | None = None
        self.size = 0  # Up to the end of the last good record.
        self.chain = 0  # Seeds the next record's checksum.
        self.epoch = 0
        self.edition = 0  # The base record's checksum, once it has been reached.
        self.files: dict[str, int] = {}  # Attached and not released: digest to size.
        self.shift = 0  # Position minus offset, after the base record.

    @property
    def tip(self) -> Point:
        return Point(self.epoch, self.size + self.shift) if self.edition else Point()

    def start(self, header: Header) -> None:
        self.extend(sealed(_HEADER.pack(_MAGIC, FORMAT, *header)))

    def append(self, kind: int, body: bytes) -> None:
        """Add a record. If that fails, the next one overwrites what was written of it."""
        length = len(body)
        chain = checksum(body, self.chain ^ kind)
        head = _HEAD.pack(length, length ^ _ONES, kind)
        self.file.write(self.size, b"".join((head, body, _U64.pack(chain))))
        self.size += length + FRAME_BYTES
        self.chain = chain
        if kind != DATA:
            self._apply(kind, body)

    def extend(self, data: bytes) -> None:
        """Add bytes that are already framed."""
        self.file.write(self.size, data)
        self.scan()

    def scan(self, keeper: Keeper | None = None) -> None:
        """Take in the complete records that the file has beyond `size`. May raise Flaw."""
        if self.header is None and not self.read_header():
            return
        for kind, body, stored in _frames(self.file, self.size, self.file.size()):
            if checksum(body, self.chain ^ kind) != stored:
                raise Flaw("a record fails its checksum")
            if keeper is not None:
                if kind == ATTACH and not keeper.attach(_attached(body)):
                    return
                if kind == RELEASE:
                    keeper.release(_released(body))
            self.size += len(body) + FRAME_BYTES
            self.chain = stored
            if kind != DATA:
                self._apply(kind, body)

    def ends_record(self, offset: int, chain: int) -> bool:
        """Whether a copy of this edition with this size and checksum is a prefix of the file."""
        if not HEADER_BYTES < offset <= self.size:
            return False
        (stored,) = _U64.unpack(self.file.read(offset - _U64.size, _U64.size))
        return stored in (chain, self.edition)

    def payloads(self, end: int) -> Iterator[bytes]:
        for kind, body, _ in _frames(self.file, HEADER_BYTES, end):
            if kind == DATA:
                yield body
            elif kind == ATTACH:
                yield body[_files_end(body) :]

    def attachments_after(self, position: int) -> list[tuple[int, dict[str, int]]]:
        """The offset and the files of each record with any, past `position` and the snapshot."""
        found: list[tuple[int, dict[str, int]]] = []
        offset = HEADER_BYTES
        for kind, body, _ in _frames(self.file, offset, self.size):
            if kind == BASE:
                found.clear()
            elif kind == ATTACH and offset + self.shift >= position:
                found.append((offset, _attached(body)))
            offset += len(body) + FRAME_BYTES
        return found

    def read_header(self) -> bool:
        data = self.file.read(0, HEADER_BYTES)
        if len(data) < HEADER_BYTES:
            return False
        if (content := unsealed(data, _HEADER)) is None or not content.startswith(_MAGIC):
            raise Flaw("the header fails its checksum")
        _, version, *fields = _HEADER.unpack(content)
        if version != FORMAT:
            raise VersionMismatch(f"it has format {version}, and this release reads {FORMAT}")
        self.header, self.size, self.chain = Header(*fields), HEADER_BYTES, checksum(content)
        return True

    def _apply(self, kind: int, body: bytes) -> None:
        if kind == ATTACH:
            self.files.update(_attached(body))
        elif kind == RELEASE:
            for digest in _released(body):
                self.files.pop(digest, None)
        elif kind == EPOCH:
            (self.epoch,) = _U64.unpack(body)
        elif kind == BASE:
            # The old chain goes on, so the records after a snapshot move over unchanged.
            self.edition = self.chain or 1
            self.epoch, position, self.chain = _BASE.unpack(body)
            self.shift = position - self.size


def _frames(file: File, offset: int, end: int) -> Iterator[tuple[int, bytes, int]]:
    """The kind, body and stored checksum of each complete record between two offsets."""
    read_head, read_checksum = _HEAD.unpack_from, _U64.unpack_from
    needed = FRAME_BYTES
    while offset + needed <= end:
        block = file.read(offset, min(max(needed, CHUNK_BYTES), end - offset))
        if len(block) < needed:
            return
        at, last, needed = 0, len(block) - FRAME_BYTES, FRAME_BYTES
        while at <= last:
            length, complement, kind = read_head(block, at)
            if length ^ complement != _ONES or length > BODY_BYTES_MAX:
                raise Flaw("a record has an impossible length")
            if at + length > last:
                needed += length
                break
            start = at + 9
            stop = start + length
            yield kind, block[start:stop], read_checksum(block, stop)[0]
            at = stop + 8
        offset += at


def _files_end(body: bytes) -> int:
    count: int = _U32.unpack_from(body)[0]
    return _U32.size + count * _FILE.size


def _attached(body: bytes) -> dict[str, int]:
    files = _FILE.iter_unpack(body[_U32.size : _files_end(body)])
    return {digest.hex(): nbytes for digest, nbytes in files}


def _released(body: bytes) -> list[str]:
    return [digest.hex() for (digest,) in struct.iter_unpack("16s", body)]
