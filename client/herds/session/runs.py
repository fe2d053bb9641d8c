"""Runs a program on every PE. The client is the coordinator: if it goes, the nodes abort."""

from __future__ import annotations

import contextlib
import secrets
from typing import Any

from herds.session.calls import Calls
from herds.session.fetching import download
from herds.session.session import Session
from herds_proto import ops
from herds_proto.errors import HerdsError, NodeLost
from herds_proto.values import Stored

_ABORT_WAIT_S = 3.0


def run(
    session: Session,
    program: ops.Upload,
    captures: tuple[Any, ...],
    args: tuple[Any, ...],
    timeout: float | None,
) -> list[Stored]:
    pes = range(session.npes)
    with Calls(session, timeout) as calls:
        # Every node is up, and has our definitions, before any rank starts.
        calls.ask(0, ops.TakeTurn, hold=True)
        for pe in pes[1:]:
            calls.ask(pe, ops.Ping)
        calls.finish()
        session.raise_refusal()
        run_id = secrets.randbits(63)
        ranks = [calls.ask(pe, ops.Run, run_id, program, captures, args) for pe in pes]
        try:
            calls.finish()
        except HerdsError:
            _abort(calls, run_id)
            raise
        if lost := download(calls):
            raise NodeLost(f"PE {lost[0]} was lost before its result could be read; run again")
        results = calls.joined(ranks)
    session.sync()
    return results


def _abort(calls: Calls, run_id: int) -> None:
    """Stop the other ranks, and give them a moment to deliver the keys that they have defined."""
    for pe, _ in calls.open.values():
        calls.session.tell(pe, ops.Abort(run_id))
    now = calls.session.network.now
    until = now() + min(
        _ABORT_WAIT_S, _ABORT_WAIT_S if calls.seconds_left is None else calls.seconds_left
    )
    while calls.open and now() < until:
        with contextlib.suppress(HerdsError):
            calls.finish(until - now())
