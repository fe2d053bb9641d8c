"""A set of addresses that can be searched by namespace and by overlap.

Only deletions, listings and blocks need such searches. So an address is added by appending it to
`fresh`, and is parsed and indexed by the first search that follows, if there ever is one.

Each member has a note, which is the member itself unless its owner has filed another.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from herds_proto.keys import Address, Field, Place, pack, parse
from herds_proto.ops import Selection
from herds_proto.spans import ascending, overlap, remainder

_CHUNK_ADDRESSES = 2048
_STRETCH_ADDRESSES = 32 * _CHUNK_ADDRESSES


class _Spans:
    """The spans of one PE, namespace and version, sorted by their lowest index."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, Address, range]] = []
        self.notes: dict[Address, Any] = {}
        self._reach = 0

    def add(self, address: Address, span: range) -> None:
        row = (span.start, address, span)
        position = bisect.bisect_left(self.rows, row[:2])
        if self.rows[position : position + 1] != [row]:
            self.rows.insert(position, row)
            self._reach = max(self._reach, span[-1] - span.start)

    def discard(self, address: Address, span: range) -> None:
        position = bisect.bisect_left(self.rows, (span.start, address))
        if position < len(self.rows) and self.rows[position][1] == address:
            del self.rows[position]
        self.notes.pop(address, None)

    def overlapping(self, span: range) -> list[Address]:
        first = bisect.bisect_left(self.rows, (span.start - self._reach,))
        last = bisect.bisect_left(self.rows, (span[-1] + 1,))
        return [address for _, address, other in self.rows[first:last] if overlap(span, other)]


class _Namespace:
    def __init__(self) -> None:
        self.keys: dict[Address, Any] = {}
        self.hidden: dict[Address, dict[Address, Any]] = {}  # By the key they belong to.
        self.spans: dict[tuple[int, Field], _Spans] = {}


@dataclass(slots=True)
class _Backlog:
    """`Catalog.fresh` as listings read it: the list itself, and a copy once that is emptied."""

    addresses: list[Address]


class Catalog:
    def __init__(self, addresses: Iterable[Address] = ()) -> None:
        self.fresh = list(addresses)
        self._namespaces: dict[Field, _Namespace] = {}
        self._backlog: _Backlog | None = None

    def __bool__(self) -> bool:
        return bool(self.fresh or self._namespaces)

    def file(self, address: Address) -> dict[Address, Any]:
        """The table in which to enter a note for `address`, which makes that a member."""
        place = parse(address)
        if (names := self._namespaces.get(place.namespace)) is None:
            names = self._namespaces[place.namespace] = _Namespace()
        if place.tag:
            return names.hidden.setdefault(place.visible, {})
        if type(place.index) is not tuple:
            return names.keys
        if not place.indices:
            return {}
        spans = names.spans.setdefault((place.pe, place.version), _Spans())
        spans.add(address, ascending(place.indices))
        return spans.notes

    def note(self, address: Address) -> Any:
        """`None` unless it is a member."""
        self._index()
        place = parse(address)
        if (names := self._namespaces.get(place.namespace)) is None:
            return None
        if place.tag:
            return names.hidden.get(place.visible, {}).get(address)
        if type(place.index) is not tuple:
            return names.keys.get(address)
        spans = names.spans.get((place.pe, place.version))
        return spans.notes.get(address) if spans else None

    def discard(self, address: Address) -> None:
        self._index()
        place = parse(address)
        if (names := self._namespaces.get(place.namespace)) is None:
            return
        if place.tag:
            names.hidden.get(place.visible, {}).pop(address, None)
            if not names.hidden.get(place.visible, True):
                del names.hidden[place.visible]
        elif not place.is_span:
            names.keys.pop(address, None)
        elif place.indices and (spans := names.spans.get((place.pe, place.version))):
            spans.discard(address, ascending(place.indices))
            if not spans.rows:
                del names.spans[place.pe, place.version]
        if not (names.keys or names.hidden or names.spans):
            del self._namespaces[place.namespace]

    def overlapping(self, address: Address, *, hidden: bool = False) -> list[Address]:
        """Members that share a key with `address`; with `hidden`, those keys' hidden values too."""
        self._index()
        place = parse(address)
        if (names := self._namespaces.get(place.namespace)) is None:
            return []
        if place.tag:
            return [address] if address in names.hidden.get(place.visible, ()) else []
        found = _keys_within(address, place, names.keys)
        if place.indices and (spans := names.spans.get((place.pe, place.version))):
            found += spans.overlapping(ascending(place.indices))
        if hidden:
            for key in _keys_within(address, place, names.hidden):
                found += names.hidden[key]
        return found

    def members(self, namespace: Field | None = None, *, hidden: bool = False) -> Iterator[Address]:
        self._index()
        for name in list(self._namespaces) if namespace is None else [namespace]:
            if names := self._namespaces.get(name):
                yield from names.keys
                for spans in names.spans.values():
                    yield from (address for _, address, _ in spans.rows)
                for addresses in names.hidden.values() if hidden else ():
                    yield from addresses

    def candidates(
        self, namespace: Field | None, prefix: bytes, *, backwards: bool
    ) -> Iterator[list[Address]]:
        """`chunks` of `members`, and of all that is not indexed yet, as they were at this call.

        It parses nothing, and so is quick.
        """
        indexed: list[Address] = []
        for name in self._namespaces if namespace is None else [namespace]:
            if names := self._namespaces.get(name):
                indexed += names.keys
                indexed += (row[1] for spans in names.spans.values() for row in spans.rows)
        backlog = self._backlog = self._backlog or _Backlog(self.fresh)
        older = chunks(lambda: indexed, prefix, backwards)
        newer = chunks(lambda: backlog.addresses, prefix, backwards)
        return chain(newer, older) if backwards else chain(older, newer)

    def select(self, selection: Selection, *, hidden: bool) -> list[Address]:
        """Members that `selection` touches, once each."""
        found: list[Address] = []
        for namespace in selection.namespaces:
            found += self.members(namespace, hidden=hidden)
        for address in selection.addresses if self else ():
            found += self.overlapping(address, hidden=hidden)
        return list(dict.fromkeys(found))

    def _index(self) -> None:
        if not self.fresh:
            return
        for address in self.fresh:
            self.file(address)[address] = address
        if self._backlog:
            self._backlog.addresses, self._backlog = self.fresh.copy(), None
        self.fresh.clear()


def chunks(
    addresses: Callable[[], list[Address]], prefix: bytes, backwards: bool
) -> Iterator[list[Address]]:
    """As many addresses as there are now. A chunk in which none can have the prefix is empty."""
    count, step = len(addresses()), -1 if backwards else 1

    def sift(start: int) -> Iterator[list[Address]]:
        stretch = addresses()[start : min(start + _STRETCH_ADDRESSES, count)]
        # Searched in long calls, since a running kernel takes the GIL between any two.
        if prefix not in pack(stretch):
            yield []
            return
        for first in range(0, len(stretch), _CHUNK_ADDRESSES)[::step]:
            chunk = stretch[first : first + _CHUNK_ADDRESSES][::step]
            yield chunk if prefix in pack(chunk) else []

    return chain.from_iterable(map(sift, range(0, count, _STRETCH_ADDRESSES)[::step]))


def _keys_within(address: Address, place: Place, keys: Mapping[Address, object]) -> list[Address]:
    if not place.is_span:
        return [address] if address in keys else []
    span = place.indices
    if len(span) <= len(keys):
        return [key for key in map(place.at, span) if key in keys]
    return [
        key
        for key, other in zip(keys, map(parse, keys), strict=True)
        if (other.pe, other.version) == (place.pe, place.version)
        and isinstance(other.index, int)
        and other.index in span
    ]


class Selected:
    """Tells how much of an address a selection takes."""

    def __init__(self, selection: Selection) -> None:
        self._namespaces = set(selection.namespaces)
        self._exact = set(selection.addresses)
        self._catalog = Catalog(selection.addresses)

    def touches(self, address: Address) -> bool:
        if address in self._exact:
            return True
        place = parse(address)
        return place.namespace in self._namespaces or bool(self._catalog.overlapping(place.visible))

    def rest(self, address: Address) -> list[Address]:
        """What is left of a touched address: nothing, unless it is a block selected in part."""
        if address in self._exact:
            return []
        place = parse(address)
        if not place.is_span or place.namespace in self._namespaces:
            return []
        taken = (parse(other).indices for other in self._catalog.overlapping(address))
        return [place.at(span) for span in remainder(place.indices, taken)]
