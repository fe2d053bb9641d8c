"""Keys as users name them, and addresses as nodes know them.

An address is the MessagePack array `[pe, namespace, index, version]`, kept as bytes: it names one
value in the whole cluster, hashes once and takes a third of a tuple's memory. Its index may be a
span, `[start, step, count]`, for a block of keys. A fifth element tags a hidden value that belongs
to the key, such as the joint result of a transform with several outputs.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import msgspec
import xxhash

from herds_proto.errors import HerdsError, MissingKey

Field: TypeAlias = int | str
Address: TypeAlias = bytes

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
FIELD_CHARS_MAX = 1024

pack = msgspec.msgpack.Encoder().encode


class Key(NamedTuple):
    namespace: Field
    index: Field  # type: ignore[assignment]  # Shadows tuple.index.
    version: Field


@dataclass(frozen=True, slots=True)
class KeyRange:
    """The keys `(namespace, i, version)` for each `i` in `range`."""

    namespace: Field
    range: builtins.range
    version: Field = 0

    def __post_init__(self) -> None:
        if not isinstance(self.range, range):
            raise TypeError(f"a KeyRange needs a range of indices, not {self.range!r:.80}")
        for index in (*self.range[:1], *self.range[-1:], self.range.step):
            check_field(index, "index")
        object.__setattr__(self, "namespace", check_field(self.namespace, "namespace"))
        object.__setattr__(self, "version", check_field(self.version, "version"))

    def __repr__(self) -> str:
        return f"KeyRange({self.namespace!r}, {self.range!r}, {self.version!r})"

    def __len__(self) -> int:
        return len(self.range)

    def __iter__(self) -> Iterator[Key]:
        return (Key(self.namespace, index, self.version) for index in self.range)

    def __getitem__(self, position: int | slice) -> Key | KeyRange:
        if isinstance(position, slice):
            return KeyRange(self.namespace, self.range[position], self.version)
        return Key(self.namespace, self.range[position], self.version)


class Ref:
    """A key, or a range of keys, on a given PE."""

    __slots__ = ("address", "is_range", "pe")

    def __init__(self, key: tuple[Any, Any, Any] | KeyRange, pe: int) -> None:
        self.pe = check_pe(pe, INT64_MAX)
        self.is_range = isinstance(key, KeyRange)
        if isinstance(key, KeyRange):
            self.address = Place(self.pe, key.namespace, 0, key.version).at(key.range)
        else:
            self.address = pack((self.pe, *check_key(key)))

    @property
    def key(self) -> Key | KeyRange:
        return parse(self.address).key

    def __iter__(self) -> Iterator[Any]:
        return iter((self.key, self.pe))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self.address == other.address

    def __hash__(self) -> int:
        return hash(self.address)

    def __reduce__(self) -> tuple[type[Ref], tuple[Any, ...]]:
        return Ref, tuple(self)

    def __repr__(self) -> str:
        key = self.key
        return f"Ref({key if isinstance(key, KeyRange) else tuple(key)!r}, pe={self.pe})"


def check_field(value: Any, name: str) -> Field:
    if isinstance(value, str):
        if len(value) > FIELD_CHARS_MAX:
            raise ValueError(
                f"a key's {name} has {len(value):,} characters; the limit is {FIELD_CHARS_MAX:,}"
            )
        return value.encode().decode()  # Drops a subclass, and refuses lone surrogates.
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"a key's {name} must be an int or a str, not {value!r:.80}")
    number = operator.index(value)
    if not INT64_MIN <= number <= INT64_MAX:
        raise ValueError(f"a key's {name} must fit in 64 signed bits")
    return number


def check_key(key: Any) -> Key:
    if not isinstance(key, tuple) or len(key) != 3:
        if isinstance(key, KeyRange):
            raise not_single(key)
        raise TypeError(f"a key is a tuple (namespace, index, version), not {key!r:.80}")
    return Key(*map(check_field, key, Key._fields))


def not_single(keys: KeyRange | Ref) -> TypeError:
    return TypeError(
        f"a single key is needed here, not {keys!r:.120}. Use map for a call on each key, "
        "concat to join their values into one, or a list of the keys."
    )


def check_pe(pe: Any, npes: int) -> int:
    if isinstance(pe, bool) or not hasattr(type(pe), "__index__"):
        raise TypeError(f"a PE is an int, not {pe!r:.80}")
    if not 0 <= pe < npes:
        known = "" if npes == INT64_MAX else f": the cluster has PEs 0 to {npes - 1}"
        raise ValueError(f"PE {pe} is out of range{known}")
    return operator.index(pe)


def home_of(index: Field, npes: int) -> int:
    return (xxhash.xxh3_64_intdigest(index.encode()) if isinstance(index, str) else index) % npes


class Place(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An address, taken apart."""

    pe: int
    namespace: Field
    index: Field | tuple[int, int, int]
    version: Field
    tag: str = ""

    @property
    def is_span(self) -> bool:
        return isinstance(self.index, tuple)

    @property
    def indices(self) -> range:
        """The numeric indices that this covers."""
        if isinstance(self.index, tuple):
            start, step, count = self.index
            return range(start, start + step * count, step) if step else range(0)
        return range(0) if isinstance(self.index, str) else range(self.index, self.index + 1)

    @property
    def key(self) -> Key | KeyRange:
        if isinstance(self.index, tuple):
            return KeyRange(self.namespace, self.indices, self.version)
        return Key(self.namespace, self.index, self.version)

    @property
    def family(self) -> tuple[Field, Field]:
        """Only keys and spans that share this can overlap."""
        return self.namespace, self.version

    @property
    def visible(self) -> Address:
        """The address without its tag."""
        return pack((self.pe, self.namespace, self.index, self.version))

    def at(self, where: int | range) -> Address:
        """The address of another index or span, with the same PE, namespace and version."""
        if isinstance(where, int):
            return pack((self.pe, self.namespace, where, self.version))
        span = (where.start, where.step if len(where) > 1 else 1, len(where))
        return pack((self.pe, self.namespace, span, self.version))

    def each(self) -> tuple[Address, ...]:
        """The address of each key in this span."""
        fields = repeat(self.pe), repeat(self.namespace), self.indices, repeat(self.version)
        return tuple(map(pack, zip(*fields)))  # noqa: B905

    def tagged(self, tag: str, pe: int) -> Address:
        return pack((pe, self.namespace, self.index, self.version, tag))


_decode_place = msgspec.msgpack.Decoder(Place).decode


def parse(address: Address) -> Place:
    try:
        return _decode_place(address)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Nodes don't spend time checking each address, so a malformed one must be harmless.
        return Place(-1, "<malformed>", address.hex(), 0)


def owner(address: Address) -> int:
    if len(address) > 1 and address[1] < 0x80:  # MessagePack's one-byte integers.
        return address[1]
    return parse(address).pe


def by_owner(addresses: list[Address]) -> dict[int, list[Address]]:
    groups: dict[int, list[Address]] = {}
    for address in addresses:
        groups.setdefault(owner(address), []).append(address)
    return groups


def ref_to(address: Address) -> Ref:
    place = parse(address)
    return Ref(place.key, place.pe)


def describe(address: Address) -> str:
    """An address, for a message."""
    place = parse(address)
    index = place.indices if place.is_span else place.index
    noun = "keys" if place.is_span else "key"
    return f"{noun} {(place.namespace, index, place.version)!r} on PE {place.pe}"


def missing(address: Address, reader: Address | None = None) -> MissingKey:
    state = "are not all defined" if parse(address).is_span else "is not defined"
    needed = f", but {describe(reader)} needs that" if reader else ""
    return MissingKey(
        f"{describe(address)} {state}{needed}. Define it first, or fetch with wait=True."
    )


def damaged(address: Address) -> HerdsError:
    return HerdsError(
        f"the file that holds {describe(address)} is missing or damaged. "
        "Restart that node, which repairs or recomputes it."
    )
