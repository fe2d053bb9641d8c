"""Ends a region: has its keys evaluated, and in turn all that their kernels define.

Each key's node reports its children to the caller, who asks for those too. The region is over when
no call is open. That needs no counters, and so goes on across a node's restart.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from herds.session.calls import Calls
from herds.session.diagnosis import Stall, finish_or_stall
from herds.session.doubt import Doubt
from herds.session.session import Session
from herds_proto import ops
from herds_proto.errors import Fault
from herds_proto.keys import Address, by_owner

Region: TypeAlias = dict[int, list[Address]]
Agree: TypeAlias = Callable[[Any], list[Any]]


def abandon(session: Session, region: Region) -> None:
    """Stop the work that began early for a region whose body has raised."""
    for pe in region:
        session.tell(pe, ops.Abandon(), in_order=True)


def settle(session: Session, region: Region, agree: Agree) -> None:
    """Evaluate a region. `agree` gathers a value from each rank that takes part."""
    faults: dict[Address, Fault] = {}
    children: set[Address] = set()
    setbacks, hasty = session.setbacks(), session.unapplied()
    with Calls(session) as calls:
        doubt = Doubt(calls, None if hasty else setbacks)

        def ask(keys: Region) -> None:
            for pe, addresses in keys.items():
                session.line(pe).has_unsynced_results = True
                calls.ask_about(pe, ops.Settle, addresses)

        def finish() -> Stall | None:
            """Ask again for what may have met the old failure of a key that we defined anew."""
            doubt.has_asked_again = False
            while True:
                # Not sooner, or a new demand could join an old one whose failure is on its way.
                stall = finish_or_stall(calls)
                doubtful = [a for a, fault in faults.items() if fault.kind != "NodeLost"]
                if not (doubtful and doubt.remains(faults[doubtful[0]].origin)):
                    return stall
                for address in doubtful:
                    del faults[address]
                ask(by_owner(doubtful))

        def on_progress(reply: ops.Spawned | ops.Unsettled) -> None:
            if isinstance(reply, ops.Unsettled):
                faults.update(dict.fromkeys(reply.addresses, reply.fault))
            elif fresh := [address for address in reply.addresses if address not in children]:
                children.update(fresh)
                ask(by_owner(fresh))

        calls.on_progress = on_progress
        for pe in hasty:
            if pe not in region:
                calls.ask(pe, ops.Ping)
        ask(region)
        # One rank may lack a key that another's kernel has yet to define. It is missing only if
        # all ranks are done or stalled, and stay just as they were for a round.
        previous = None
        while True:
            stall = finish()
            fault = next(iter(faults.values()), Fault.of(stall.error) if stall else None)
            state = (len(stall.reached), len(calls.answers)) if stall else None
            states = agree((state, bool(faults), fault))
            if states == previous or not any(state for state, _, _ in states):
                break
            previous = states
    session.raise_refusal()
    # A kernel's failure comes first, since it may be why a key was never defined.
    for _, _, fault in sorted(states, key=lambda state: not state[1]):
        if fault:
            raise fault.error()
