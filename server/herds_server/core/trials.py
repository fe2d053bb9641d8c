"""Replicas on other PEs, as ordinary work for the graph.

A recipe with `spread` becomes a vote over hidden, transient keys, one on each PE that runs a
replica. They are pulled like any input, so they are retried and diagnosed like any.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import msgspec

from herds_proto.errors import Fault
from herds_proto.keys import Address, parse
from herds_proto.ops import Builtin, Transform, Trial
from herds_server.core.shard import Shard


class Trials:
    def __init__(self, shard: Shard, npes: int, epoch: int) -> None:
        self.recipes: dict[Address, Transform] = {}
        self._shard, self._npes = shard, npes
        self._attempts: dict[Address, int] = {}
        self._rounds = (f"{shard.rank}.{epoch}.{number}" for number in itertools.count())

    def detour(self, recipe: Transform) -> Transform:
        options = recipe.options
        if options is None or not options.spread or options.replicas < 2:
            return recipe
        attempt, tag = self._attempts.get(recipe.out, 0), next(self._rounds)
        ballots = []
        for replica in range(options.replicas):
            # Each attempt moves on to other PEs, where there are any, past a bad host.
            pe = (self._shard.rank + attempt + replica) % self._npes
            ballots.append(parse(recipe.out).tagged(f"trial {tag}.{replica}", pe))
            self.add(Trial(ballots[-1], recipe, attempt, replica))
        return Transform(recipe.out, Builtin.VOTE, tuple(ballots), (recipe, attempt))

    def add(self, trial: Trial) -> None:
        inputs = trial.recipe.inputs
        self.recipes[trial.address] = Transform(trial.address, Builtin.TRIAL, inputs, (trial,))
        self._shard.transient.add(trial.address)

    def forfeit(self, trial: Trial, fault: Fault) -> None:
        """Cast the ballot of a replica that raised, without running it."""
        self._shard.values[trial.address] = [msgspec.msgpack.encode(fault)]

    def get(self, address: Address) -> Trial | None:
        recipe = self.recipes.get(address)
        return recipe.args[0] if recipe else None

    def discard(self, address: Address) -> None:
        self.recipes.pop(address, None)

    def retry(self, address: Address) -> None:
        self._attempts[address] = self._attempts.get(address, 0) + 1

    def finish(self, addresses: Iterable[Address]) -> None:
        for address in addresses if self._attempts else ():
            self._attempts.pop(address, None)
