"""Deletes keys without harming the others. The caller runs the rounds, so no node coordinates.

1. With `dependents`, grow the selection by what derives from it, until no PE adds more.
2. Have each direct dependent that survives evaluated, and stored by value, durably.
3. Remove the keys, durably. In the same step, a cut block is replaced by what is left of it.
4. Wait until every node has dropped its copies, so that the keys can be defined anew. That
   takes no round if none had any in step 2, and the owners have answered no pull since before it.

Kernels that run in step 2 may define more dependents, which get the same treatment. If another
caller cuts the same block meanwhile, step 3 leaves that block alone, so steps 2 to 4 are
repeated until they find no block to cut.

A caller that dies between two rounds leaves nothing wrong behind.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from herds.session.calls import Calls
from herds.session.diagnosis import finish_or_stall
from herds.session.fetching import fetch
from herds.session.session import Session
from herds_proto import ops
from herds_proto.errors import Fault, HerdsError, MissingKey, OutOfSpace
from herds_proto.keys import Address, Field, by_owner, describe, owner

_SELECTION_BYTES_MAX = 16 << 20
# These say nothing of whether a key has a value, only that it cannot be had just now.
_PASSING_FAULTS = {"Cancelled", "NodeLost", "OutOfSpace", "VersionMismatch"}


def delete(
    session: Session, addresses: list[Address], namespaces: list[Field], *, dependents: bool
) -> None:
    if dependents:
        addresses = _with_dependents(session, addresses, namespaces)
    # The last go first: they tend to read the earlier ones, and would be evaluated for nothing.
    first, *others = _parts(addresses)
    for part in reversed(others):
        _delete(session, ops.Selection(part, []))
    _delete(session, ops.Selection(first, namespaces))


def _parts(addresses: list[Address]) -> Iterator[list[Address]]:
    count = _SELECTION_BYTES_MAX // max(map(len, addresses), default=1)
    return (addresses[first : first + count] for first in range(0, len(addresses) or 1, count))


def _with_dependents(
    session: Session, addresses: list[Address], namespaces: list[Field]
) -> list[Address]:
    doomed = dict.fromkeys(addresses)
    steps = [ops.Selection(part, namespaces) for part in _parts(addresses)]
    while steps:
        answers = session.ask_all(ops.Derived, steps.pop())
        if fresh := [address for found in answers for address in found if address not in doomed]:
            doomed.update(dict.fromkeys(fresh))
            steps += [ops.Selection(part, []) for part in _parts(fresh)]
    return list(doomed)


def _delete(session: Session, selection: ops.Selection) -> None:
    children: set[Address] = set()  # Of the kernels that have run for this.
    shares = by_owner(selection.addresses)
    if selection.namespaces:
        shares = {pe: shares.get(pe, []) for pe in range(session.npes)}
    owners = list(shares)
    while True:
        known, copyings = len(children), _copyings(session, owners)
        answers = session.ask_all(ops.Affected, selection)
        is_copied = any(answer[0] for answer in answers)
        rows = [row for answer in answers for row in answer[1:]]
        if readers := {address: sources for address, sources, rest in rows if not rest}:
            _store_by_value(session, readers, children)
        rests = {address: rest for address, _, rest in rows if rest}
        reads = {address: sources for address, sources, rest in rows if rest}
        splits = _split(session, rests, reads, children) if rests else {}
        if len(children) > known:
            continue
        _remove(session, shares, selection.namespaces, splits)
        if is_copied or _copyings(session, owners) != copyings:
            _await_dropped_copies(session, owners)
        session.raise_refusal()
        if not rests:
            return


def _remove(
    session: Session,
    shares: dict[int, list[Address]],
    namespaces: list[Field],
    splits: dict[Address, list[ops.Put]],
) -> None:
    for pe, addresses in shares.items():
        share = ops.Selection(addresses, namespaces)
        session.emit(pe, ops.Remove(share, {a: p for a, p in splits.items() if owner(a) == pe}))
    # Or a power cut could bring an old value back to those who read the key's next one.
    with contextlib.suppress(OutOfSpace):  # A full disk is what the caller may be mending.
        session.sync()
    session.publish()


def _copyings(session: Session, owners: list[int]) -> int:
    return sum(session.line(pe).window.copyings for pe in owners)


def _await_dropped_copies(session: Session, owners: list[int]) -> None:
    with Calls(session) as calls:
        for pe in range(session.npes):
            if owners != [pe]:  # A node holds no copies of its own keys.
                calls.ask(pe, ops.Refresh, owners)
        calls.finish()


def _store_by_value(
    session: Session, readers: dict[Address, list[Address]], children: set[Address]
) -> None:
    failed = _evaluate(session, list(readers), children, on_host=True)
    if failed:
        _check_nothing_is_lost(session, failed, readers)
    for pe, addresses in by_owner([a for a in readers if a not in failed]).items():
        for part in _parts(addresses):
            session.emit(pe, ops.Keep(part))
    session.sync()
    session.raise_refusal()


def _evaluate(
    session: Session, addresses: list[Address], children: set[Address], *, on_host: bool
) -> dict[Address, Fault]:
    """Evaluate what can be, add what that defines to `children`, and say why the rest cannot."""
    failed: dict[Address, Fault] = {}

    def on_progress(reply: ops.Spawned | ops.Unsettled) -> None:
        if isinstance(reply, ops.Unsettled):
            if reply.fault.kind in _PASSING_FAULTS:
                raise _cannot_keep(reply.addresses[0], reply.fault)
            failed.update(dict.fromkeys(reply.addresses, reply.fault))
        else:
            children.update(reply.addresses)

    with Calls(session) as calls:
        calls.on_progress = on_progress
        for pe, share in by_owner(addresses).items():
            calls.ask_about(pe, ops.Settle, share, on_host)
        if stall := finish_or_stall(calls):
            failed.update(dict.fromkeys(stall.roots, Fault.of(stall.error)))
    return failed


def _check_nothing_is_lost(
    session: Session, failed: dict[Address, Fault], readers: dict[Address, list[Address]]
) -> None:
    """A dependent may stay lazy if its own kernel failed, or if what it reads has no value."""
    sources = list(dict.fromkeys(source for reader in failed for source in readers[reader]))
    barren = _evaluate(session, sources, set(), on_host=False)
    states: dict[Address, str] = {}
    with Calls(session) as calls:
        for pe, share in by_owner([*failed, *sources]).items():
            asked = calls.ask_about(pe, ops.Inspect, share)
            calls.finish()
            states |= {a: info["state"] for a, info in zip(share, calls.joined(asked), strict=True)}
    for reader, fault in failed.items():
        valued = (s for s in readers[reader] if s not in barren and states[s] != "undefined")
        if states[reader] != "failed" and any(valued):
            raise _cannot_keep(reader, fault)


def _cannot_keep(reader: Address, fault: Fault) -> HerdsError:
    message = (
        f"nothing was deleted, because {describe(reader)} would lose an input before it has a "
        f"value. Pass dependents=True to delete that too, or mend this: {fault.message}"
    )
    return Fault(fault.kind, message, fault.cause).error()


def _split(
    session: Session,
    rests: dict[Address, list[Address]],
    reads: dict[Address, list[Address]],
    children: set[Address],
) -> dict[Address, list[ops.Put]]:
    """What is left of each block, by value; nothing for one that cannot be evaluated."""
    if failed := _evaluate(session, list(rests), children, on_host=False):
        _check_nothing_is_lost(session, failed, reads)
    session.raise_refusal()
    wanted = by_owner([span for block in rests if block not in failed for span in rests[block]])
    try:
        values = fetch(session, wanted)
    except MissingKey:  # Another caller has just deleted some of it.
        return {}
    blocks = {a: v for pe in wanted for a, v in zip(wanted[pe], values[pe], strict=True)}
    return {
        block: [ops.Put(span, blocks[span], block=True) for span in rest if block not in failed]
        for block, rest in rests.items()
    }
