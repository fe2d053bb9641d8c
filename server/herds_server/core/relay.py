"""Takes what a kernel printed to the caller that needs the kernel's key.

Nothing records who asked for a key, so silent kernels cost nothing. Output follows the graph's
edges instead, to the nearest key that somebody awaits. If that is a peer, the peer does the same.
At each step it leaves before that key's value, and so arrives before the call returns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Protocol

from herds_proto.keys import Address
from herds_proto.monitoring import Output
from herds_proto.ops import Transform

_PARKED_LINES_MAX = 2000  # For one key.
_PARKED_TICKS_MAX = 1200  # Ten minutes.


class Listener(Protocol):
    @property
    def audience(self) -> str:
        """`"caller"`, `"peer"`, or nothing if nobody could be told."""

    def printed(self, outputs: dict[Address, Output]) -> None: ...


class Relay:
    def __init__(
        self,
        watchers: Mapping[Address, tuple[Listener, ...]],
        work: Callable[[], dict[Address, Transform]],
    ) -> None:
        # By the awaited key; or, since work can start before its caller asks, by its last key.
        self.parked: dict[Address, Output] = {}
        self._watchers, self._work = watchers, work
        self._parked_at: dict[Address, int] = {}
        self._ticks = 0
        self._goals: dict[Address, Address] = {}  # A cache: what each unfinished key is needed for.
        self._newly_wanted = False

    def add(self, outputs: Mapping[Address, Output], *, from_peer: bool = False) -> None:
        """What is only passing through waits for company, or a long chain would cost n² hops."""
        if not all(map(self._knows_goal, outputs)):
            self._find_goals()
        goals = [self._goal(address) for address in outputs]
        for goal, output in zip(goals, outputs.values(), strict=True):
            parked = self.parked.setdefault(goal, Output())
            self._parked_at.setdefault(goal, self._ticks)
            room = _PARKED_LINES_MAX - len(parked.lines)
            parked.lines += output.lines[:room]
            parked.dropped += output.dropped + max(len(output.lines) - room, 0)
        self.release(goals, to_peers=not from_peer)

    def release(self, addresses: Iterable[Address], *, to_peers: bool = True) -> None:
        """Hand what is parked at these keys to those who await them."""
        shares: dict[Listener, list[Address]] = {}
        for address in filter(self.parked.__contains__, addresses):
            listener = self._listener(address)
            if listener and (to_peers or listener.audience == "caller"):
                shares.setdefault(listener, []).append(address)
        for listener, share in shares.items():
            listener.printed(self.take(share))

    def claim(self, listener: Listener, addresses: Iterable[Address]) -> None:
        """Somebody has just asked for these keys, which may be finished already."""
        self._newly_wanted = True
        if self.parked and listener.audience and (outputs := self.take(addresses)):
            listener.printed(outputs)

    def take(self, addresses: Iterable[Address]) -> dict[Address, Output]:
        outputs = {a: self.parked.pop(a) for a in filter(self.parked.__contains__, addresses)}
        for address in outputs:
            del self._parked_at[address]
        return outputs

    def tick(self, *, idle: bool) -> None:
        self._ticks += 1
        self.release(self.parked)
        deadline = self._ticks - _PARKED_TICKS_MAX
        self.take([address for address, tick in self._parked_at.items() if tick < deadline])
        if idle:
            self._goals = {}

    def _listener(self, address: Address) -> Listener | None:
        """Only one, or a caller that needs a key along two paths would hear it twice."""
        listeners = [watcher for watcher in self._watchers.get(address, ()) if watcher.audience]
        return min(listeners, key=lambda listener: listener.audience != "caller", default=None)

    def _knows_goal(self, address: Address) -> bool:
        if self._listener(address):
            return True
        goal = self._goals.get(address)
        return goal is not None and (not self._newly_wanted or self._listener(goal) is not None)

    def _goal(self, address: Address) -> Address:
        return address if self._listener(address) else self._goals.get(address, address)

    def _find_goals(self) -> None:
        work = self._work()
        inputs = {source for recipe in work.values() for source in recipe.inputs}
        awaited = list(filter(self._listener, self._watchers))
        goals = {address: address for address in awaited}
        for goal in chain(awaited, (address for address in work if address not in inputs)):
            goals[goal] = goal
            stack = [goal]
            while stack:
                if recipe := work.get(stack.pop()):
                    fresh = [source for source in recipe.inputs if source not in goals]
                    goals.update(dict.fromkeys(fresh, goal))
                    stack += fresh
        self._goals, self._newly_wanted = goals, False
