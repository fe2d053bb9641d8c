"""One node's part in a deletion. The caller runs the rounds; see `herds.session.deletion`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from herds_proto.keys import Address, parse
from herds_proto.ops import Put, Remove, Selection, Transform
from herds_proto.spans import overlap, positions
from herds_server.core.catalog import Selected
from herds_server.core.shard import Shard, narrowed


def derived(shard: Shard, selection: Selection) -> list[Address]:
    """All that this node's recipes derive from the selection, sources before their readers."""
    found: dict[Address, None] = {}
    steps = [Selection([address], []) for address in selection.addresses]
    steps.append(Selection([], selection.namespaces))
    for step in steps:  # It grows as we go.
        for source, reader in shard.dependents.of(step, hidden=False):
            part = _tainted(reader, source, step.addresses[0]) if step.addresses else reader
            if part not in found:
                found[part] = None
                steps.append(Selection([part], []))
    return list(found)


def _tainted(reader: Address, source: Address, deleted: Address) -> Address:
    """The part of `reader` that derives from `deleted`: a map reads spans element by element."""
    out, read = parse(reader), parse(source)
    if not (out.is_span and read.is_span):
        return reader
    common = overlap(read.indices, parse(deleted).indices)
    return out.at(out.indices[positions(read.indices, common)])


class Survivor(NamedTuple):
    address: Address
    sources: list[Address]  # What it, or else its rest, reads of the selection.
    rest: list[Address]  # What is left of it, if it is a block that is selected in part.


def affected(shard: Shard, selection: Selection) -> list[Survivor]:
    """What must outlive the deletion: direct dependents, and the rest of each block it cuts."""
    selected = Selected(selection)
    reads: dict[Address, list[Address]] = {}
    for source, reader in shard.dependents.of(selection, hidden=True):
        if not selected.touches(reader):
            reads.setdefault(reader, []).append(source)
    survivors = [Survivor(reader, sources, []) for reader, sources in reads.items()]
    for address in shard.catalog.select(selection, hidden=False) if shard.blocks else ():
        if rest := selected.rest(address):
            recipe = shard.recipes.of(address)
            read = [s for span in rest for s in narrowed(recipe, span).inputs] if recipe else []
            survivors.append(Survivor(address, list(filter(selected.touches, read)), rest))
    return survivors


def release(shard: Shard, selection: Selection) -> list[Address]:
    """Delete leased keys, which are never blocks, with no regard for their dependents."""
    doomed = list(filter(shard.defines, selection.addresses))
    doomed += shard.catalog.select(Selection([], selection.namespaces), hidden=True)
    shard.erase(doomed, tuple(selection.namespaces))
    return doomed


def remove(shard: Shard, removal: Remove) -> list[Address]:
    """Delete the selection, and return the addresses that lost their definitions or values."""
    survivors = affected(shard, removal.selection)
    heirs = {a: _heirs(shard, a, rest, removal.splits.get(a)) for a, _, rest in survivors if rest}
    for address, _, rest in survivors:
        if not rest and address in shard.values:  # Defined since the caller's first round.
            shard.keep(address)
    # A block without heirs has changed since that round, and waits for the caller's next.
    doomed = [a for a in shard.catalog.select(removal.selection, hidden=True) if heirs.get(a, True)]
    shard.erase(doomed, tuple(removal.selection.namespaces))
    selected = Selected(Selection(doomed, []))
    # Not the ballots: they may be for another PE's key, and go by themselves once unneeded.
    views = [a for a in shard.transient if selected.touches(a) and not parse(a).tag]
    for address in views:
        shard.transient.remove(address)
        shard.values.pop(address, None)
    for definition in chain.from_iterable(heirs.values()):
        shard.define(definition)
    return doomed + views


def _heirs(
    shard: Shard, block: Address, rest: list[Address], split: list[Put] | None
) -> Sequence[Put | Transform]:
    """What takes the place of a block that is cut, unless the caller's `split` is out of date."""
    if split == [] and block not in shard.values and block not in shard.spawning:
        return shard.lazy_pieces(block, rest)
    return split if split and rest == [put.out for put in split] else ()
