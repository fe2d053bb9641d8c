"""A shard's recipes. One that has given its value is seldom read again, and gets packed."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable
from typing import Any

import msgspec

from herds_proto.keys import Address, pack
from herds_proto.ops import Transform

_BACKLOG_MAX = 1 << 17
_PACKED_WHEN_BUSY, _PACKED_WHEN_IDLE = 1 << 11, 1 << 15

_unpack = msgspec.msgpack.Decoder(
    tuple[int, tuple[Address, ...], tuple[Any, ...], tuple[Any, ...]]
).decode


class Recipes(dict[Address, Transform | bytes]):
    """Read a recipe with `of`. As bytes it takes a third of the memory."""

    def __init__(self, recipes: Any = ()) -> None:
        super().__init__(recipes)
        self._backlog: list[Address] = []

    def of(self, address: Address) -> Transform | None:
        recipe = self.get(address)
        return Transform(address, *_unpack(recipe)) if isinstance(recipe, bytes) else recipe

    def pack_soon(self, addresses: Collection[Address]) -> None:
        """Packing is a tenth of a small task's cost, so a burst leaves it to `pack_backlog`.

        Not one of recipes with inputs, as judged by the first: those take too much memory.
        """
        first = self.of(next(iter(addresses)))
        if first and not first.inputs and len(self._backlog) < _BACKLOG_MAX:
            self._backlog += addresses
        else:
            self.pack(addresses)

    def pack_backlog(self, evaluated: Container[Address], *, idle: bool) -> None:
        count = _PACKED_WHEN_IDLE if idle else _PACKED_WHEN_BUSY
        due = self._backlog[-count:]
        del self._backlog[-count:]
        self.pack(filter(evaluated.__contains__, due))  # A key may have been defined anew.

    def pack(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            recipe = self.get(address)
            if type(recipe) is Transform and recipe.options is None:
                try:
                    self[address] = pack((recipe.code, recipe.inputs, recipe.args, recipe.captures))
                except TypeError:  # A frozen argument may own a file, and so stays an object.
                    continue

    def packed_codes(self) -> set[int]:
        return {_unpack(recipe)[0] for recipe in self.values() if type(recipe) is bytes}
