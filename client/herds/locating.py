"""Turns the keys that users write into places: a PE and an address."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

import msgspec

from herds.ranges import Placed, as_range
from herds_proto.keys import (
    FIELD_CHARS_MAX,
    INT64_MAX,
    INT64_MIN,
    Address,
    KeyRange,
    Ref,
    check_key,
    check_pe,
    home_of,
    not_single,
    pack,
)

KeyLike: TypeAlias = tuple[Any, Any, Any] | Ref
RangeLike: TypeAlias = KeyRange | Ref

_MANY_KEYS = 32  # From here on it pays to check them all in one call.
_new = object.__new__
_Int64 = Annotated[int, msgspec.Meta(ge=INT64_MIN, le=INT64_MAX)]
_Field = _Int64 | Annotated[str, msgspec.Meta(max_length=FIELD_CHARS_MAX)]
_NumberedKeys = list[tuple[_Field, _Int64, _Field]]


class Locator:
    def __init__(self, npes: int, pe: int | None) -> None:
        self.npes, self.pe = npes, pe

    def home(self, key: KeyLike) -> int:
        """The PE on which a client's bare key lives."""
        return home_of(check_key(key.key if type(key) is Ref else key).index, self.npes)

    def _locate(self, key: Any, pe: int | None) -> Ref:
        """The place of a single key. It runs for every key of every call, so it is spelled out."""
        if type(key) is tuple and len(key) == 3:
            namespace, index, version = key
            if not (
                type(index) is int
                and type(version) is int
                and 0 <= index | version <= INT64_MAX
                and (
                    len(namespace) <= FIELD_CHARS_MAX
                    if type(namespace) is str
                    else type(namespace) is int and 0 <= namespace <= INT64_MAX
                )
            ):
                namespace, index, version = check_key(key)
        elif type(key) is Ref:
            if key.pe >= self.npes:
                check_pe(key.pe, self.npes)
            if key.is_range:
                raise not_single(key)
            return key
        else:
            namespace, index, version = check_key(key)
        if pe is None:
            pe = self.pe
            if pe is None:
                pe = index % self.npes if type(index) is int else home_of(index, self.npes)
        elif type(pe) is not int or not 0 <= pe < self.npes:
            pe = check_pe(pe, self.npes)
        ref = _new(Ref)
        ref.address = pack((pe, namespace, index, version))
        ref.pe = pe
        ref.is_range = False
        return ref

    def _addresses(self, keys: Iterable[KeyLike], pe: int | None) -> tuple[Address, ...]:
        if type(keys) is not list:
            keys = list(keys)
        if len(keys) > _MANY_KEYS and set(map(type, keys)) == {tuple}:
            where = self.pe if pe is None else check_pe(pe, self.npes)
            # What cannot be checked or packed here, such as NumPy's strings, is left to `_locate`.
            with contextlib.suppress(msgspec.ValidationError, TypeError):
                checked = msgspec.convert(keys, _NumberedKeys)
                if where is None:
                    return tuple([pack((key[1] % self.npes, *key)) for key in checked])
                return tuple(map(pack, map((where,).__add__, checked)))
        addresses = []
        for key in keys:
            addresses.append(self._locate(key, pe).address)  # A comprehension costs a call.
        return tuple(addresses)

    def _range(self, keys: Any, pe: int | None) -> Placed:
        if placed := as_range(keys, pe, self.npes):
            return placed
        raise TypeError(f"a KeyRange is needed here, not {keys!r:.80}")
