"""Cuts ranges of keys into chunks: spans that each lie on one PE and make one block."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from herds_proto.blocks import Block, Ragged, block_of
from herds_proto.keys import Address, KeyRange, Place, Ref, check_pe
from herds_proto.spans import overlap

# Powers of two, so that the chunks of equally long ranges line up.
ARRAY_CHUNK_KEYS = 1 << 19
LIST_CHUNK_KEYS = 1 << 12
_SPREAD_CHUNK_KEYS = 64  # One corrupted element costs its replica the whole chunk's vote.
_CHUNKS_PER_PE_MIN = 16
_CHUNKS_MAX = 1 << 24
_CHUNK_BYTES = 16 << 20
_SAMPLES = 16


class Placed(NamedTuple):
    """A range of keys, on one PE or else each on its home."""

    keys: KeyRange
    pe: int | None

    @property
    def handle(self) -> KeyRange | Ref:
        return self.keys if self.pe is None else Ref(self.keys, self.pe)

    def overlaps(self, other: Placed) -> bool:
        a, b = self.keys, other.keys
        if None not in (self.pe, other.pe) and self.pe != other.pe:
            return False
        return (a.namespace, a.version) == (b.namespace, b.version) and bool(
            overlap(a.range, b.range)
        )


class Chunk(NamedTuple):
    pe: int
    address: Address


def as_range(key: Any, pe: int | None, npes: int) -> Placed | None:
    """Where a range lives; `None` if `key` is not one."""
    if type(key) is Ref:
        key, pe = key.key, key.pe
    if not isinstance(key, KeyRange):
        return None
    return Placed(key, None if pe is None else check_pe(pe, npes))


def chunks(
    ranges: Sequence[Placed], npes: int, size: int = ARRAY_CHUNK_KEYS
) -> Iterator[tuple[slice, list[Chunk]]]:
    """For equally long ranges: slices of positions, each with every range's chunk for it."""
    span = ranges[0].keys.range
    if span[size * _CHUNKS_MAX :]:  # Its length may be more than `len` can tell.
        raise ValueError(
            f"{ranges[0].keys} is too long: the limit is {_CHUNKS_MAX:,} chunks, here of {size:,} "
            "keys each. Split it over several calls, or remove a whole namespace with drop."
        )
    count = len(span)
    if other := next((r for r in ranges if len(r.keys) != count), None):
        raise ValueError(
            f"the ranges must be equally long, but {ranges[0].keys} has {count:,} keys "
            f"and {other.keys} has {len(other.keys):,}"
        )
    # Positions this far apart have the same home in every range.
    period = math.lcm(*(npes // math.gcd(r.keys.range.step, npes) for r in ranges if r.pe is None))
    for row in range(0, count, period * size):
        for first in range(row, min(row + period, count)):
            positions = slice(first, min(row + period * size, count), period)
            yield positions, [_chunk(placed, positions, npes) for placed in ranges]


def map_chunk_keys(
    target: Placed,
    sources: Sequence[Placed],
    npes: int,
    asked: int | None,
    *,
    vectorized: bool,
    spread: bool,
) -> int:
    """How many keys of a map are evaluated, and held in memory, together."""
    if asked is not None and operator.index(asked) < 1:
        raise ValueError(f"chunk must be at least 1, not {asked}")
    if any(source.overlaps(target) for source in sources):
        return 1  # A recurrence: a chunk would wait for itself.
    if asked is not None:
        return operator.index(asked)
    if vectorized:
        return ARRAY_CHUNK_KEYS
    # The fewer the keys, the likelier it is that each is slow or large.
    chunk_count = _CHUNKS_PER_PE_MIN * (npes if target.pe is None else 1)
    keys_max = _SPREAD_CHUNK_KEYS if spread else LIST_CHUNK_KEYS
    return _power_of_two(len(target.keys.range[: keys_max * chunk_count]) / chunk_count)


def _power_of_two(limit: float) -> int:
    """The largest one within `limit`, or else 1."""
    return 1 << (max(int(limit), 1).bit_length() - 1)


def _chunk(placed: Placed, positions: slice, npes: int) -> Chunk:
    keys = placed.keys
    span = keys.range[positions]
    pe = span[0] % npes if placed.pe is None else placed.pe
    return Chunk(pe, Place(pe, keys.namespace, 0, keys.version).at(span))


class Rows:
    """What was put into a range, ready to be cut into blocks."""

    def __init__(self, values: Any, count: int) -> None:
        is_sequence = hasattr(values, "__len__") and hasattr(values, "__getitem__")
        if not is_sequence or isinstance(values, Mapping):
            raise TypeError(f"a KeyRange takes a sequence or an array, not {values!r:.80}")
        if len(values) != count:
            raise ValueError(
                f"the KeyRange has {count:,} keys, but there are {len(values):,} values"
            )
        if isinstance(values, np.memmap):
            values = np.asarray(values)
        self._count = count
        self._values = values = getattr(values, "iloc", values)  # Or pandas would go by label.
        if isinstance(values, np.ndarray | Ragged):
            keys_max, row_bytes = ARRAY_CHUNK_KEYS, values.nbytes / max(count, 1)
        else:
            sample = [values[i] for i in range(0, count, count // _SAMPLES + 1)]
            keys_max, row_bytes = LIST_CHUNK_KEYS, max(map(_size, sample), default=0)
        self.chunk_keys = min(keys_max, _power_of_two(_CHUNK_BYTES / max(row_bytes, 1)))

    def block(self, positions: slice) -> Block:
        values = self._values
        if isinstance(values, np.ndarray | Ragged):
            return values[positions]
        if isinstance(values, list | tuple | range):
            return block_of(list(values[positions]))
        return block_of([values[i] for i in range(self._count)[positions]])


def _size(value: Any) -> int:
    return int(getattr(value, "nbytes", 0)) or sys.getsizeof(value)
