"""Finds out why a wait does not end.

To a node, an undefined input or a cycle is just something to wait for. Only the caller knows
whether its definitions have all arrived, and whether it asked to wait. So a caller that has waited
a while surveys the nodes on its path and walks their wait graph. If the walk meets no work in
progress, twice with the same result, then nothing more will happen.
"""

from __future__ import annotations

import graphlib
from dataclasses import dataclass

from herds.session.calls import Calls
from herds.session.scouting import scout
from herds_proto import ops
from herds_proto.errors import CycleError, HerdsError, NodeLost, Timeout
from herds_proto.keys import Address, describe, missing, owner, parse

_FIRST_SURVEY_S = 0.01
_SURVEY_INTERVAL_S_MAX = 2.0
_THOROUGH_AFTER_S = 4.0
_CYCLE_KEYS_SHOWN = 6


@dataclass
class Stall:
    error: HerdsError
    roots: set[Address]  # What the calls still need.
    reached: set[Address]


def finish_or_stall(calls: Calls, *, wait: bool = False) -> Stall | None:
    """Wait until the calls are answered, or can never be. With `wait`, keys may yet be defined."""
    now = calls.session.network.now
    began, interval = now(), _FIRST_SURVEY_S
    previous: Stall | None = None
    while not calls.finish(0 if previous else interval):
        surveyed = now()
        thorough = bool(previous) or surveyed - began > _THOROUGH_AFTER_S
        stall = _Walk(calls, thorough=thorough).run(wait)
        if stall is None:
            scout(calls)
        if stall and previous and stall.reached == previous.reached and not calls.finish(0):
            return stall
        previous = stall
        # A big graph is dear to survey, so the surveys get at most a tenth of the time.
        interval = max(min(2 * interval, _SURVEY_INTERVAL_S_MAX), 10 * (now() - surveyed))
    return None


def find_stall(calls: Calls, timeout: float) -> Stall | None:
    """Look once, and not for long. Only two equal findings in a row prove a stall."""
    probe = Calls(calls.session, timeout)
    probe.open = calls.open
    try:
        return _Walk(probe, thorough=True).run(wait=False)
    except (Timeout, NodeLost):
        return None


class _Walk:
    def __init__(self, calls: Calls, *, thorough: bool) -> None:
        self._calls, self._thorough = calls, thorough
        self._surveyed: set[int] = set()
        self._roots: set[Address] = set()
        self._waits: dict[Address, list[Address] | None] = {}

    def run(self, wait: bool) -> Stall | None:
        requests = list(self._calls.open.values())
        if any(isinstance(request, ops.Ping) for _, request in requests):
            return None  # Some of our definitions are still on their way.
        if not all(self._survey(pe) for pe in sorted({pe for pe, _ in requests})):
            return None
        edges: dict[Address, list[Address]] = {}
        undefined: list[tuple[Address, Address | None]] = []
        stack: list[tuple[Address, Address | None]] = [(r, None) for r in sorted(self._roots)]
        while stack:
            address, reader = stack.pop()
            if address in edges:
                continue
            if not self._survey(owner(address)) or address not in self._waits:
                return None  # It is being computed, or its value is on its way.
            inputs = self._waits[address]
            edges[address] = inputs or []
            stack += [(source, address) for source in edges[address]]
            if inputs is None:
                undefined.append((address, reader))
        error = _cycle_in(edges) or (missing(*undefined[0]) if undefined and not wait else None)
        return Stall(error, self._roots, set(edges)) if error else None

    def _survey(self, pe: int) -> bool:
        """Add what waits on `pe` to the picture. False if nothing there is stuck."""
        if pe in self._surveyed:
            return True
        ours = [call for call, (where, _) in self._calls.open.items() if where == pe]
        with Calls(self._calls.session, self._calls.seconds_left) as survey:
            call = survey.ask(pe, ops.Survey, ours, self._thorough)
            try:
                survey.finish()
            except Timeout:
                raise self._calls.timed_out() from None
        self._surveyed.add(pe)
        for address, inputs in survey.answers[call]:
            if address:
                self._waits[address] = inputs
            else:
                self._roots.update(inputs)
        return bool(survey.answers[call])


def _cycle_in(edges: dict[Address, list[Address]]) -> CycleError | None:
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as found:
        cycle = [address for address in reversed(found.args[1]) if not parse(address).tag]
        cycle = cycle or found.args[1]
        steps = list(map(describe, cycle[:_CYCLE_KEYS_SHOWN]))
        if len(cycle) > _CYCLE_KEYS_SHOWN:
            steps.append(f"{len(cycle) - _CYCLE_KEYS_SHOWN:,} more, the last of them the first")
        return CycleError(
            f"keys depend on themselves: {' needs '.join(steps)}. "
            "Delete one of them and define it differently."
        )
    return None
