"""Gets values from the nodes, in their stored form."""

from __future__ import annotations

from herds.session.calls import Calls
from herds.session.diagnosis import finish_or_stall
from herds.session.doubt import Doubt
from herds.session.session import Session
from herds_proto import ops
from herds_proto.errors import HerdsError, NodeLost, Timeout, TransformError, ValidationFailed
from herds_proto.keys import Address, damaged
from herds_proto.values import Large, Stored

_DOWNLOAD_ATTEMPTS = 5


def fetch(
    session: Session,
    wanted: dict[int, list[Address]],
    *,
    wait: bool = False,
    timeout: float | None = None,
) -> dict[int, list[Stored]]:
    """The values for each PE's addresses. Any definition that was refused is raised instead."""
    for _ in range(_DOWNLOAD_ATTEMPTS):
        with Calls(session, timeout) as calls:
            try:
                values = _values(calls, wanted, wait)
            except (Timeout, NodeLost):
                raise
            except HerdsError:
                session.raise_refusal()  # It is the likelier cause.
                raise
            session.raise_refusal()
            lost = download(calls) if calls.inbox.files else None
            if lost is None:
                return values
            timeout = calls.seconds_left
    assert lost is not None
    pe, file = lost
    raise damaged(wanted[pe][values[pe].index(file)])


def _values(calls: Calls, wanted: dict[int, list[Address]], wait: bool) -> dict[int, list[Stored]]:
    session = calls.session
    setbacks = session.setbacks()
    # The other PEs confirm our definitions meanwhile. That orders nothing, since a node waits for
    # an input that is late, but it brings their refusals, and tells late from missing.
    unapplied = [pe for pe in session.unapplied() if not session.line(pe).is_lost]
    for pe in unapplied:
        if pe not in wanted:
            calls.ask(pe, ops.Ping)
    doubt = Doubt(calls, None if unapplied else setbacks)
    while True:
        try:
            return _ask(calls, wanted, wait)
        except (TransformError, ValidationFailed) as error:
            calls.start_over()
            if not doubt.remains(error.origin):
                raise


def _ask(calls: Calls, wanted: dict[int, list[Address]], wait: bool) -> dict[int, list[Stored]]:
    asked = {pe: calls.ask_about(pe, ops.Fetch, part, wait) for pe, part in wanted.items()}
    if stall := finish_or_stall(calls, wait=wait):
        raise stall.error
    return {pe: calls.joined(ids) for pe, ids in asked.items()}


def download(calls: Calls) -> tuple[int, Large] | None:
    """Get the files in the answers. Returns one that could not be had."""
    for pe, file in calls.inbox.files:
        try:
            if not calls.session.network.download(pe, file, calls.seconds_left):
                return pe, file
        except TimeoutError:
            raise calls.timed_out() from None
    return None
