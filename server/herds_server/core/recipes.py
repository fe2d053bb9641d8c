"""A shard's recipes. One that has given its value is seldom read again, and is kept packed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from herds_proto.keys import Address, pack
from herds_proto.ops import Transform

_unpack = msgspec.msgpack.Decoder(
    tuple[int, tuple[Address, ...], tuple[Any, ...], tuple[Any, ...]]
).decode


class Recipes(dict[Address, Transform | bytes]):
    """Read a recipe with `of`. As bytes it takes a third of the memory."""

    def of(self, address: Address) -> Transform | None:
        recipe = self.get(address)
        return Transform(address, *_unpack(recipe)) if isinstance(recipe, bytes) else recipe

    def shelve(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            recipe = self.get(address)
            if type(recipe) is Transform and recipe.options is None:
                try:
                    self[address] = pack((recipe.code, recipe.inputs, recipe.args, recipe.captures))
                except TypeError:  # A frozen argument may own a file, and so stays an object.
                    continue

    def shelved_codes(self) -> set[int]:
        return {_unpack(recipe)[0] for recipe in self.values() if type(recipe) is bytes}
