"""A shard as the fewest records that rebuild it, and the repairs that follow a replay."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from itertools import islice

from herds_proto.errors import Fault, HerdsError
from herds_proto.keys import Address, describe
from herds_proto.ops import Builtin, Put, Transform
from herds_proto.values import Large, Stored
from herds_server.core.paging import larges_in, pages, weight
from herds_server.core.recipes import Recipes
from herds_server.core.records import Failed, Landed, Record, Results
from herds_server.core.residents import residents_in
from herds_server.core.shard import Shard

_BUILTIN_IDS_END = 1000
_UNPACKED_MAX = 4096


def snapshot(shard: Shard, pinned_codes: set[int]) -> Iterator[list[Record]]:
    """The shard as it is at this call, however it changes while the result is read."""
    _forget_unused_code(shard, pinned_codes)
    shard.dead_bytes = 0
    first: list[Record] = [upload for upload in shard.codes.values() if upload.payload is not None]
    first += shard.names.values()
    last: list[Record] = [shard.testimony(shard.witnessed)]
    last += [Failed(address, fault) for address, fault in shard.failures.items()]
    last += [
        Landed(address, shard.forwards.get(address), shard.children.get(address, []))
        for address in {**shard.forwards, **shard.children}
    ]
    last += shard.spawning.values()
    values = shard.witnessed | shard.values
    for address in shard.transient:
        values.pop(address, None)
    if shard.has_residents:
        values = {a: value for a, value in values.items() if not residents_in(value)}
    return _records(shard, first, Recipes(shard.recipes), values, last)


def _records(
    shard: Shard,
    first: list[Record],
    recipes: Recipes,
    values: dict[Address, Stored],
    last: list[Record],
) -> Iterator[list[Record]]:
    yield from _paged(first)
    unpacked = filter(None, map(recipes.of, recipes))
    while run := list[Record](islice(unpacked, _UNPACKED_MAX)):
        yield from _paged(run)
    addresses = list(values)
    for page, _ in pages(list(values.values())):
        records: list[Record] = [Results({a: values[a] for a in addresses[page] if a in recipes})]
        records += [
            Put(address, values[address], block=address in shard.blocks)
            for address in addresses[page]
            if address not in recipes and shard.owns(address)
        ]
        yield records
    yield from _paged(last)


def _paged(records: list[Record]) -> Iterator[list[Record]]:
    return (records[page] for page, _ in pages(records, _record_weight))


def _record_weight(record: Record) -> int:
    if type(record) is Transform and len(record.inputs) < 8 and not record.args + record.captures:
        return 256
    return weight(record)


def _forget_unused_code(shard: Shard, pinned: set[int]) -> None:
    nested = (d for spawning in shard.spawning.values() for d in spawning.definitions)
    used = pinned | {name.code for name in shard.names.values()}
    used |= codes_of([*shard.recipes.values(), *nested]) | shard.recipes.packed_codes()
    for code in shard.codes.keys() - used:
        if abs(code) > _BUILTIN_IDS_END:
            del shard.codes[code]


def codes_of(definitions: Iterable[object]) -> set[int]:
    recipes = [definition for definition in definitions if type(definition) is Transform]
    codes = {recipe.code for recipe in recipes}
    checks = {recipe.options.validate for recipe in recipes if recipe.options}
    return {code for code in codes | checks if isinstance(code, int)}


def forget_lost_values(shard: Shard) -> None:
    """Make lazy again each result whose file did not survive; a value that was put has failed."""
    kinds = {Large, list}
    # A result's file is never synced, so a power cut can leave it with its size but not its bytes.
    # The journal has checked the others.
    verify = functools.cache(lambda large: large.verify())
    for address in [a for a, value in shard.values.items() if type(value) in kinds]:
        larges = larges_in([shard.values[address]])
        if all(verify(large) if address in shard.recipes else large.present for large in larges):
            continue
        del shard.values[address]
        if address in shard.witnessed:
            shard.lost.add(address)
        if address not in shard.recipes:
            message = (
                f"the file that held {describe(address)} is missing or damaged, and there is no "
                "second copy. Put the value again."
            )
            shard.recipes[address] = Transform(address, Builtin.ALIAS)
            shard.failures[address] = Fault.of(HerdsError(message))
