"""Asks the nodes about their work, and makes do with those that answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from herds.session.polling import PATIENCE_S, poll_each
from herds.session.session import Session
from herds_proto import ops
from herds_proto.errors import HerdsError
from herds_proto.monitoring import AnyQuery

T = TypeVar("T")


def ask(
    session: Session,
    query: AnyQuery | Mapping[int, AnyQuery],
    answer: type[T],
    timeout: float = PATIENCE_S,
) -> tuple[dict[int, T], dict[int, HerdsError]]:
    """Put one query to all PEs, or its own to each of some. Gives answers, and who is missing."""
    queries = query if isinstance(query, Mapping) else dict.fromkeys(range(session.npes), query)
    pieces, missing = poll_each(
        session, {pe: (ops.Monitor, own) for pe, own in queries.items()}, timeout
    )
    decode = msgspec.msgpack.Decoder(answer).decode
    return {pe: decode(b"".join(parts)) for pe, parts in pieces.items()}, missing
