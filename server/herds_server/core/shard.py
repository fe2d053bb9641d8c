"""One PE's keys: their recipes and values, and the rule that a key has one value.

Each lasting change appends the record that repeats it to `records`, and `replay` applies one.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from typing import Any

import msgspec

from herds_proto.errors import ConfigError, Diverged, DuplicateKey, Fault, HerdsError, MissingKey
from herds_proto.keys import Address, Field, Place, describe, pack, parse
from herds_proto.monitoring import Transfer
from herds_proto.ops import Builtin, Definition, Name, Put, Selection, Transform, Upload
from herds_proto.spans import overlap, positions, remainder
from herds_proto.values import Large, Stored, is_canonical, same
from herds_server.core.catalog import Catalog
from herds_server.core.dependents import Dependents
from herds_server.core.paging import weight
from herds_server.core.recipes import Recipes
from herds_server.core.records import (
    RECORD_BYTES,
    Erased,
    Failed,
    Landed,
    Record,
    Results,
    ShardRecord,
    Spawning,
    Witnessed,
)
from herds_server.core.residents import Resident, residents_in

_BUILTIN_NAMES = {Builtin.ALIAS: "transfer", Builtin.PICK: "output", Builtin.CONCAT: "concat"}


class Shard:
    def __init__(self, rank: int, records: list[Record]) -> None:
        self.rank = rank
        self.records = records
        # Beside the own keys' values, this holds copies of other PEs' and transient ones.
        self.values: dict[Address, Stored] = {}
        self.transient: set[Address] = set()  # Views into blocks, and ballots.
        self.recipes = Recipes()
        self.failures: dict[Address, Fault] = {}  # Keys whose own kernel failed.
        self.barren: set[Address] = set()  # May be defined anew, yet are worth another try.
        self.spawning: dict[Address, Spawning] = {}
        self.forwards: dict[Address, Address] = {}  # The `Ref` that a key's kernel returned.
        self.children: dict[Address, list[Address]] = {}  # What a key's kernel defined.
        self.witnessed: dict[Address, Stored] = {}
        self.lost: set[Address] = set()  # Witnessed, and to be computed again.
        self.codes: dict[int, Upload] = {code: Upload(code, n, None) for code, n in _builtins()}
        self.names: dict[str, Name] = {}
        self.catalog = Catalog()
        self.dependents = Dependents(self._sources_of, self.catalog)
        self.key_count = 0
        self.pulls_answered = 0
        self.blocks: dict[Address, tuple[Field, Field]] = {}  # Each one's namespace and version.
        self.has_residents = False  # Set by the evaluator, before it first uses a device.
        self.dead_bytes = 0  # About how much of the journal a compaction would save.
        self.on_transfer: Callable[[Transfer, list[Address]], None] | None = None  # While traced.
        self._prefix = pack(rank)
        self._block_families: Counter[tuple[Field, Field]] = Counter()
        head = pack((rank, 0, 0, 0))[:-3]
        self._plain_addresses = head, head + b"\xff" * 4  # Own, untagged ones sort between these.

    def owns(self, address: Address) -> bool:
        return address.startswith(self._prefix, 1)

    def defines(self, address: Address) -> bool:
        """Whether this very address has a recipe or was put."""
        return address in self.recipes or (
            address in self.values and address not in self.transient and self.owns(address)
        )

    def contains(self, address: Address) -> bool:
        """Whether it is defined, by itself or as part of blocks."""
        return self.defines(address) or self.view(address) is not None

    def view(self, address: Address, *, to_run: bool = False) -> Transform | None:
        """The recipe that cuts a key or span out of what holds it, if all of it is defined.

        One `to_run` may hold values in place of inputs, and so must not run after a deletion.
        """
        place = parse(address)
        if place.tag or not (place.is_span or self._block_families[place.family]):
            return None
        if place.is_span and (listing := self._list_single_keys(address, place, to_run)):
            return listing
        sources = self.catalog.overlapping(address)
        held = sum(len(overlap(place.indices, parse(source).indices)) for source in sources)
        if not sources or held != len(place.indices):
            return None
        return Transform(address, Builtin.ASSEMBLE, tuple(sources))

    def _list_single_keys(self, address: Address, span: Place, to_run: bool) -> Transform | None:
        """The view of a span whose keys were each defined by themselves."""
        if not span.indices or not self.defines(span.at(span.indices[0])):
            return None
        keys = span.each()
        if self.transient and not self.transient.isdisjoint(keys):
            return None
        if to_run:  # As inputs, each would be looked up twice more.
            with contextlib.suppress(KeyError):
                values = tuple(map(self.values.__getitem__, keys))
                return Transform(address, Builtin.LIST, (), values)
        lazy = filterfalse(self.values.__contains__, keys)
        are_defined = all(map(self.recipes.__contains__, lazy))
        return Transform(address, Builtin.LIST, keys) if are_defined else None

    def _lies_in_block(self, address: Address) -> bool:
        near = parse(address).family in self._block_families
        return near and bool(self.catalog.overlapping(address))

    # Definitions

    def define(self, definition: Put | Transform) -> None:
        """Accept a key, or do nothing if it has that definition already, or raise."""
        if type(definition) is Transform:
            self._bind_names(definition)
        if self._make_room(definition):
            self._insert(definition)
            self.records.append(definition)

    def sift(
        self, definitions: Iterable[Definition], start: Callable[[list[Transform]], None]
    ) -> Iterator[Definition]:
        """`define` each key that is plainly new, at a quarter of the cost, and yield all else.

        Those of the new recipes that may start at once are passed to `start`.
        """
        values, recipes, (low, high) = self.values, self.recipes, self._plain_addresses
        codes: dict[Any, Upload] = self.codes
        blocks = self.blocks
        run: list[Any] = []
        code = None  # That of the last recipe, which the next one tends to share.
        for new in definitions:
            if type(new) is Transform:
                address = new.out
                if new.code != code:
                    code = codes[new.code].code if new.code in codes else None
                if (
                    code is not None
                    and new.options is None
                    and low <= address < high
                    and address not in values
                    and not (blocks and self._lies_in_block(address))
                    and recipes.setdefault(address, new) is new
                ):
                    new.code = code  # One int object for all of its recipes.
                    run.append(new)
                    continue
            elif type(new) is Put:
                address = new.out
                if (
                    not new.block
                    and low <= address < high
                    and address not in values
                    and address not in recipes
                    and not (blocks and self._lies_in_block(address))
                ):
                    values[address] = new.value
                    run.append(new)
                    continue
            if run:
                self._admit(run, start)
                run = []
            yield new
        self._admit(run, start)

    def _admit(self, run: list[Any], start: Callable[[list[Transform]], None]) -> None:
        self.records += run
        self.key_count += len(run)
        keys, readers, eager = self.catalog.fresh, self.dependents.fresh, []
        for new in run:
            keys.append(new.out)
            if type(new) is Transform:
                if new.inputs:
                    readers.append(new.out)
                if new.eager:
                    eager.append(new)
        if eager:
            start(eager)

    def upload(self, upload: Upload) -> None:
        if upload.code not in self.codes:
            self.codes[upload.code] = upload
            self.records.append(upload)
            self.dead_bytes += getattr(upload.payload, "nbytes", 0)  # It may soon be.

    def name(self, name: Name) -> None:
        self._write(name)

    def _insert(self, definition: Put | Transform) -> None:
        address = definition.out
        if type(definition) is Put:
            self.values[address] = definition.value
        else:
            self.recipes[address] = definition  # type: ignore[assignment]
            self.dependents.fresh.append(address)
        self.catalog.fresh.append(address)
        self.key_count += 1
        if _may_be_block(definition) and (place := parse(address)).is_span:
            self.blocks[address] = place.family
            self._block_families[place.family] += 1

    def _bind_names(self, recipe: Transform) -> None:
        recipe.code, recipe.captures = self._bind(recipe.code, recipe.captures, recipe.out)
        if (options := recipe.options) and options.validate is not None:
            options.validate, options.validate_captures = self._bind(
                options.validate, options.validate_captures, recipe.out
            )

    def _bind(self, code: int | str, captures: Any, out: Address) -> tuple[int, tuple[Any, ...]]:
        if isinstance(code, str) and (name := self.names.get(code)):
            return name.code, name.captures
        if isinstance(code, int) and code in self.codes:
            return code, captures
        raise MissingKey(
            f"{describe(out)} uses the transform {code!r}, which is not registered; "
            "call register(fn, name=...) first"
        )

    def _make_room(self, definition: Put | Transform) -> bool:
        """Whether to insert a definition that may clash with another."""
        address = definition.out
        if not self.owns(address):
            raise ConfigError(f"{describe(address)} was sent to PE {self.rank}")
        if not self.defines(address):
            place = parse(address)
            may_overlap = place.is_span or place.family in self._block_families
            if may_overlap and (held := self.catalog.overlapping(address)):
                self._displace(held, address)
            return True
        if self._is_replaceable(address):
            self._drop(address)
            return True
        if not self._repeats(definition):
            how = "a transform" if address in self.recipes else "a value"
            raise DuplicateKey(
                f"{describe(address)} is already defined differently, by {how}. "
                "Write a new version, or delete the key first."
            )
        return False

    def _displace(self, held: list[Address], address: Address) -> None:
        """Take the keys of `address` away from what holds them, if all of that has failed."""
        pieces: list[Transform] = []
        for holder in held:
            if holder not in self.failures or holder in self.witnessed:
                raise DuplicateKey(
                    f"{describe(address)} cannot be defined: it overlaps {describe(holder)}. "
                    "Write a new version, or delete that first."
                )
            place = parse(holder)
            if rest := remainder(place.indices, [parse(address).indices]):
                pieces += self.lazy_pieces(holder, list(map(place.at, rest)))
        self.erase(held, ())
        for piece in pieces:
            self._write(piece)

    def lazy_pieces(self, block: Address, spans: list[Address]) -> list[Transform]:
        """Recipes for parts of a block that has no value."""
        recipe = self.recipes.of(block)
        if recipe is None or recipe.options is None or block in self.witnessed:
            raise HerdsError(
                f"the value of {describe(block)} was lost, so these keys can only be deleted or "
                "defined anew all together."
            )
        return [narrowed(recipe, span) for span in spans]

    def _is_replaceable(self, address: Address) -> bool:
        if address in self.values or address in self.witnessed:
            return False
        kernel = address
        if (recipe := self.recipes.of(address)) and recipe.code == Builtin.PICK and recipe.inputs:
            kernel = recipe.inputs[0]
        return address in self.barren or kernel in self.failures

    def _repeats(self, new: Put | Transform) -> bool:
        old = self.recipes.of(new.out)
        if isinstance(new, Put):
            return old is None and same(self.values[new.out], new.value)
        return (
            old is not None
            and (old.code, old.inputs, _shape(old)) == (new.code, new.inputs, _shape(new))
            and same([[*old.args], [*old.captures]], [[*new.args], [*new.captures]])
        )

    # Results

    def accept(self, results: dict[Address, Stored]) -> dict[Address, Fault]:
        """Store what recipes gave. Those that contradict a witness are taken out and returned."""
        diverged = {
            address: self.fail(address, Fault.of(_divergence(address)))
            for address in (results if self.witnessed else ())
            if address in self.witnessed and not same(results[address], self.witnessed[address])
        }
        if self.lost:
            self.lost.difference_update(results)
        for address in diverged:
            del results[address]
        self.values.update(results)
        if self.transient:
            results = {a: value for a, value in results.items() if a not in self.transient}
        if self.has_residents:
            results = {a: value for a, value in results.items() if not residents_in(value)}
        if results:
            self.records.append(Results(results))
            self.recipes.pack_soon(results)
        return diverged

    def fail(self, address: Address, fault: Fault) -> Fault:
        if address in self.recipes:
            fault = Fault(fault.kind, fault.message, fault.cause, origin=address)
            self._write(Failed(address, fault))
        return fault

    def spawn(self, spawning: Spawning) -> None:
        self._write(spawning)

    def land(self, landed: Landed) -> None:
        self._write(landed)

    def witness(self, addresses: Iterable[Address]) -> None:
        """Note values that are about to leave. Only a large one can be lost and recomputed."""
        holders = [source for address in addresses for source in self._holders(address)]
        if self.has_residents:  # A block was downloaded when a view was cut from it.
            blocks: dict[Address, Any] = {source: self.values.get(source) for source in holders}
            self.accept(
                {a: b.stored for a, b in blocks.items() if type(b) is Resident and b.stored}
            )
        sources = [source for source in holders if type(self.values.get(source)) is Large]
        if results := [s for s in sources if s in self.recipes and s not in self.witnessed]:
            self._write(self.testimony({address: self.values[address] for address in results}))

    @staticmethod
    def testimony(results: dict[Address, Any]) -> Witnessed:
        kept = tuple(large for large in results.values() if not is_canonical(large))
        return Witnessed(list(results), kept)

    def _holders(self, address: Address) -> list[Address]:
        return self.catalog.overlapping(address) if address in self.transient else [address]

    # Deletion

    def keep(self, address: Address) -> None:
        """Store a key by value, so that it needs its inputs no longer."""
        if address not in self.recipes:
            return
        if address not in self.values or residents_in(self.values[address]):
            raise HerdsError(f"{describe(address)} lost its value during a delete; call it again")
        self._write(Put(address, self.values[address], parse(address).is_span))

    def erase(self, addresses: list[Address], namespaces: tuple[Field, ...]) -> None:
        """`addresses` include all that the `namespaces` hold."""
        if addresses:
            others = [a for a in addresses if not (namespaces and parse(a).namespace in namespaces)]
            self._write(Erased(others, namespaces))

    def _drop(self, address: Address) -> None:
        if not self.defines(address):
            return
        value = self.values.pop(address, None)
        self.dead_bytes += 2 * (RECORD_BYTES + len(address)) + weight(value)
        if address in self.recipes:
            self.dependents.discard(address)
            self.barren.discard(address)
            for table in (
                self.recipes,
                self.failures,
                self.spawning,
                self.forwards,
                self.children,
                self.witnessed,
            ):
                if address in table:
                    self.dead_bytes += weight(table.pop(address))
        if family := self.blocks.pop(address, None):
            self._block_families[family] -= 1
            if not self._block_families[family]:
                del self._block_families[family]
        self.catalog.discard(address)
        self.key_count -= 1

    def _sources_of(self, address: Address) -> tuple[Address, ...]:
        inputs = recipe.inputs if (recipe := self.recipes.of(address)) else ()
        return (*inputs, self.forwards[address]) if address in self.forwards else inputs

    # The journal

    def _write(self, record: ShardRecord) -> None:
        self.replay(record)
        self.records.append(record)

    def replay(self, record: ShardRecord) -> None:
        match record:
            case Put() | Transform():
                if record.out in self.values or record.out in self.recipes:
                    self._drop(record.out)
                self._insert(record)
            case Results():
                self.values.update(record.values)
                self.recipes.pack(record.values)
            case Upload():
                self.codes[record.code] = record
            case Name():
                self.dead_bytes += weight(self.names.get(record.name))
                self.names[record.name] = record
            case Failed():
                self.spawning.pop(record.address, None)
                self.values.pop(record.address, None)  # A lost value that came out differently.
                self.failures[record.address] = record.fault
            case Spawning():
                self.spawning[record.address] = record
                self.dead_bytes += weight(record)
            case Landed():
                self.spawning.pop(record.address, None)
                if record.children:
                    self.children[record.address] = record.children
                if record.forward:
                    self.forwards[record.address] = record.forward
                    self.dependents.fresh.append(record.address)
            case Witnessed():
                self.witnessed |= {a: self.values[a] for a in record.addresses if a in self.values}
            case Erased():
                named = self.catalog.select(Selection([], [*record.namespaces]), hidden=True)
                for address in record.addresses + named:
                    self._drop(address)


def narrowed(recipe: Transform, span: Address) -> Transform:
    """A block's recipe for only some of its keys. It reads spans element by element."""
    where = positions(parse(recipe.out).indices, parse(span).indices)
    inputs = tuple(
        place.at(place.indices[where]) if (place := parse(source)).is_span else source
        for source in recipe.inputs
    )
    return msgspec.structs.replace(recipe, out=span, inputs=inputs)


def _builtins() -> Iterable[tuple[int, str]]:
    return ((int(code), name) for code, name in _BUILTIN_NAMES.items())


def _may_be_block(definition: Put | Transform) -> bool:
    return definition.block if type(definition) is Put else definition.options is not None  # type: ignore[union-attr]


def _shape(recipe: Transform) -> tuple[int, str]:
    """The options that decide a recipe's value; the others only guard it."""
    return (recipe.options.outputs, recipe.options.mapping) if recipe.options else (0, "")


def _divergence(address: Address) -> Diverged:
    return Diverged(
        f"{describe(address)} was lost, and its kernel now gives another value than the one "
        "handed out before. Make the kernel deterministic (use herds.context().rng), then delete "
        "the key and define it again."
    )
