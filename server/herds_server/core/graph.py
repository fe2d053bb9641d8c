"""Which keys are needed, what each waits for, and the order in which to compute them.

A needed key without a value is in exactly one state:

    queued     its inputs are stored or queued before it
    blocked    it has an edge in `waiters` from each input that is neither
    pulling    it lives on another PE, which has been asked for it
    undefined  it lives here, and nobody has defined it yet
    spawning   its kernel has run, and the keys that it defined are on their way (see the shard)

A queued key counts as an input at once, so that a whole chain is queued in one go and never waits
for the core. If it then gives no value, its successors bounce and are demanded afresh.

Nothing here looks for missing keys or cycles: both just wait, until a caller surveys the graph.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import filterfalse, groupby, repeat
from typing import Any

import msgspec

from herds_proto.errors import Fault
from herds_proto.keys import Address, parse
from herds_proto.monitoring import Output
from herds_proto.ops import Builtin, Transform
from herds_server.core.relay import Relay
from herds_server.core.residents import residents_in
from herds_server.core.shard import Shard
from herds_server.core.trials import Trials


class Demand:
    """Somebody's interest in some keys."""

    audience = ""  # See `relay.Listener`.
    errand: Builtin | None = None  # What a value on a device needs before it is ready.

    def __init__(self) -> None:
        self.pending: set[Address] = set()

    def ready(self, addresses: list[Address]) -> None:
        """These have values now, and have left `pending`."""

    def failed(self, addresses: list[Address], fault: Fault) -> None:
        """These cannot be computed, and have left `pending`."""

    def deleted(self, addresses: list[Address]) -> None:
        """These have lost their definitions, whether or not they are `pending`."""

    def printed(self, outputs: dict[Address, Output]) -> None:
        """Kernels have printed on the way to these."""


class _Blocked(msgspec.Struct, gc=False):
    recipe: Transform
    absent: int = 0


class Graph:
    def __init__(self, shard: Shard, npes: int, trials: Trials) -> None:
        self.queue: deque[Transform] = deque()
        self.errands: deque[Transform] = deque()
        self.queued: dict[Address, Transform] = {}  # Until its outcome is collected.
        self.blocked: dict[Address, _Blocked] = {}
        self.pulling: set[Address] = set()
        self.undefined: dict[Address, None] = {}
        self.deferring: set[int | str] = set()  # Code whose result may come later than it returns.
        self.pull_changes: dict[Address, bool] = {}  # For the owners: wanted, or no longer.
        self.abandoned = False  # Whether something queued may no longer be needed.
        self.progress = 0
        self.crossings = 0  # Peers' pulls that led to ours, since nothing was last blocked.
        self._shard, self._npes, self._trials = shard, npes, trials
        self._waiters: dict[Address, dict[Address, None]] = {}
        self._watchers: dict[Address, tuple[Demand, ...]] = {}
        self._undefined_spans = False
        self.relay = Relay(self._watchers, self.unfinished)

    def unfinished(self) -> dict[Address, Transform]:
        return {address: entry.recipe for address, entry in self.blocked.items()} | self.queued

    # Interest

    def want(self, demand: Demand, addresses: Sequence[Address]) -> None:
        if not self.blocked:
            self.crossings = 0
        values, watchers = self._shard.values, self._watchers
        absent = list(filterfalse(values.__contains__, addresses))
        stored = list(addresses) if len(absent) < len(addresses) else []
        if stored and absent:
            stored = list(filter(values.__contains__, stored))
        fresh: dict[Address, tuple[Demand, ...]] = dict.fromkeys(absent, (demand,))
        for address in list(filter(watchers.__contains__, fresh)):
            others = watchers[address]
            fresh[address] = others if demand in others else (*others, demand)
        watchers.update(fresh)
        demand.pending.update(fresh)
        self.relay.claim(demand, addresses)
        if stored or not absent:
            self._offer(demand, stored)
        if self._shard.blocks:
            self._run_errands(absent)
        self.demand(absent)

    def release(self, demand: Demand, addresses: Iterable[Address] | None = None) -> None:
        """End an interest, in all of its keys or in some, and the work that only it needed."""
        released = sorted(demand.pending if addresses is None else demand.pending & set(addresses))
        demand.pending.difference_update(released)
        for address in released:
            if others := tuple(d for d in self._watchers.pop(address, ()) if d is not demand):
                self._watchers[address] = others
        self._withdraw(released)

    def is_awaited(self, address: Address) -> bool:
        return address in self._watchers or address in self._waiters

    def needed(self, queue: Sequence[Transform]) -> set[Address]:
        """Every address that some interest still depends on, given what is queued."""
        needed = {*self._watchers, *self._waiters}
        for entry in self.blocked.values():
            needed.update(entry.recipe.inputs)
        for recipe in reversed(queue):
            if recipe.out in needed:
                needed.update(recipe.inputs)
        return needed

    def waits_of(self, address: Address) -> list[Address]:
        inputs = self.blocked[address].recipe.inputs
        return [i for i in inputs if i in self.queued or address in self._waiters.get(i, ())]

    # Events

    def demand(self, roots: Sequence[Address]) -> None:
        """Walk down from `roots`, without recursion, and give each key on the way its state."""
        shard, queued, blocked, waiters = self._shard, self.queued, self.blocked, self._waiters
        values, recipes, enqueue = shard.values, shard.recipes, self.queue.append
        plain = not (shard.failures or shard.forwards or shard.spawning)
        failed: list[tuple[Address, Fault]] = []
        stack: list[Any] = list(reversed(roots))  # Addresses, and blocked entries.
        self.progress += 1
        while stack:
            item = stack.pop()
            if type(item) is not bytes:
                self._link(item)
                continue
            if item in values or item in queued or item in blocked:
                continue
            recipe = recipes.get(item)
            if type(recipe) is not Transform or not plain or recipe.options is not None:
                recipe = self._resolve(item, failed)
                if recipe is None:
                    continue
            for source in recipe.inputs:
                if source not in values:
                    blocked[item] = entry = _Blocked(recipe)
                    stack.append(entry)  # Comes up again once its inputs have their states.
                    stack += recipe.inputs[::-1]
                    break
            else:
                queued[item] = recipe
                enqueue(recipe)
                if item in waiters and self._is_promised(recipe):
                    self._unblock_waiters([item])
        for address, fault in failed:
            self.fail([address], fault)

    def start(self, recipes: list[Transform]) -> None:
        """Queue new recipes that have no inputs, before anybody asks for them."""
        if self.undefined:  # Somebody may be waiting already, and `defined` sees to those.
            recipes = [recipe for recipe in recipes if recipe.out not in self.undefined]
        self.progress += 1
        self.queue += recipes
        queued = self.queued
        for recipe in recipes:
            queued[recipe.out] = recipe

    def defined(self, addresses: Iterable[Address]) -> None:
        """These keys have just been defined."""
        if self._undefined_spans or self._shard.blocks:
            due = list(self.undefined)
            self._undefined_spans = False
        else:
            due = [address for address in addresses if address in self.undefined]
        for address in due:
            del self.undefined[address]
        self.arrived([address for address in due if address in self._shard.values])
        self.demand([address for address in due if self.is_awaited(address)])

    def arrived(self, addresses: Sequence[Address]) -> None:
        """These keys have values now."""
        self.progress += 1
        if self._waiters:
            self._unblock_waiters([address for address in addresses if address in self._waiters])
        for demand, ready in self._take_watchers(addresses) if self._watchers else ():
            self._offer(demand, ready)

    def fail(self, addresses: Sequence[Address], fault: Fault) -> None:
        """End all that waits for these keys. Nothing remembers it, so they can be asked again."""
        failed = list(addresses)
        inputs: list[Address] = []
        for address in failed:  # It grows as we go.
            self.pulling.discard(address)
            for waiter in list(self._waiters.get(address, ())):
                self.note_failure(self.blocked[waiter].recipe)
                inputs += self._unlink(waiter)
                failed.append(waiter)
        for demand, lost in self._take_watchers(failed):
            demand.failed(lost, fault)
        self._withdraw(inputs)

    def note_failure(self, recipe: Transform) -> None:
        """Let a key be defined anew if it stands for a kernel that ran under a hidden address."""
        if recipe.code in (Builtin.ALIAS, Builtin.PICK, Builtin.VOTE):
            hidden = recipe.inputs and parse(recipe.inputs[0]).tag
            if hidden and recipe.out in self._shard.recipes:
                self._shard.barren.add(recipe.out)

    def forget(self, addresses: Sequence[Address]) -> None:
        """These keys have lost their definitions."""
        self.relay.take(addresses)
        inputs: list[Address] = []
        for address in addresses:
            if address in self.blocked:
                inputs += self._unlink(address)
            elif self.queued.pop(address, None):
                self.abandoned = True
        self._withdraw(inputs)
        self.demand([address for address in addresses if self.is_awaited(address)])

    # Edges

    def _resolve(self, address: Address, failed: list[tuple[Address, Fault]]) -> Transform | None:
        """The recipe to run for an unusual key, or `None` if it can only be waited for."""
        shard = self._shard
        if address in self.pulling or address in self.undefined or address in shard.spawning:
            return None
        if fault := shard.failures.get(address):
            failed.append((address, fault))
            return None
        if target := shard.forwards.get(address):
            return Transform(address, Builtin.ALIAS, (target,))
        if recipe := shard.recipes.of(address):
            return self._trials.detour(recipe)
        if not shard.owns(address) and 0 <= parse(address).pe < self._npes:
            self.pulling.add(address)
            self.pull_changes[address] = True
            return None
        if recipe := self._trials.recipes.get(address) or shard.view(address, to_run=True):
            shard.transient.add(address)
            return recipe
        self.undefined[address] = None
        self._undefined_spans |= parse(address).is_span
        return None

    def _run_errands(self, addresses: list[Address]) -> None:
        shard = self._shard
        for address in addresses:
            if address in shard.recipes or address in self.queued or address in self.blocked:
                continue
            view = shard.view(address, to_run=True)
            if view and all(source in shard.values for source in view.inputs):
                shard.transient.add(address)
                self.queued[address] = view
                self.errands.append(view)

    def _offer(self, demand: Demand, addresses: list[Address]) -> None:
        if self._shard.has_residents and demand.errand:
            addresses = [a for a in addresses if not self._awaits_device(demand, demand.errand, a)]
        demand.ready(addresses)

    def _awaits_device(self, demand: Demand, errand: Builtin, address: Address) -> bool:
        """If so, the key is pending again, and arrives a second time with the errand's outcome."""
        residents = residents_in(self._shard.values[address])
        if not residents or (errand == Builtin.FINISH and all(r.finished for r in residents)):
            return False
        demand.pending.add(address)
        if demand not in (others := self._watchers.get(address, ())):
            self._watchers[address] = (*others, demand)
        if address not in self.queued:
            self.queued[address] = Transform(address, errand, (address,))
            self.errands.append(self.queued[address])
        return True

    def _is_promised(self, recipe: Transform) -> bool:
        return recipe.code not in self.deferring and recipe.code != Builtin.VOTE

    def _link(self, entry: _Blocked) -> None:
        values, queued, address = self._shard.values, self.queued, entry.recipe.out
        for source in entry.recipe.inputs:
            if source in values or (source in queued and self._is_promised(queued[source])):
                continue
            edges = self._waiters.setdefault(source, {})
            entry.absent += address not in edges
            edges[address] = None
        if not entry.absent:
            self._enqueue(entry.recipe)
            if address in self._waiters and self._is_promised(entry.recipe):
                self._unblock_waiters([address])

    def _unlink(self, address: Address) -> tuple[Address, ...]:
        inputs = self.blocked.pop(address).recipe.inputs
        for source in inputs:
            if edges := self._waiters.get(source):
                edges.pop(address, None)
                if not edges:
                    del self._waiters[source]
        return inputs

    def _enqueue(self, recipe: Transform) -> None:
        del self.blocked[recipe.out]
        self.queued[recipe.out] = recipe
        self.queue.append(recipe)

    def _unblock_waiters(self, sources: list[Address]) -> None:
        for source in sources:  # It grows as we go.
            for waiter in self._waiters.pop(source, ()):
                entry = self.blocked[waiter]
                entry.absent -= 1
                if not entry.absent:
                    self._enqueue(entry.recipe)
                    if self._is_promised(entry.recipe):
                        sources.append(waiter)

    def _take_watchers(self, addresses: Sequence[Address]) -> list[tuple[Demand, list[Address]]]:
        if self.relay.parked:
            self.relay.release(addresses)
        taken: dict[Demand, list[Address]] = {}
        first = 0
        # Long runs have the same watchers, and are handled without a step of Python for each key.
        for demands, run in groupby(map(self._watchers.pop, addresses, repeat(()))):
            group = addresses[first : first + len(list(run))]
            first += len(group)
            for demand in demands:
                demand.pending.difference_update(group)
                taken.setdefault(demand, []).extend(group)
        return list(taken.items())

    def _withdraw(self, addresses: Iterable[Address]) -> None:
        stack = list(addresses)
        while stack:
            address = stack.pop()
            if self.is_awaited(address):
                continue
            if address in self.blocked:
                stack += self._unlink(address)
            elif address in self.queued:
                self.abandoned = True
            elif address in self.pulling:
                self.pulling.remove(address)
                self.pull_changes[address] = False
            else:
                self.undefined.pop(address, None)
