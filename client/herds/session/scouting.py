"""Takes a shortcut for a demand that crosses between PEs at every step of a deep graph.

Each crossing is a message, and nothing runs until the demand has reached the bottom. So a caller
that has waited a while reads the nodes' newest recipes, finds those that its fetch will come to
need, and names them all at once. That changes only when they are demanded, and may come to nothing.
"""

from __future__ import annotations

import contextlib

from herds.session.calls import Calls
from herds_proto import ops
from herds_proto.errors import NodeLost, Timeout
from herds_proto.keys import Address, by_owner, owner

_PATIENCE_S = 0.5


def scout(calls: Calls) -> None:
    fetches = [(pe, call) for pe, call in calls.open.values() if type(call) is ops.Fetch]
    if not fetches:
        return
    left = calls.seconds_left
    patience = _PATIENCE_S if left is None else min(left, _PATIENCE_S)
    with contextlib.suppress(Timeout, NodeLost), Calls(calls.session, patience) as probe:
        first = fetches[0][0]
        if recipes := _recent(probe, first, 0):
            roots = [address for _, fetch in fetches for address in fetch.addresses]
            for pe, share in by_owner(_needed(probe, roots[::-1], first, recipes)).items():
                calls.hint(pe, ops.Expect, share)


def _recent(probe: Calls, pe: int, count: int) -> dict[Address, list[Address]]:
    call = probe.ask(pe, ops.Lookahead, count)
    probe.finish()
    return dict(probe.answers.pop(call))


def _needed(
    probe: Calls, stack: list[Address], first: int, recipes: dict[Address, list[Address]]
) -> list[Address]:
    asked, count, needed = {first}, 2 * len(recipes), []
    while stack:
        address = stack.pop()
        if address not in recipes and (pe := owner(address)) not in asked:
            asked.add(pe)
            recipes |= _recent(probe, pe, count)
        if address in recipes:
            needed.append(address)
            stack += reversed(recipes.pop(address))
    return needed
