"""Ends work that is under way. The keys stay defined, so asking again resumes it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from herds.calls import Context
from herds.inspection.inquiry import Inquiry
from herds.locating import KeyLike
from herds_proto import ops
from herds_proto.errors import HerdsError
from herds_proto.keys import KeyRange, by_owner


@dataclass(frozen=True)
class Cancellation:
    count: int  # Of the keys and blocks, or of the program's ranks, that were stopped.
    missing: dict[int, HerdsError]


def cancel(
    cluster: Context, keys: Iterable[KeyLike | KeyRange] | None = None, *, pe: int | None = None
) -> Cancellation:
    """Stop the work on these keys, or on all. Whoever waits for it gets `Cancelled`."""
    inquiry = Inquiry(cluster)
    if keys is None:
        answers = inquiry.ask_all(range(cluster.npes), ops.Cancel, None)
    else:
        shares = by_owner(inquiry.addresses(keys, pe))
        answers = inquiry.ask({where: (ops.Cancel, share) for where, share in shares.items()})
    return Cancellation(sum(count for (count,) in answers.values()), inquiry.missing)


def cancel_program(cluster: Context) -> Cancellation:
    """Stop the program that is running, whose caller gets `Cancelled`."""
    inquiry = Inquiry(cluster)
    answers = inquiry.ask_all(range(cluster.npes), ops.CancelRun)
    return Cancellation(sum(was_running for (was_running,) in answers.values()), inquiry.missing)
