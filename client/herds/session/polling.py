"""Asks many nodes at once, and makes do with those that answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from herds.session.calls import Calls
from herds.session.session import Session
from herds_proto.errors import HerdsError, NodeLost

PATIENCE_S = 2.0


class Poll(NamedTuple):
    """Each PE that was asked is in one of the two, in the order of asking."""

    answers: dict[int, list[Any]]
    missing: dict[int, HerdsError]


def poll(
    session: Session,
    request: Callable[..., Any],
    *fields: Any,
    pes: Iterable[int] | None = None,
    timeout: float = PATIENCE_S,
) -> Poll:
    """Put one request to these PEs, or to all."""
    asked = range(session.npes) if pes is None else pes
    return poll_each(session, dict.fromkeys(asked, (request, *fields)), timeout)


def poll_each(
    session: Session, requests: Mapping[int, Sequence[Any]], timeout: float = PATIENCE_S
) -> Poll:
    """Put its own request, as a kind followed by its fields, to each PE."""
    deadline = session.network.now() + timeout
    failures: dict[int, HerdsError] = {}
    with Calls(session) as calls:
        asked = {pe: calls.ask(pe, *request) for pe, request in requests.items()}
        while calls.open:
            before = set(calls.open)
            try:
                if not calls.finish(max(deadline - session.network.now(), 0)):
                    break
            except HerdsError as error:
                if not (failed := before - calls.open.keys() - calls.answers.keys()):
                    raise  # The session itself has ended.
                failures[failed.pop()] = error
    return Poll(
        {pe: calls.answers[call] for pe, call in asked.items() if call in calls.answers},
        {
            pe: failures.get(call) or NodeLost(f"PE {pe} did not answer within {timeout:g} s")
            for pe, call in asked.items()
            if call not in calls.answers
        },
    )
