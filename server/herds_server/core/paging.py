"""Cuts long lists into pages that make messages of a good size, without encoding them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from herds_proto.link.window import PACKET_BYTES
from herds_proto.values import Large, Packed

_PAGE_ITEMS = 4096
_NUMBER_BYTES = 9
_NUMBERS = {int, float, bool, type(None)}


def weight(item: Any) -> int:
    """About how many bytes `item` takes in a message."""
    kind = type(item)
    if kind in _NUMBERS:
        return _NUMBER_BYTES
    if kind is bytes or kind is str:
        return len(item) if kind is bytes or item.isascii() else 4 * len(item)
    if kind is Packed:
        return int(item.nbytes)
    if isinstance(item, (list, tuple)):
        return sum(map(weight, item))
    if isinstance(item, msgspec.Struct):
        return weight(msgspec.structs.astuple(item))
    return _NUMBER_BYTES


def pages(
    items: Sequence[Any], weigh: Callable[[Any], int] = weight
) -> Iterator[tuple[slice, int]]:
    """Slices that cover `items`, with their weights. An empty list has one empty page."""
    for start in range(0, max(len(items), 1), _PAGE_ITEMS):
        run = items[start : start + _PAGE_ITEMS]
        first, page_bytes = start, 0
        if set(map(type, run)) <= _NUMBERS:
            page_bytes = _NUMBER_BYTES * len(run)
        else:
            for position, item in enumerate(run, start):
                if page_bytes >= PACKET_BYTES:
                    yield slice(first, position), page_bytes
                    first, page_bytes = position, 0
                page_bytes += weigh(item)
        yield slice(first, start + len(run)), page_bytes


def larges_in(values: Iterable[Any]) -> Iterator[Large]:
    for value in values:
        if type(value) is Large:
            yield value
        elif type(value) is list:
            yield from larges_in(value)
