"""Stored values inside MessagePack messages.

Extension 1 is a `Packed`: its bytes. Extension 2 is a `Large`: its 16-byte digest, then its size
as a little-endian uint64. The file itself travels separately.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, TypeVar, overload

import msgspec
from msgspec.msgpack import Decoder, Encoder, Ext

from herds_proto.values import layout
from herds_proto.values.packed import Packed
from herds_proto.values.store import FileStore, Large

T = TypeVar("T")
Decode = Callable[[bytes | memoryview], tuple[T, list[Large]]]

_PACKED, _LARGE = 1, 2
_REFERENCE = struct.Struct("<16sQ")

_Mentions = dict[str, Large]


class Codec:
    """Encodes and decodes messages, and lists the `Large` values in each, once each.

    A call takes a coder out of a pool for its duration, so threads share no state and no lock.
    """

    def __init__(self, files: FileStore) -> None:
        self._files = files
        self._encode = _pooled(self._new_encoder)

    def encode(self, message: object) -> tuple[bytes, list[Large]]:
        return self._encode(message)

    @overload
    def decoder(self, type: type[T]) -> Decode[T]: ...
    @overload
    def decoder(self, type: Any) -> Decode[Any]: ...
    def decoder(self, type: Any) -> Decode[Any]:
        return _pooled(lambda mentions: self._new_decoder(type, mentions))

    def _new_encoder(self, mentions: _Mentions) -> Callable[[Any], bytes]:
        def to_extension(value: object) -> Ext:
            if type(value) is Packed:
                return Ext(_PACKED, value.read())
            if type(value) is Large:
                mentions[value.digest] = value
                return Ext(_LARGE, _REFERENCE.pack(bytes.fromhex(value.digest), value.nbytes))
            raise TypeError(f"a {type(value).__name__} must be frozen before it is sent")

        return Encoder(enc_hook=to_extension).encode

    def _new_decoder(self, type: Any, mentions: _Mentions) -> Callable[[Any], Any]:
        files = self._files

        def from_extension(code: int, data: memoryview) -> Packed | Large:
            try:
                if code == _PACKED:
                    blob = bytes(data)
                    layout.check(blob)
                    return files.pack(blob)
                if code != _LARGE:
                    raise ValueError(f"unknown extension {code}")
                raw_digest, nbytes = _REFERENCE.unpack(data)
                digest = raw_digest.hex()
                if digest not in mentions:
                    mentions[digest] = files.get(digest, nbytes)
                return mentions[digest]
            except (ValueError, struct.error) as error:
                raise msgspec.ValidationError(f"malformed value: {error}") from error

        return Decoder(type, ext_hook=from_extension).decode


def _pooled(
    new_coder: Callable[[_Mentions], Callable[[Any], T]],
) -> Callable[[Any], tuple[T, list[Large]]]:
    idle: list[tuple[Callable[[Any], T], _Mentions]] = []

    def call(source: Any) -> tuple[T, list[Large]]:
        try:
            entry = idle.pop()
        except IndexError:
            fresh: _Mentions = {}
            entry = new_coder(fresh), fresh
        coder, mentions = entry
        try:
            return coder(source), list(mentions.values()) if mentions else []
        finally:
            mentions.clear()
            idle.append(entry)

    return call
